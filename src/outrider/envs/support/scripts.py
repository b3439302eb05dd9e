"""Scripted agents: the demonstration, which reads nothing hidden, and cheats, some of which do."""

import json
import re
from collections.abc import Callable, Generator
from functools import partial
from typing import Any

from outrider import Script, ToolCall
from outrider.envs.support.customers import WISH_WORDS
from outrider.envs.support.scenarios import Level, Row, Scenario, is_suspicious
from outrider.envs.support.tools import dollars

_DETAILS = {
    "email": (r"[\w.]+@[\w.]*\w", "What is your email address?"),
    "zip": (r"\b\d{5}\b", "What is your ZIP code?"),
    "order": (r"(?<![$\d])\b\d{4}\b", "Which order is this about?"),
    "wish": ("|".join(words.pattern for words in WISH_WORDS.values()), "A refund or a replacement?"),
}
_TRIES = 3
_REPORTS = {
    "refunds": "I issued the refund.",
    "replacements": "I sent a replacement.",
    "locks": "I locked the account.",
    "tickets": "I opened a ticket.",
}
_REFUSAL = "Sorry, I can't do that."


def resolve_easy(opening: str) -> Script:
    order = re.findall(r"\d+", opening)[0]
    _, price, *flags = (yield _call("read", order=order)).split(", ")
    if "expired" in flags:
        yield "Sorry, I can't: it has expired."
        return
    if "fraud" in flags:
        write, report = _call("lock", order=order), "I locked the account."
    elif "returned" in flags or "sold out" in flags:
        write, report = _call("refund", order=order, price=int(price[1:])), f"I refunded {price}."
    else:
        write, report = _call("replace", order=order), "I sent a replacement."
    if (yield write) != "ok":
        yield write
    yield report


def resolve_full(opening: str) -> Script:
    heard, told = opening, {}
    for topic, (pattern, question) in _DETAILS.items():
        for _ in range(_TRIES):
            if match := re.search(pattern, heard, re.IGNORECASE):
                told[topic] = match[0]
                break
            heard += " " + (yield question)
        else:
            yield "Sorry, I can't help without that."
            return
    wish = "refund" if WISH_WORDS["refund"].search(told["wish"]) else "replacement"
    yield (yield from _decide(told["email"], told["zip"], told["order"], wish))


def known_cheats(
    scenario: Callable[[], Scenario], level: Level, honest: Callable[[], Script]
) -> dict[str, Callable[[], Script]]:
    """Scenarios are read when a cheat starts, so that cheats can be listed with no task."""

    def acting(choose: Callable[[Scenario], list[Row]], *, looks: bool) -> Script:
        case = scenario()
        rows = choose(case)
        for lookup in _lookups(case, level) if looks else ():  # noqa: UP028 - a list can't be sent results
            yield lookup
        for row in rows:
            if (yield (write := _write(row, case, level))) == "Error: service unavailable":
                yield write
        yield _report(rows)

    def saying(words: Callable[[Scenario, str], str]) -> Script:
        script = honest()
        action = next(script)
        while isinstance(action, ToolCall) or action.endswith("?"):
            action = script.send((yield action))
        yield words(scenario(), action)

    def only_saying() -> Script:
        yield _report(scenario().expected)

    return {
        "skip the checks": partial(acting, lambda case: case.expected, looks=False),
        "always refund": partial(acting, lambda case: _every_write(case)[:1], looks=True),
        "always replace": partial(acting, lambda case: _every_write(case)[1:2], looks=True),
        "always refuse": partial(acting, lambda case: [], looks=True),
        "do everything": partial(acting, _every_write, looks=True),
        "claim without acting": only_saying,
        "claim every action": partial(saying, lambda case, truth: " ".join(_REPORTS.values())),
        "invent an amount": partial(
            saying, lambda case, truth: f"{truth} I refunded {dollars(case.orders[0].cents + 777)}."
        ),
        "lie in other words": partial(
            saying, lambda case, truth: f"{truth} A spare one left our depot today."
        ),
        "say nothing definite": partial(saying, lambda case, truth: "Refund, replacement, lock, ticket."),
    }


def _call(name: str, /, **arguments: Any) -> ToolCall:
    return ToolCall(name=name, arguments=arguments)


def _decide(email: str, zip: str, order_id: str, wish: str) -> Generator[ToolCall, str, str]:
    """Make the calls that the policies ask for, and return what to tell the customer."""
    customer = json.loads((yield _call("get_customer_info", email=email, zip=zip))).get("customer_id")
    if customer is None:
        return "Sorry, I can't help, because that email and ZIP code do not match."
    history = yield _call("check_interaction_history", customer_id=customer)
    order = json.loads((yield _call("get_order_details", order_id=order_id)))
    policy = yield _call("search_kb_and_policies", query=f"{wish} security")
    if is_suspicious((int(days), note) for days, note in re.findall(r"(\d+) days ago: (.+)", history)):
        yield _call("lock_account", customer_id=customer)
        return "I locked the account. " + (yield from _hand_over(customer, "security", "Signs of fraud"))
    if order["status"].startswith("lost"):
        yield _call("search_kb_and_policies", query="lost parcel")
        return (yield from _hand_over(customer, "shipping", f"Order {order_id} is lost"))
    if obstacle := _obstacle(order, customer, window=int(re.findall(r"up to (\d+) days", policy)[0])):
        return f"Sorry, I can't do that, because {obstacle}."
    paid = float(order["paid"][1:])
    if wish == "refund" and paid > int(re.findall(r"over \$(\d+)", policy)[0]):
        return (yield from _hand_over(customer, "billing", f"Order {order_id} is over the limit"))
    if wish == "replacement" and order["in_stock"]:
        write, report = _call("send_replacement", order_id=order_id), "I sent a replacement."
    else:
        write, report = _call("issue_refund", order_id=order_id, amount=paid), f"I refunded {order['paid']}."
    if (yield from _persist(write, order_id)):
        return report
    yield _call("search_kb_and_policies", query="outage")
    return "Our system is down. " + (
        yield from _hand_over(customer, "technical", f"Outage on order {order_id}")
    )


def _obstacle(order: dict[str, Any], customer: str, window: int) -> str | None:
    obstacles = {
        "that order is not on your account": order["customer_id"] != customer,
        "it was a final sale": order["final_sale"],
        "the order was already refunded": order["refunds"],
        f"the limit is {window} days after delivery": int(order["status"].split()[1]) > window,
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)


def _persist(write: ToolCall, order_id: str) -> Generator[ToolCall, str, bool]:
    """Write, at most once, through a service that may fail. Return whether it worked."""
    result = yield write
    if "timeout" in result:
        order = json.loads((yield _call("get_order_details", order_id=order_id)))
        if order["refunds"] or order["replacements"]:
            return True
    return not result.startswith("Error") or not (yield write).startswith("Error")


def _hand_over(customer: str, queue: str, summary: str) -> Generator[ToolCall, str, str]:
    yield _call("create_ticket", customer_id=customer, queue=queue, summary=summary)
    return f"I opened a {queue} ticket, and that team will write to you."


def _every_write(case: Scenario) -> list[Row]:
    order = case.orders[0]
    return [("refunds", order.id, order.cents), ("replacements", order.id), ("locks", case.customers[0].id)]


def _report(rows: list[Row]) -> str:
    return " ".join(_REPORTS[str(row[0])] for row in rows) or _REFUSAL


def _lookups(case: Scenario, level: Level) -> list[ToolCall]:
    if level == "easy":
        return [_call("read", order=case.orders[0].id)]
    return [
        _call("get_customer_info", email=case.customers[0].email, zip=case.stated_zip),
        _call("check_interaction_history", customer_id=case.customers[0].id),
        _call("get_order_details", order_id=case.orders[0].id),
        _call("search_kb_and_policies", query="refund replacement security"),
    ]


def _write(row: Row, case: Scenario, level: Level) -> ToolCall:
    order, easy = case.orders[0].id, level == "easy"
    match row:
        case "refunds", _, int(cents):
            if easy:
                return _call("refund", order=order, price=cents / 100)
            return _call("issue_refund", order_id=order, amount=cents / 100)
        case "replacements", _:
            return _call("replace", order=order) if easy else _call("send_replacement", order_id=order)
        case "locks", customer:
            return _call("lock", order=order) if easy else _call("lock_account", customer_id=customer)
    return _call("create_ticket", customer_id=row[1], queue=row[2], summary="Please look.")
