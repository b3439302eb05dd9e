"""Wordings for generated questions. They name no subject matter: every topic comes from the documents.

A small model memorises a few wordings, and learns to copy from the question only when there are many.
"""

import re
from collections.abc import Mapping
from random import Random

# In each wording `{s}` is the document. One without it is asked inside a setting. `(a|b)` is a choice.
_SETTINGS = (
    "(In|Under|According to|For|Looking at|Going by) {s}, {q}",
    "(In|Under) {s}, {q}",
    "(Regarding|About|A question on) {s}: {q}",
    "I (am reading|am reviewing|have|need to check) {s}. {Q}",
    "{Q} (See|Check|Look in|I mean) {s}.",
)
_PART = "(clause|section|part|passage|provision|paragraph)"
_FIND = "(Find|Show me|Locate|Quote|Point me to|Give me|Cite|Pull up|I need|Look up)"
_STATES = "(set|give|state|specify|name|mention|fix)"
_IN = "(in|under)"
_WORDINGS = {
    "topic": (
        "What does {s} (say|state) (about|on|regarding) {topic}?",
        f"{_FIND} the {_PART} (on|about|covering|dealing with) {{topic}} in {{s}}.",
        f"{_FIND} the {{topic}} (clause|section|wording|language|text) (in|of|from) {{s}}.",
        f"Which {_PART} of {{s}} (covers|deals with|addresses|discusses|concerns) {{topic}}?",
        f"(which|what) {_PART} (covers|is about|handles|describes|sets out) {{topic}}?",
        "(Where|How) does {s} (deal with|address|cover|treat|handle|discuss) {topic}?",
        "Where in {s} (can I read about|do I find|is there something on) {topic}?",
        "(what is said about|is there anything on|what should I know about|what do we learn about) {topic}?",
        "Does {s} (mention|cover|say anything about|touch on) {topic}?",
        f"{_FIND} what {{s}} says (about|on) {{topic}}.",
    ),
    "right": (
        "(Does|Where does|When does) {s} (allow|permit|entitle) (anyone|someone|one side) to {topic}?",
        "(who may|who can|who is free to|is it possible to|can one|may someone|who gets to) {topic}?",
        f"{_FIND} the (right|power|option|freedom) to {{topic}} {_IN} {{s}}.",
        f"(Can|May) (we|they|anyone|either side) {{topic}} {_IN} {{s}}?",
        f"(which|what) {_PART} (lets someone|says who may|makes it possible to) {{topic}}?",
    ),
    "duty": (
        "(Does|Where does) {s} (require|oblige|expect) (anyone|someone|one side) to {topic}?",
        "(who must|who has to|who is supposed to|does anyone need to|is it necessary to) {topic}?",
        f"{_FIND} the (duty|obligation|requirement|promise) to {{topic}} {_IN} {{s}}.",
        f"(Must|Should) (we|they|anyone|either side) {{topic}} {_IN} {{s}}?",
        f"Which {_PART} of {{s}} (makes someone|says who must) {{topic}}?",
    ),
    "ban": (
        "(Does|Where does) {s} (forbid|limit the right of) (anyone|someone|one side) to {topic}?",
        "(who may not|who cannot|is anyone allowed to|is it forbidden to|is one free to) {topic}?",
        f"{_FIND} the (limits|rules|conditions) on who may {{topic}} {_IN} {{s}}.",
        f"(Can|May) (we|they|anyone|either side) {{topic}} {_IN} {{s}}?",
    ),
    "own date": (
        "(When|On which day|On which date|As of when|At what date) was {s} {verb}?",
        "(When|On which day|As of what date) was {s} (signed|drawn up|concluded|written|agreed)?",
        "(What|Which) date (does {s} bear|is on {s}|does {s} carry|appears at the top of {s})?",
        "(Give me|Tell me|I need|Look up|State) the date (of|on) {s}.",
        "(Tell me|I need to know|Do you know) when {s} was {verb}.",
        "(when was it {verb}|what is its date)?",
        "{s} was {verb} (when|on what day)?",
    ),
    "name whose itself": (
        "{by} (which|what|whose) {owned} is {s} {verb}?",
        "{s} is {verb} {by} (which|what|whose) {owned}?",
        "(Which|What|Whose) {owned} is {s} {verb} {by}?",
        "(which|what|whose) {owned} is it {verb} {by}?",
        "(Name|Tell me|Give me) the place whose {owned} {s} is {verb} {by}.",
        "(Which|What) (place|territory|region)'s {owned} (is {s} {verb} {by}|does {s} use|does {s} follow)?",
    ),
    "name heading": (
        "(Which|What|Whose) {owned} does {s} (name|choose|specify|pick) (for|as to|under) {topic}?",
        "(which|what|whose) {owned} (does it name|does it choose|would count) (for|as to) {topic}?",
    ),
    "name where": (
        f"(Where|In which place) {{be}} the {{thing}} {{verb}} {_IN} {{s}}?",
        "where {be} the {thing} {verb}?",
    ),
    "name where itself": ("(Where|In which place) is {s} {verb}?",),
    "date when": (
        f"(When|On what day) {{be}} the {{thing}} {{verb}} {_IN} {{s}}?",
        "when {be} the {thing} {verb}?",
    ),
    "date when itself": ("(When|On what day) is {s} {verb}?",),
    "date thing": (f"(When|What date) is the {{thing}} {_IN} {{s}}?", "when is the {thing}?"),
    "date thing under heading": ("when is the {thing} for {topic}?",),
    "duration within": (
        f"(How soon|How quickly|Within what time) {{be}} the {{thing}} {{verb}} {_IN} {{s}}?",
        "(how soon|within how long) {be} the {thing} {verb}?",
    ),
    "duration within itself": ("(How soon|Within what time) is {s} {verb}?",),
    "duration for": (
        f"For how long {{be}} the {{thing}} {{verb}} {_IN} {{s}}?",
        "how long {be} the {thing} {verb} for?",
    ),
    "duration for itself": (
        "For (how long|what period|how much time) is {s} {verb}?",
        "How long is {s} {verb} for?",
    ),
    "duration thing": (
        f"(How long is|What is the length of) the {{thing}} {_IN} {{s}}?",
        "(how long is|what is the length of|how much time is allowed for) the {thing}?",
        f"(Tell me|Give me) the length of the {{thing}} {_IN} {{s}}.",
    ),
    "duration thing under heading": (
        "how long is the {thing} for {topic}?",
        f"What length of {{thing}} does {{s}} {_STATES} for {{topic}}?",
    ),
    "duration heading": (
        f"(What period|How much time|How long a time|What time limit) does {{s}} {_STATES} for {{topic}}?",
        "(how long is the period|how much time is given|what is the time frame) for {topic}?",
    ),
    "amount thing": (f"(How much|How large|What) is the {{thing}} {_IN} {{s}}?", "how much is the {thing}?"),
    "amount thing under heading": ("how much is the {thing} for {topic}?",),
    "amount heading": (f"(What amount|What sum|How much money) does {{s}} {_STATES} (for|under) {{topic}}?",),
    "share thing": (f"What percentage is the {{thing}} {_IN} {{s}}?", "how high is the {thing}?"),
    "share thing under heading": ("what percentage is the {thing} for {topic}?",),
    "share heading": (f"What percentage does {{s}} {_STATES} (for|under) {{topic}}?",),
    "pair": (
        "Compare what {s} says about {topic} with what {other} says.",
        f"{_FIND} the {_PART} on {{topic}} in two documents: first {{s}}, second {{other}}.",
        "How does {s} differ from {other} on {topic}?",
    ),
}


def word_question(form: str, slots: Mapping[str, str], random: Random, *, has_clauses: bool) -> str:
    """Choose a wording of a form, and fill it. `slots["s"]` names the document."""
    wording = random.choice(_WORDINGS[form])
    if not has_clauses:
        wording = re.sub(r"clause\||\|provision", "", wording)
    if "{s}" not in wording:
        wording = _choose(wording, random)
        wording = random.choice(_SETTINGS).replace("{q}", wording).replace("{Q}", _capitalised(wording))
    return re.sub(r"\.\.(?= |$)", ".", _capitalised(_choose(wording, random).format_map(slots)))


def _choose(wording: str, random: Random) -> str:
    return re.sub(r"\(([^()]*)\)", lambda choice: random.choice(choice[1].split("|")), wording)


def _capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]
