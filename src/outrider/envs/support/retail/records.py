"""The records of tau2-bench's retail database."""

from typing import Literal, Self

from pydantic import BaseModel, FiniteFloat, model_validator


class Variant(BaseModel):
    item_id: str
    options: dict[str, str]
    available: bool
    price: FiniteFloat


class Product(BaseModel):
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


class Item(BaseModel):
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


class Order(BaseModel):
    order_id: str
    user_id: str
    address: Address
    items: list[Item]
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


class Database(BaseModel):
    products: dict[str, Product]
    users: dict[str, User]
    orders: dict[str, Order]
