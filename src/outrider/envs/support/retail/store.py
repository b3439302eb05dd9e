"""One episode's view of the database. Only the records that it touches are copied."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from outrider import ToolError
from outrider.envs.support.retail.records import Database, Order, PaymentMethod, Product, User

Record = TypeVar("Record")


class Store:
    def __init__(self, database: Database) -> None:
        self.database = database
        self._orders: dict[str, Order] = {}
        self._users: dict[str, User] = {}

    def product(self, id: str) -> Product:
        return _found(self.database.products, id, "product")

    def order(self, id: str) -> Order:
        if id not in self._orders:
            self._orders[id] = _found(self.database.orders, id, "order").model_copy(deep=True)
        return self._orders[id]

    def user(self, id: str) -> User:
        if id not in self._users:
            self._users[id] = _found(self.database.users, id, "user").model_copy(deep=True)
        return self._users[id]

    def users(self) -> Iterator[User]:
        return (self._users.get(id, user) for id, user in self.database.users.items())

    def method(self, order: Order, id: str) -> PaymentMethod:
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


def _found(records: Mapping[str, Record], id: str, name: str) -> Record:
    if id not in records:
        raise ToolError(f"{name} not found")
    return records[id]
