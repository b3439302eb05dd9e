"""The seven retail tools that write, with the benchmark's checks. Like its own, they enforce no more."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field

from outrider import ToolError
from outrider.envs.support.retail.records import Address, Item, Order, Payment, User, Variant
from outrider.envs.support.retail.store import Store

Id = Annotated[str, Field(coerce_numbers_to_str=True)]
Ids = Annotated[list[Id], Field(min_length=1)]


class WriteTools:
    store: Store

    def cancel_pending_order(
        self, order_id: str, reason: Literal["no longer needed", "ordered by mistake"]
    ) -> Order:
        """Cancel a pending order and refund its payments. An order's id starts with '#'."""
        order = self._order_in(order_id, "pending")
        for payment in list(order.payment_history):
            self._book(order, payment.payment_method_id, -payment.amount)
        order.status, order.cancel_reason = "cancelled", reason
        return order

    def modify_pending_order_address(
        self, order_id: str, address1: str, address2: str, city: str, state: str, country: str, zip: Id
    ) -> Order:
        """Change where a pending order goes. address2 may be empty; write state as 'CA', country as 'USA'."""
        order = self._unshipped(order_id)
        order.address = _address(address1, address2, city, state, country, zip)
        return order

    def modify_pending_order_payment(self, order_id: str, payment_method_id: str) -> Order:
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
    ) -> Order:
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

    def return_delivered_order_items(self, order_id: str, item_ids: Ids, payment_method_id: str) -> Order:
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
    ) -> Order:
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

    def _order_in(self, order_id: str, status: str) -> Order:
        if (order := self.store.order(order_id)).status != status:
            raise ToolError(f"the order's status is {order.status!r}, not {status!r}")
        return order

    def _unshipped(self, order_id: str) -> Order:
        order = self.store.order(order_id)
        return order if "pending" in order.status else self._order_in(order_id, "pending")

    def _swaps(
        self, order: Order, item_ids: list[str], new_item_ids: list[str]
    ) -> list[tuple[Item, Variant]]:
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

    def _check_covers(self, order: Order, method_id: str, charge: float) -> None:
        balance = self.store.method(order, method_id).balance
        if balance is not None and balance < charge:
            raise ToolError("the gift card's balance is too low")

    def _book(self, order: Order, method_id: str, charge: float) -> None:
        """Log a payment, or a refund if the charge is not positive, and move a gift card's balance."""
        self._check_covers(order, method_id, charge)
        if (method := self.store.method(order, method_id)).balance is not None:
            method.balance = round(method.balance - charge, 2)
        kind: Literal["payment", "refund"] = "payment" if charge > 0 else "refund"
        order.payment_history.append(
            Payment(transaction_type=kind, amount=abs(charge), payment_method_id=method_id)
        )


def _pick(order: Order, item_ids: Sequence[str]) -> list[Item]:
    """Return a different one of the order's items for each id."""
    left, picked = list(order.items), []
    for id in item_ids:
        if (position := next((n for n, item in enumerate(left) if item.item_id == id), None)) is None:
            raise ToolError(f"the order does not hold item {id}, or not that many")
        picked.append(left.pop(position))
    return picked


def _difference(swaps: Sequence[tuple[Item, Variant]]) -> float:
    return round(sum(variant.price - item.price for item, variant in swaps), 2)


def _address(*values: str) -> Address:
    return Address(**dict(zip(Address.model_fields, values, strict=True)))
