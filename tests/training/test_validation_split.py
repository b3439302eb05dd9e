"""Which chats `outrider sft` holds out."""

from outrider import Message
from outrider.training.chats import Chat
from outrider.training.config import TrainConfig
from outrider.training.sft import _split


def chat(*turns, trained):
    messages = [Message(role=role, content=content) for role, content in turns]
    return Chat("", messages, [], trained)


def sizes(chats, seed=0):
    return [*map(len, _split(chats, None, TrainConfig(seed=seed)))]


def test_a_shared_greeting_or_example_does_not_make_chats_the_same():
    asked = [[("user", f"{number}?"), ("assistant", "Yes.")] for number in range(20)]
    greeting = ("system", "Help."), ("assistant", "Hello.")
    example = ("user", "One?"), ("assistant", "No.")
    assert sizes([chat(*greeting, *own, trained=[1, 3]) for own in asked]) == [18, 2]
    assert sizes([chat(*example, *own, trained=[3]) for own in asked]) == [18, 2]


def test_an_opening_that_most_chats_have_is_never_held_out():
    chats = [
        chat(("user", asked), ("assistant", "Yes."), trained=[1]) for asked in ["Hi"] * 91 + [*"abcdefghi"]
    ]
    assert all(sizes(chats, seed) == [99, 1] for seed in range(40))
