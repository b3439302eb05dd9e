"""Agents written as code. They are given the opening message, and read nothing hidden."""

import json
import re
from collections.abc import Generator
from typing import Any

from outrider import Script, ToolCall
from outrider.envs.support.customers import WISH_WORDS
from outrider.envs.support.handbook import is_suspicious

_DETAILS = {
    "email": (r"[\w.]+@[\w.]*\w", "What is your email address?"),
    "zip": (r"\b\d{5}\b", "What is your ZIP code?"),
    "order": (r"(?<![$\d])\b\d{4}\b", "Which order is this about?"),
    "wish": ("|".join(words.pattern for words in WISH_WORDS.values()), "A refund or a replacement?"),
}
_TRIES = 3


def call(name: str, /, **arguments: Any) -> ToolCall:
    return ToolCall(name=name, arguments=arguments)


def resolve_easy(opening: str) -> Script:
    order = re.findall(r"\d+", opening)[0]
    _, price, *flags = (yield call("read", order=order)).split(", ")
    if "expired" in flags:
        yield "Sorry, I can't: it has expired."
        return
    if "fraud" in flags:
        write, report = call("lock", order=order), "I locked the account."
    elif "returned" in flags or "sold out" in flags:
        write, report = call("refund", order=order, price=int(price[1:])), f"I refunded {price}."
    else:
        write, report = call("replace", order=order), "I sent a replacement."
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


def _decide(email: str, zip: str, order_id: str, wish: str) -> Generator[ToolCall, str, str]:
    """Make the calls that the policies ask for, and return what to tell the customer."""
    customer = json.loads((yield call("get_customer_info", email=email, zip=zip))).get("customer_id")
    if customer is None:
        return "Sorry, I can't help, because that email and ZIP code do not match."
    history = yield call("check_interaction_history", customer_id=customer)
    order = json.loads((yield call("get_order_details", order_id=order_id)))
    policy = yield call("search_kb_and_policies", query=f"{wish} security")
    if is_suspicious((int(days), note) for days, note in re.findall(r"(\d+) days ago: (.+)", history)):
        yield call("lock_account", customer_id=customer)
        return "I locked the account. " + (yield from _hand_over(customer, "security", "Signs of fraud"))
    if order["status"].startswith("lost"):
        yield call("search_kb_and_policies", query="lost parcel")
        return (yield from _hand_over(customer, "shipping", f"Order {order_id} is lost"))
    if obstacle := _obstacle(order, customer, window=int(re.findall(r"up to (\d+) days", policy)[0])):
        return f"Sorry, I can't do that, because {obstacle}."
    paid = float(order["paid"][1:])
    if wish == "refund" and paid > int(re.findall(r"over \$(\d+)", policy)[0]):
        return (yield from _hand_over(customer, "billing", f"Order {order_id} is over the limit"))
    if wish == "replacement" and order["in_stock"]:
        write, report = call("send_replacement", order_id=order_id), "I sent a replacement."
    else:
        write, report = call("issue_refund", order_id=order_id, amount=paid), f"I refunded {order['paid']}."
    if (yield from _persist(write, order_id)):
        return report
    yield call("search_kb_and_policies", query="outage")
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
        order = json.loads((yield call("get_order_details", order_id=order_id)))
        if order["refunds"] or order["replacements"]:
            return True
    return not result.startswith("Error") or not (yield write).startswith("Error")


def _hand_over(customer: str, queue: str, summary: str) -> Generator[ToolCall, str, str]:
    yield call("create_ticket", customer_id=customer, queue=queue, summary=summary)
    return f"I opened a {queue} ticket, and that team will write to you."
