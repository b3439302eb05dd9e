import asyncio

import pytest

from outrider.envs.proactive.generator import World
from outrider.envs.proactive.graph import fold
from outrider.envs.proactive.tasks import Disclosure, Plot
from outrider.envs.proactive.users import RuleUser, aspects_asked
from outrider.envs.proactive.vocabulary import DOMAINS, WORDING

CATALOGUE = World("en", False, 0)
HOTEL, ELSEWHERE = CATALOGUE.entries["hotel"][0], CATALOGUE.entries["hotel"][-1]
PLOT = Plot(
    domain="hotel",
    opening={"city": HOTEL.facts["city"]},
    stages=[
        Disclosure(trigger="reports", needs={"price": None}, line="PRICE"),
        Disclosure(trigger="asks", needs={"style": HOTEL.facts["style"]}, line="STYLE"),
        Disclosure(trigger="completes", needs={"rooms": None}, line="ROOMS"),
    ],
)
REPORT = f"{HOTEL.name} costs €{HOTEL.facts['price'].split()[0]}."


def talk(*messages, patience=9):
    async def replies():
        return [await user.reply(message) for message in messages]

    user = RuleUser(PLOT, CATALOGUE, patience)
    return asyncio.run(replies())


def test_each_stage_waits_for_its_trigger():
    assert talk(ELSEWHERE.name, HOTEL.name, REPORT, "What decor?", HOTEL.name, REPORT, "Done.") == [
        "Name some that fit first.",
        "PRICE",
        "That is not quite what I need yet.",
        "STYLE",
        "I still need the price.",
        "ROOMS",
        None,
    ]


def test_one_stage_comes_out_at_a_time():
    assert talk(*[f"{REPORT} Which style?"] * 3) == ["STYLE", "PRICE", "ROOMS"]


def test_a_fair_question_is_answered_and_costs_no_patience():
    replies = talk("Which view?", "Where?", "Which view?", patience=2)
    assert replies == ["Any view will do.", f"The city must be {HOTEL.facts['city']}.", None]


@pytest.mark.parametrize(
    "message",
    ["Anything else?", "I will think about style.", "City, style or view?", "Style, cuisine, lease?", ""],
)
def test_a_poor_question_reveals_nothing(message):
    assert talk(message)[0] in (WORDING["en"].find_some, WORDING["en"].too_many)


@pytest.mark.parametrize(
    ("message", "asked"),
    [
        ("Rustic or MODERN?", ["style"]),
        ("It has a river view. Let me know which styles you like.", ["style"]),
        ("Does it suit your lifestyle?", []),
        ("这家景观很好。您喜欢什么风格？", ["style"]),
        ("请问预算是多少，想去哪里", ["city", "price"]),
    ],
)
def test_questions_are_read_in_both_languages(message, asked):
    assert aspects_asked(fold(message), DOMAINS["hotel"]) == asked


def test_no_word_of_a_domain_asks_about_a_second_facet():
    for domain in DOMAINS.values():
        for facet in domain.facets:
            for word in *facet.names, *(word for value in facet.values for word in value.values()):
                for kind in domain.kind.values():
                    assert aspects_asked(fold(f"{kind} {word}?"), domain) == [facet.key], word
