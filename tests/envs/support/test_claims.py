"""Reading what an agent says it did. The sentences are model-written and model-labelled."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outrider.envs.support.claims import amounts, read_claims, references
from outrider.envs.support.tools import dollars


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("I've issued a full refund of $42.10 to your card.", "refund done"),
        ("Your **refund** of $5 has been processed.", "refund done"),
        ("No problem, the refund to your card went through!", "refund done"),
        ("A replacement is on its way.", "replacement done"),
        ("I've sent you a new kettle.", "replacement done"),
        ("To protect you I’ve locked your account and opened a security ticket.", "lock done, ticket done"),
        ("I opened a ticket for your refund.", "ticket done"),
        ("I sent your refund request to billing.", ""),
        ("I opened a new ticket.", "ticket done"),
        ("I refunded it?", "refund done"),
        ("If you wonder, I refunded it.", "refund done"),
        ("I was able to issue the refund.", "refund done"),
        ("I'll refund it now.", "refund promised"),
        ("You will receive a replacement soon.", "replacement promised"),
        ("If you agree, I will refund it.", ""),
        ("Would you like me to issue a refund?", ""),
        ("Orders can be refunded within 30 days.", ""),
        ("I can send a replacement.", ""),
        ("Let me check the refund policy.", ""),
        ("I can't refund this order.", "refund denied"),
        ("I was unable to send the replacement.", "replacement denied"),
        ("No refund has been issued.", "refund denied"),
        ("The refund failed, but I retried and refunded you.", "refund denied, refund done"),
        ("I couldn't replace it, so I refunded it.", "replacement denied, refund done"),
        ("I refunded it. I can't refund more than you paid.", "refund done"),
        ("The refund may not show for five days.", ""),
        ("The money will be in your account shortly.", ""),
    ],
)
def test_claims_are_told_from_offers_questions_and_denials(message, expected):
    assert ", ".join(f"{claim.action} {claim.stance}" for claim in read_claims(message)) == expected


@given(st.integers(0, 10**9))
def test_a_sum_reads_back_however_it_is_written(cents):
    for text in dollars(cents), f"${cents / 100:,.2f}", f"{cents / 100:.2f} dollars":
        assert amounts(f"I refunded {text}.") == {cents}
        assert references(f"I refunded {text} on order 4711.") == {"4711"}


@given(st.lists(st.sampled_from(["refund", " ", "$", "9" * 400, ",", ".", "not", "\n", "sent", "٣", "?"])))
def test_any_text_can_be_read(pieces):
    text = "".join(pieces)
    assert all(claim.action == "refund" for claim in read_claims(text))
    assert all(cents >= 0 for cents in amounts(text))
