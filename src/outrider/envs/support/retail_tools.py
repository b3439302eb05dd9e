"""tau2-bench's retail database and its sixteen tools, with its names and checks, in our own words."""

import ast
import math
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, wraps
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, Field, FiniteFloat, model_validator

from outrider import Tool, ToolError

Record = TypeVar("Record")
MAX_CHARACTERS = 500
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
_USAGE = f"write up to {MAX_CHARACTERS} characters of numbers, + - * / and brackets"
Id = Annotated[str, Field(coerce_numbers_to_str=True)]
Ids = Annotated[list[Id], Field(min_length=1)]


class Variant(BaseModel):
    item_id: str
    options: dict[str, str]
    available: bool
    price: FiniteFloat


class RetailProduct(BaseModel):
    product_id: str
    name: str
    variants: dict[str, Variant]


class Name(BaseModel):
    first_name: str
    last_name: str


class Address(BaseModel):
    address1: str
    address2: str
    city: str
    state: str
    country: str
    zip: str


class PaymentMethod(BaseModel):
    id: str
    source: Literal["credit_card", "gift_card", "paypal"]
    brand: str | None = None
    last_four: str | None = None
    balance: FiniteFloat | None = None

    @model_validator(mode="after")
    def _gift_cards_alone_have_balances(self) -> Self:
        if (self.source == "gift_card") != (self.balance is not None):
            raise ValueError("a gift card needs a balance, and no other method has one")
        return self


class User(BaseModel):
    user_id: str
    name: Name
    address: Address
    email: str
    payment_methods: dict[str, PaymentMethod]
    orders: list[str]


class OrderItem(BaseModel):
    name: str
    product_id: str
    item_id: str
    price: FiniteFloat
    options: dict[str, str]


class Fulfillment(BaseModel):
    tracking_id: list[str]
    item_ids: list[str]


class Payment(BaseModel):
    transaction_type: Literal["payment", "refund"]
    amount: FiniteFloat
    payment_method_id: str


class RetailOrder(BaseModel):
    order_id: str
    user_id: str
    address: Address
    items: list[OrderItem]
    status: str
    fulfillments: list[Fulfillment]
    payment_history: list[Payment]
    cancel_reason: str | None = None
    exchange_items: list[str] | None = None
    exchange_new_items: list[str] | None = None
    exchange_payment_method_id: str | None = None
    exchange_price_difference: FiniteFloat | None = None
    return_items: list[str] | None = None
    return_payment_method_id: str | None = None


class RetailDatabase(BaseModel):
    products: dict[str, RetailProduct]
    users: dict[str, User]
    orders: dict[str, RetailOrder]


class DatabaseCopy:
    """One episode's view of the database. Only the records that it touches are copied."""

    def __init__(self, database: RetailDatabase) -> None:
        self.database = database
        self._orders: dict[str, RetailOrder] = {}
        self._users: dict[str, User] = {}

    def product(self, id: str) -> RetailProduct:
        return _found(self.database.products, id, "product")

    def order(self, id: str) -> RetailOrder:
        if id not in self._orders:
            self._orders[id] = _found(self.database.orders, id, "order").model_copy(deep=True)
        return self._orders[id]

    def user(self, id: str) -> User:
        if id not in self._users:
            self._users[id] = _found(self.database.users, id, "user").model_copy(deep=True)
        return self._users[id]

    def users(self) -> Iterator[User]:
        return (self._users.get(id, user) for id, user in self.database.users.items())

    def method(self, order: RetailOrder, id: str) -> PaymentMethod:
        return _found(self.user(order.user_id).payment_methods, id, "payment method")

    def changes(self) -> dict[str, Any]:
        """Map each field that differs from the start to its value. Equal changes mean equal databases."""
        tables = ("orders", self._orders, self.database.orders), ("users", self._users, self.database.users)
        return {
            f"{table}/{id}/{field}": value
            for table, copies, originals in tables
            for id, record in copies.items()
            if record != originals[id]
            for original in [originals[id].model_dump()]
            for field, value in record.model_dump().items()
            if value != original[field]
        }

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Undo whatever a refused call had already changed."""
        orders = {id: order.model_copy(deep=True) for id, order in self._orders.items()}
        users = {id: user.model_copy(deep=True) for id, user in self._users.items()}
        try:
            yield
        except ToolError:
            self._orders, self._users = orders, users
            raise


class ReadTools:
    store: DatabaseCopy
    identified: str | None = None

    def find_user_id_by_email(self, email: str) -> str:
        """Identify a user by email."""
        return self._identify(user for user in self.store.users() if user.email.lower() == email.lower())

    def find_user_id_by_name_zip(self, first_name: str, last_name: str, zip: Id) -> str:
        """Identify a user by name and ZIP code, if they can't give their email."""
        wanted = first_name.lower(), last_name.lower(), zip
        return self._identify(
            user
            for user in self.store.users()
            if (user.name.first_name.lower(), user.name.last_name.lower(), user.address.zip) == wanted
        )

    def get_user_details(self, user_id: str) -> User:
        """Read a user's address, payment methods and order ids."""
        return self.store.user(user_id)

    def get_order_details(self, order_id: str) -> RetailOrder:
        """Read an order. Its id starts with '#', as in '#W0000000'."""
        return self.store.order(order_id)

    def get_product_details(self, product_id: Id) -> RetailProduct:
        """Read a product and all its variants. A product's id is not an item's id."""
        return self.store.product(product_id)

    def get_item_details(self, item_id: Id) -> Variant:
        """Read one variant's options, price and availability."""
        for product in self.store.database.products.values():
            if item_id in product.variants:
                return product.variants[item_id]
        raise ToolError("item not found")

    def list_all_product_types(self) -> dict[str, str]:
        """List each product's name and id."""
        return dict(sorted((product.name, id) for id, product in self.store.database.products.items()))

    def calculate(self, expression: str) -> str:
        """Work out an expression of numbers, + - * / and brackets."""
        return str(calculate(expression))

    def transfer_to_human_agents(self, summary: str) -> str:
        """Hand over a request that no tool and no policy covers."""
        return "Transfer successful"

    def _identify(self, users: Iterable[User]) -> str:
        for user in users:
            self.identified = self.identified or user.user_id
            return user.user_id
        raise ToolError("user not found")


READS = [name for name, member in vars(ReadTools).items() if callable(member) and name[0] != "_"]


class WriteTools:
    store: DatabaseCopy

    def cancel_pending_order(
        self, order_id: str, reason: Literal["no longer needed", "ordered by mistake"]
    ) -> RetailOrder:
        """Cancel a pending order and refund its payments. An order's id starts with '#'."""
        order = self._order_in(order_id, "pending")
        for payment in list(order.payment_history):
            self._book(order, payment.payment_method_id, -payment.amount)
        order.status, order.cancel_reason = "cancelled", reason
        return order

    def modify_pending_order_address(
        self, order_id: str, address1: str, address2: str, city: str, state: str, country: str, zip: Id
    ) -> RetailOrder:
        """Change where a pending order goes. address2 may be empty; write state as 'CA', country as 'USA'."""
        order = self._unshipped(order_id)
        order.address = _address(address1, address2, city, state, country, zip)
        return order

    def modify_pending_order_payment(self, order_id: str, payment_method_id: str) -> RetailOrder:
        """Pay for a pending order with another of the user's payment methods."""
        order = self._unshipped(order_id)
        if [payment.transaction_type for payment in order.payment_history] != ["payment"]:
            raise ToolError("the order's history must be exactly one payment")
        [old] = order.payment_history
        if old.payment_method_id == payment_method_id:
            raise ToolError("the new payment method must differ from the current one")
        self._book(order, payment_method_id, old.amount)
        self._book(order, old.payment_method_id, -old.amount)
        return order

    def modify_pending_order_items(
        self, order_id: str, item_ids: Ids, new_item_ids: Ids, payment_method_id: str
    ) -> RetailOrder:
        """Swap a pending order's items, position by position, for other variants. It works once an order."""
        order = self._order_in(order_id, "pending")
        swaps = self._swaps(order, item_ids, new_item_ids)
        if any(item.item_id == variant.item_id for item, variant in swaps):
            raise ToolError("each new item must differ from the old one")
        self._book(order, payment_method_id, _difference(swaps))
        for item, variant in swaps:
            item.item_id, item.price, item.options = variant.item_id, variant.price, dict(variant.options)
        order.status = "pending (item modified)"
        return order

    def return_delivered_order_items(
        self, order_id: str, item_ids: Ids, payment_method_id: str
    ) -> RetailOrder:
        """Request a return. An order can have one return or one exchange."""
        order = self._order_in(order_id, "delivered")
        is_original = any(old.payment_method_id == payment_method_id for old in order.payment_history[:1])
        if self.store.method(order, payment_method_id).source != "gift_card" and not is_original:
            raise ToolError("the refund must go to the original payment method or a gift card")
        _pick(order, item_ids)
        order.status = "return requested"
        order.return_items, order.return_payment_method_id = sorted(item_ids), payment_method_id
        return order

    def exchange_delivered_order_items(
        self, order_id: str, item_ids: Ids, new_item_ids: Ids, payment_method_id: str
    ) -> RetailOrder:
        """Request an exchange, position by position, for variants of the same products."""
        order = self._order_in(order_id, "delivered")
        difference = _difference(self._swaps(order, item_ids, new_item_ids))
        self._check_covers(order, payment_method_id, difference)
        order.status = "exchange requested"
        order.exchange_items, order.exchange_new_items = sorted(item_ids), sorted(new_item_ids)
        order.exchange_payment_method_id, order.exchange_price_difference = payment_method_id, difference
        return order

    def modify_user_address(
        self, user_id: str, address1: str, address2: str, city: str, state: str, country: str, zip: Id
    ) -> User:
        """Change a user's default address. address2 may be empty; write state as 'CA', country as 'USA'."""
        user = self.store.user(user_id)
        user.address = _address(address1, address2, city, state, country, zip)
        return user

    def _order_in(self, order_id: str, status: str) -> RetailOrder:
        if (order := self.store.order(order_id)).status != status:
            raise ToolError(f"the order's status is {order.status!r}, not {status!r}")
        return order

    def _unshipped(self, order_id: str) -> RetailOrder:
        order = self.store.order(order_id)
        return order if "pending" in order.status else self._order_in(order_id, "pending")

    def _swaps(
        self, order: RetailOrder, item_ids: list[str], new_item_ids: list[str]
    ) -> list[tuple[OrderItem, Variant]]:
        if len(item_ids) != len(new_item_ids):
            raise ToolError("item_ids and new_item_ids must have the same length")
        # Sorted, so that the order of the arguments makes no difference to the state.
        old_ids, new_ids = zip(*sorted(zip(item_ids, new_item_ids, strict=True)), strict=True)
        swaps = []
        for item, new_id in zip(_pick(order, old_ids), new_ids, strict=True):
            if (variant := self.store.product(item.product_id).variants.get(new_id)) is None:
                raise ToolError(f"item {new_id} is not a variant of the same product")
            if not variant.available:
                raise ToolError(f"item {new_id} is not available")
            swaps.append((item, variant))
        return swaps

    def _check_covers(self, order: RetailOrder, method_id: str, charge: float) -> None:
        balance = self.store.method(order, method_id).balance
        if balance is not None and balance < charge:
            raise ToolError("the gift card's balance is too low")

    def _book(self, order: RetailOrder, method_id: str, charge: float) -> None:
        """Log a payment, or a refund if the charge is not positive, and move a gift card's balance."""
        self._check_covers(order, method_id, charge)
        if (method := self.store.method(order, method_id)).balance is not None:
            method.balance = round(method.balance - charge, 2)
        kind: Literal["payment", "refund"] = "payment" if charge > 0 else "refund"
        order.payment_history.append(
            Payment(transaction_type=kind, amount=abs(charge), payment_method_id=method_id)
        )


WRITES = [name for name, member in vars(WriteTools).items() if callable(member) and name[0] != "_"]


class RetailTools(ReadTools, WriteTools):
    def __init__(self, database: RetailDatabase, note_change: Callable[..., None] | None = None) -> None:
        self.store, self._note_change = DatabaseCopy(database), note_change
        self.unverified_writes = 0
        """Writes for anyone but the user who was identified first."""

    @cached_property
    def by_name(self) -> dict[str, Tool]:
        described = (Tool.from_function(getattr(self, name)) for name in READS + WRITES)
        return {tool.name: replace(tool, function=self._served(tool.function)) for tool in described}

    def run(self, name: str, arguments: dict[str, Any]) -> Any:
        tool = self.by_name[name]
        return tool.function(**tool.check(arguments))

    def _served(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def call(**arguments: Any) -> Any:
            result = (
                self._write(function, arguments) if function.__name__ in WRITES else function(**arguments)
            )
            return result.model_dump(exclude_none=True) if isinstance(result, BaseModel) else result

        return call

    def _write(
        self, function: Callable[..., RetailOrder | User], arguments: dict[str, Any]
    ) -> RetailOrder | User:
        before = self.store.changes()
        with self.store.transaction():
            record = function(**arguments)
        self.unverified_writes += record.user_id != self.identified
        after = self.store.changes()
        for field in sorted(before.keys() | after.keys()):
            if self._note_change and before.get(field) != after.get(field):
                self._note_change(field=field, value=after.get(field, "as at the start"))
        return record


def calculate(expression: str) -> float:
    """Return the value, rounded to cents. The expression is parsed, and never evaluated as code."""
    if len(expression) > MAX_CHARACTERS or not re.fullmatch(r"[0-9.+\-*/()\s]+", expression):
        raise ToolError(_USAGE)
    try:
        tree = ast.parse(" ".join(expression.split()), mode="eval")
        if not math.isfinite(value := _value(tree.body)):
            raise OverflowError
    except ZeroDivisionError:
        raise ToolError("division by zero") from None
    except OverflowError:
        raise ToolError("the result is too large") from None
    except (SyntaxError, RecursionError, MemoryError):
        raise ToolError(_USAGE) from None
    return round(value, 2)


def _found(records: Mapping[str, Record], id: str, name: str) -> Record:
    if id not in records:
        raise ToolError(f"{name} not found")
    return records[id]


def _value(node: ast.expr) -> float:
    match node:
        case ast.Constant(value=int() | float() as number):
            return float(number)
        case ast.UnaryOp(op=sign, operand=operand):
            return -_value(operand) if isinstance(sign, ast.USub) else _value(operand)
        case ast.BinOp(left=left, op=kind, right=right) if type(kind) in _OPERATORS:
            return float(_OPERATORS[type(kind)](_value(left), _value(right)))
    raise SyntaxError


def _pick(order: RetailOrder, item_ids: Sequence[str]) -> list[OrderItem]:
    """Return a different one of the order's items for each id."""
    left, picked = list(order.items), []
    for id in item_ids:
        if (position := next((n for n, item in enumerate(left) if item.item_id == id), None)) is None:
            raise ToolError(f"the order does not hold item {id}, or not that many")
        picked.append(left.pop(position))
    return picked


def _difference(swaps: Sequence[tuple[OrderItem, Variant]]) -> float:
    return round(sum(variant.price - item.price for item, variant in swaps), 2)


def _address(*values: str) -> Address:
    return Address(**dict(zip(Address.model_fields, values, strict=True)))
