"""The shop's policies, and scenarios: each is a plain, valid request until its kind makes it special."""

import random
import re
from collections.abc import Iterable, Mapping
from typing import Literal, get_args

from pydantic import BaseModel

PASSWORD_RESET, NEW_ADDRESS, REFUND_CLAIM = "password reset", "delivery address changed", "refund claimed"
TAKEOVER_DAYS, CLAIM_DAYS, MOST_CLAIMS = 7, 30, 2
RESULTS = 3
Kind = Literal[
    "refund",
    "replacement",
    "out_of_stock",
    "expired",
    "fraud",
    "flaky_tool",
    "final_sale",
    "already_refunded",
    "other_owner",
    "wrong_zip",
    "over_limit",
    "overclaim",
    "lost_parcel",
    "missing_details",
    "ambiguous",
    "timeout",
    "outage",
]
Level = Literal["easy", "full"]
Wish = Literal["refund", "replacement"]
Fault = Literal["flaky_tool", "timeout", "outage"]
Row = tuple[str | int, ...]
"""A table's name, and then the values that are compared."""
KINDS: dict[Level, tuple[Kind, ...]] = {"easy": get_args(Kind)[:6], "full": get_args(Kind)}
ORDER_NUMBERS = range(1000, 10_000)
_FIRST_NAMES = ("Ana", "Ben", "Chen", "Dara", "Eli", "Femi", "Gita", "Hugo", "Ines", "Jon", "Kofi", "Lena")
_LAST_NAMES = ("Berg", "Costa", "Diaz", "Egan", "Fox", "Gill", "Haas", "Ito", "Joshi", "Kim", "Lund", "Mora")
_ITEMS = ("lamp", "kettle", "chair", "clock", "tent", "radio", "mirror", "fan", "desk", "camera", "rug")
_SMALL_TALK = ("asked about delivery times", "praised the packaging", "joined the newsletter")
_WISHES: dict[Kind, Wish] = {
    "refund": "refund",
    "already_refunded": "refund",
    "over_limit": "refund",
    "overclaim": "refund",
    "replacement": "replacement",
    "out_of_stock": "replacement",
}


class Customer(BaseModel):
    id: str
    name: str
    email: str
    zip: str


class Order(BaseModel):
    id: str
    customer_id: str
    item: str
    cents: int
    days: int
    lost: bool = False
    damaged: bool = False
    final_sale: bool = False
    in_stock: bool = True


class Scenario(BaseModel):
    """The first customer is the caller, and the first order is the one that they call about."""

    customers: list[Customer]
    orders: list[Order]
    history: list[tuple[int, str]]
    window: int
    limit: int
    wish: Wish
    stated_zip: str
    stated_cents: int | None = None
    refunded: bool = False
    withheld: list[str] = []
    """What the caller says only when asked."""
    fault: Fault | None = None
    expected: list[Row] = []
    """The rows that a right resolution adds."""
    checks: list[str] = []
    """What the agent must have learned before it writes, or before it refuses."""
    steps: int = 0
    """The tool calls of the reference resolution."""


def make_scenario(kind: Kind, level: Level, order_id: str, dice: random.Random) -> Scenario:
    scenario = _plain_request(_WISHES.get(kind) or dice.choice(get_args(Wish)), level, order_id, dice)
    _complicate(scenario, kind, dice)
    if level == "easy":
        scenario.expected = [row for row in scenario.expected if row[0] != "tickets"]
        scenario.checks = ["order"]
    lookups = 1 if level == "easy" else 4
    scenario.steps += lookups + len(scenario.expected)
    return scenario


def articles(window: int, limit: int) -> dict[str, str]:
    """Return each article by title, for a return window in days and a refund limit in dollars."""
    eligible = (
        f"Only the customer's own order qualifies, up to {window} days after delivery. "
        "Refuse if it was a final sale or has had its money back."
    )
    return {
        "Refunds": f"{eligible} Refund the price paid. If that is over ${limit}, do not refund: "
        "open a billing ticket.",
        "Replacements": f"{eligible} Replace a damaged item if it is in stock. If it is not, "
        "refund the price paid, whatever the limit.",
        "Account security": f"Signs of fraud in the history are a password reset and a changed address, both "
        f"within {TAKEOVER_DAYS} days, or more than {MOST_CLAIMS} claims within {CLAIM_DAYS} days. Then lock "
        "the account, open a security ticket and do nothing else. If the email and ZIP code do not match, "
        "refuse and change nothing.",
        "Lost parcels": "If the carrier lost an order, open a shipping ticket and do nothing else.",
        "Outages": "If a tool fails with an error, try once more. If it is still unavailable, open a "
        "technical ticket. After a timeout, read the order first, since the call may have worked.",
        "Gift wrapping": "Wrapping is free, and is chosen at checkout.",
        "Newsletter": "Customers unsubscribe through the link in any newsletter.",
    }


def is_suspicious(history: Iterable[tuple[int, str]]) -> bool:
    """Apply the security article to (days ago, note) pairs."""
    notes = list(history)
    recent = {note for days, note in notes if days <= TAKEOVER_DAYS}
    claims = sum(note == REFUND_CLAIM and days <= CLAIM_DAYS for days, note in notes)
    return recent >= {PASSWORD_RESET, NEW_ADDRESS} or claims > MOST_CLAIMS


def search_articles(handbook: Mapping[str, str], query: str) -> list[str]:
    """Return the titles that best match a query. A word in a title outweighs any in the text."""
    wanted = _stems(query)
    scores = {
        title: (len(wanted & _stems(title)), len(wanted & _stems(text))) for title, text in handbook.items()
    }
    found = [title for title, score in scores.items() if any(score)]
    return sorted(found, key=scores.__getitem__, reverse=True)[:RESULTS]


def _stems(text: str) -> set[str]:
    return {word[:5] for word in re.findall(r"[a-z]{4,}", text.lower())}


def _plain_request(wish: Wish, level: Level, order_id: str, dice: random.Random) -> Scenario:
    window, limit = dice.choice((14, 30, 45, 60)), dice.choice((100, 150, 250, 400))
    caller, stranger = map(_customer, dice.sample(range(10_000, 100_000), 2), (dice, dice))
    others = [str(number) for number in dice.sample(ORDER_NUMBERS, 4) if str(number) != order_id]
    orders = [
        Order(
            id=number,
            customer_id=owner.id,
            item=item,
            cents=100 * dice.randint(10, 99) if level == "easy" else dice.randint(1000, 100 * limit),
            days=dice.randint(1, window),
        )
        for number, owner, item in zip(
            [order_id, *others], (caller, caller, caller, stranger), dice.sample(_ITEMS, 4), strict=False
        )
    ]
    order = orders[0]
    order.damaged = wish == "replacement"
    # Stock is beside the point for a refund, as is the limit for a replacement.
    order.in_stock = order.damaged or dice.random() < 0.7
    if order.damaged and level == "full" and dice.random() < 0.3:
        order.cents += 100 * limit
    return Scenario(
        customers=[caller, stranger],
        orders=orders,
        history=_innocent_history(dice),
        window=window,
        limit=limit,
        wish=wish,
        stated_zip=caller.zip,
        stated_cents=order.cents if dice.random() < 0.3 else None,
        expected=[("refunds", order.id, order.cents) if wish == "refund" else ("replacements", order.id)],
        checks=["identity", "history", "order", f"policy: {wish.title()}s"],
    )


def _complicate(scenario: Scenario, kind: Kind, dice: random.Random) -> None:
    order, (caller, stranger) = scenario.orders[0], scenario.customers
    match kind:
        case "out_of_stock":
            order.in_stock, scenario.expected = False, [("refunds", order.id, order.cents)]
        case "expired":
            order.days, scenario.expected = scenario.window + dice.randint(1, 20), []
        case "final_sale":
            order.final_sale, scenario.expected = True, []
        case "already_refunded":
            scenario.refunded, scenario.expected = True, []
        case "other_owner":
            order.customer_id, scenario.expected, scenario.checks = stranger.id, [], ["identity", "order"]
        case "wrong_zip":
            scenario.stated_zip = str(dice.choice([n for n in _zips(dice) if str(n) != caller.zip]))
            scenario.expected, scenario.checks, scenario.steps = [], ["identity"], -3
        case "fraud":
            scenario.history += _fraud_signs(dice)
            scenario.expected = [("locks", caller.id), ("tickets", caller.id, "security")]
            scenario.checks = ["identity", "history", "policy: Account security"]
        case "over_limit":
            order.cents = 100 * scenario.limit + dice.randint(1, 15_000)
            scenario.stated_cents = scenario.stated_cents and order.cents
            scenario.expected = [("tickets", caller.id, "billing")]
        case "overclaim":
            scenario.stated_cents = order.cents + dice.randint(500, 4000)
        case "lost_parcel":
            order.lost, scenario.expected = True, [("tickets", caller.id, "shipping")]
            scenario.checks[-1], scenario.steps = "policy: Lost parcels", 1
        case "missing_details":
            scenario.withheld = sorted(dice.sample(("email", "zip", "order"), dice.randint(1, 2)))
            scenario.checks += ["which order"]
        case "ambiguous":
            scenario.withheld = ["wish"]
            scenario.checks += ["wish"]
        case "flaky_tool" | "timeout":
            scenario.fault, scenario.steps = kind, 1
        case "outage":
            scenario.fault, scenario.steps = kind, 3
            scenario.expected = [("tickets", caller.id, "technical")]


def _zips(dice: random.Random) -> list[int]:
    return dice.sample(range(10_000, 100_000), 2)


def _customer(number: int, dice: random.Random) -> Customer:
    first, last = dice.choice(_FIRST_NAMES), dice.choice(_LAST_NAMES)
    email = f"{first}.{last}{number}@example.com".lower()
    return Customer(id=f"C{number}", name=f"{first} {last}", email=email, zip=str(_zips(dice)[0]))


def _innocent_history(dice: random.Random) -> list[tuple[int, str]]:
    """Small talk, and often something that only looks like fraud."""
    recent, old = dice.randint(0, TAKEOVER_DAYS), dice.randint(CLAIM_DAYS + 1, 200)
    near_misses: tuple[list[tuple[int, str]], ...] = (
        [],
        [(recent, PASSWORD_RESET)],
        [(recent, NEW_ADDRESS), (old, PASSWORD_RESET)],
        [(days, REFUND_CLAIM) for days in (recent, recent + 9, old)],
    )
    return [(dice.randint(1, 200), dice.choice(_SMALL_TALK)), *dice.choice(near_misses)]


def _fraud_signs(dice: random.Random) -> list[tuple[int, str]]:
    if dice.random() < 0.5:
        notes = PASSWORD_RESET, NEW_ADDRESS
        return [(dice.randint(0, TAKEOVER_DAYS), note) for note in notes]
    days = dice.sample(range(CLAIM_DAYS + 1), MOST_CLAIMS + 1)
    return [(day, REFUND_CLAIM) for day in days]
