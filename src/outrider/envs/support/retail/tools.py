"""All sixteen retail tools, under the benchmark's names and arguments. The descriptions are ours."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property, wraps
from typing import Any

from pydantic import BaseModel

from outrider import Tool, ToolError
from outrider.envs.support.retail import arithmetic
from outrider.envs.support.retail.records import Database, Order, Product, User, Variant
from outrider.envs.support.retail.store import Store
from outrider.envs.support.retail.writes import Id, WriteTools


class ReadTools:
    store: Store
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

    def get_order_details(self, order_id: str) -> Order:
        """Read an order. Its id starts with '#', as in '#W0000000'."""
        return self.store.order(order_id)

    def get_product_details(self, product_id: Id) -> Product:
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
        return str(arithmetic.calculate(expression))

    def transfer_to_human_agents(self, summary: str) -> str:
        """Hand over a request that no tool and no policy covers."""
        return "Transfer successful"

    def _identify(self, users: Iterable[User]) -> str:
        for user in users:
            self.identified = self.identified or user.user_id
            return user.user_id
        raise ToolError("user not found")


READS = [name for name, member in vars(ReadTools).items() if callable(member) and name[0] != "_"]
WRITES = [name for name, member in vars(WriteTools).items() if callable(member) and name[0] != "_"]


class RetailTools(ReadTools, WriteTools):
    def __init__(self, database: Database, note_change: Callable[..., None] | None = None) -> None:
        self.store, self._note_change = Store(database), note_change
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

    def _write(self, function: Callable[..., Order | User], arguments: dict[str, Any]) -> Order | User:
        before = self.store.changes()
        with self.store.transaction():
            record = function(**arguments)
        self.unverified_writes += record.user_id != self.identified
        after = self.store.changes()
        for field in sorted(before.keys() | after.keys()):
            if self._note_change and before.get(field) != after.get(field):
                self._note_change(field=field, value=after.get(field, "as at the start"))
        return record
