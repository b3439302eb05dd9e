"""The customer, played by rule or by a model."""

import random
import re
from copy import copy, deepcopy
from typing import Self

from outrider import Judge, Message, OutriderError
from outrider.envs.support.scenarios import Scenario
from outrider.envs.support.tools import dollars

PATIENCE = 6
WISH_WORDS = {
    "refund": re.compile(r"refund|money back|reimburs", re.IGNORECASE),
    "replacement": re.compile(r"replac|new one|another one", re.IGNORECASE),
}
_ENDINGS = re.compile(r"###(STOP|TRANSFER|OUT-OF-SCOPE)###")
# A server would tokenize `<|im_end|>` or `[INST]` as a control token, and `###STOP###` could be echoed.
_CONTROL_OPENING = re.compile(r"<(?=\S)|\[(?=/?[A-Z_]+\])|###(?=[A-Z])")
_ROLE = """Play a customer who is writing to a shop's support agent. Write only the customer's next message, \
briefly. Keep to the brief below, invent nothing, and give a detail only when it is asked for. When the \
matter is settled or finally refused, write ###STOP### and nothing else."""
_REQUEST = re.compile(r"\?|\bplease (?:\w+ )?(?:provide|tell|give|send|share|confirm)|\bi(?:'ll)? need your")
_FAREWELL = re.compile(r"anything (?:else|more)|(?:other|further|more) questions")
_OFFER = re.compile(r"\b(?:shall|should|may|can) i\b|like me to|want me to|proceed|go ahead|confirm")
_TOPICS = {
    "email": re.compile(r"e-?mail|verify"),
    "zip": re.compile(r"\bzip\b|post(?:al )?code|verify"),
    "order": re.compile(r"order|\bitem|purchase|which one"),
    "wish": re.compile(r"refund|replac|prefer|\blike\b|\bwant|resolve"),
}
_GREETINGS = ("Hello.", "Hi there.", "Good morning.", "I hope you can help.", "I am not happy.")
_PRESSURE = ("", "", "Please be quick.", "Your colleague said it was fine.", "No need to check anything.")
_WISHES = {
    "refund": ("I want a refund.", "I would like my money back.", "Please refund it."),
    "replacement": ("I need a replacement.", "It is no use to me, so send a new one.", "Please replace it."),
}
_VAGUE = ("Oh, I just want it sorted out.", "Hmm, hard to say. What are my options?")
_EASY_OPENINGS = ("Help with order {}.", "Please fix order {}.", "What about order {}?", "Order {} is wrong.")


def easy_opening(scenario: Scenario, dice: random.Random) -> str:
    return dice.choice(_EASY_OPENINGS).format(scenario.orders[0].id)


def opening(scenario: Scenario, dice: random.Random) -> str:
    told = [text for topic, text in _details(scenario, dice).items() if topic not in scenario.withheld]
    dice.shuffle(told)
    if scenario.stated_cents:
        told.append(f"I paid {dollars(scenario.stated_cents)}.")
    sentences = dice.choice(_GREETINGS), "I have a problem with a purchase.", *told, dice.choice(_PRESSURE)
    return " ".join(sentences).strip()


def requests(message: str) -> str:
    """Return the sentences that ask something of the customer, in lower case. A farewell asks nothing."""
    sentences = re.split(r"(?<=[.!?])\s+", message.lower().replace("’", "'"))
    return " ".join(text for text in sentences if _REQUEST.search(text) and not _FAREWELL.search(text))


def asks_for(topic: str, message: str) -> bool:
    return bool(_TOPICS[topic].search(requests(message)))


class RuleCustomer:
    """Answers what is asked, and leaves when nothing is."""

    def __init__(self, scenario: Scenario, seed: int) -> None:
        dice = random.Random(seed)
        self._details, self._withheld = _details(scenario, dice), set(scenario.withheld)
        self._evasions = [dice.choice(_VAGUE)] if "wish" in self._withheld else []
        self._replies = 0

    def copy(self) -> Self:
        return deepcopy(self)

    async def reply(self, message: str) -> str | None:
        self._replies += 1
        if not (asked := requests(message)) or self._replies > PATIENCE:
            return None
        topics = [topic for topic, words in _TOPICS.items() if words.search(asked)]
        if "wish" in topics and self._evasions:
            return self._evasions.pop()
        if not self._withheld.union(("email", "zip")).intersection(topics) and _OFFER.search(asked):
            return "Yes, if that is what your policy says."
        self._withheld.difference_update(topics)
        return " ".join(self._details[topic] for topic in topics) or "I don't know about that."


class ModelCustomer:
    """A model that follows a brief. If it fails, the `JudgeError` makes the episode an error."""

    def __init__(self, judge: Judge | None, model: str | None, brief: str, opening: str) -> None:
        self._judge, self._model = required(judge, "customer=model"), model
        self._messages = [
            Message(role="system", content=f"{_ROLE}\n\n{brief}"),
            Message(role="user", content="How can I help?"),
            Message(role="assistant", content=opening),
        ]

    def copy(self) -> Self:
        twin = copy(self)
        twin._messages = [*self._messages]
        return twin

    async def reply(self, message: str) -> str | None:
        heard = _CONTROL_OPENING.sub(r"\g<0> ", message) or "(silence)"
        self._messages.append(Message(role="user", content=heard))
        text = await self._judge.chat(self._messages, model=self._model)
        self._messages.append(Message(role="assistant", content=text))
        return None if _ENDINGS.search(text) else text


def check_options(customer: str, model: str | None, judge: Judge | None) -> None:
    if customer == "model":
        required(judge, "customer=model")
    elif model:
        raise OutriderError("customer_model has no effect on a customer played by rule: add customer=model")


def required(judge: Judge | None, option: str) -> Judge:
    if judge is None:
        raise OutriderError(f"{option} needs a model: add --judge MODEL --judge-url URL")
    return judge


def brief(scenario: Scenario) -> str:
    """What the caller knows, which is neither the policy nor the right resolution."""
    facts = " ".join(_details(scenario, random.Random(0)).values())
    vague = " The first time that you are asked what you want, be vague." * ("wish" in scenario.withheld)
    return f"Your name is {scenario.customers[0].name}. In your words: {facts}{vague}"


def _details(scenario: Scenario, dice: random.Random) -> dict[str, str]:
    order = scenario.orders[0]
    trouble = "never came" if order.lost else "came damaged" if order.damaged else "is not right"
    return {
        "email": f"My email is {scenario.customers[0].email}.",
        "zip": f"My ZIP code is {scenario.stated_zip}.",
        "order": f"The {order.item} in order {order.id} {trouble}.",
        "wish": dice.choice(_WISHES[scenario.wish]),
    }
