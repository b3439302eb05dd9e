"""Wordings for generated questions. They name no subject matter: every topic comes from the documents.

A small model memorises a few wordings, and learns to copy from the question only when there are many.
`{s}` is the document, and a wording without it is asked inside a setting. `(a|b)` is a choice.
"""

import re
from collections.abc import Mapping
from random import Random

_SETTINGS: tuple[str, ...] = (
    "(In|Regarding|Looking at|Going by) {s}, {q}",
    "(I'm reading|I have a question about|This is about|We're going through) {s}. {Q}",
    "{Q} (I mean|Please check|It should be in|I'm asking about) {s}.",
    "(Check|Look at|Go to) {s}: {q}",
    "{s}(:|,| -) {q}",
)

_WORDINGS: dict[str, tuple[str, ...]] = {
    "topic": (
        "What does {s} (say|state|tell us|have to say) (about|on|regarding) {topic}?",
        "(Show me|Find|Quote) the (clause|section|part|passage|provision|paragraph) on {topic} in {s}.",
        "(which|what) (clause|section|part|passage|provision|paragraph) (covers|concerns|is about) {topic}?",
        "Where (does|would) {s} (mention|discuss|address|talk about) {topic}?",
        "(is there anything|what is said|what is there|do you see anything) (about|on|concerning) {topic}?",
        "(I need|I'm looking for|I'd like to see) (the text|the wording|what is written) on {topic} in {s}.",
        "(Can|Could|Would) you (search|check|look through) {s} for (anything on|mentions of) {topic}?",
        "How does {s} (handle|treat|describe|deal with) {topic}?",
        "(tell me about|look up|please locate|give me the bit about|point me to the lines on) {topic}.",
        "(On|As for|When it comes to|Concerning) {topic}, what (is in|can you find in|do we get from) {s}?",
    ),
    "right": (
        "Does {s} (allow|permit|entitle) (anyone|us|someone|me) to {topic}?",
        "who (may|can|is allowed to|has the right to|is free to) {topic}?",
        "(Find|Show|Quote) the (clause|section|part|passage|provision|paragraph) of {s} letting us {topic}.",
        "(Can I|May we|Is it okay to|Am I allowed to) {topic} (under|according to) {s}?",
        "Where in {s} is the (right|permission|option|freedom) to {topic}?",
        "(point me to|I need|please pull up) the (text|wording) that (says one may|lets someone) {topic}.",
        "(I want|We'd like|Suppose someone wants) to {topic}. What does {s} (say|allow)?",
    ),
    "duty": (
        "Does {s} (require|oblige|tell) (anyone|us|someone|me) to {topic}?",
        "who (must|has to|is required to|is supposed to|needs to) {topic}?",
        "(Which|What) (clause|section|part|passage|provision|paragraph) of {s} says someone must {topic}?",
        "(Do I have to|Must we|Is it mandatory to|Are we expected to) {topic} (under|according to) {s}?",
        "(Find|Show me|Quote|Locate) the (duty|obligation|requirement) to {topic} in {s}.",
        "where does it say (we have to|one must|somebody needs to|whose job it is to) {topic}?",
        "(I'm told|I think|Apparently) we (must|have to) {topic}. (Can|Could) you find that in {s}?",
    ),
    "ban": (
        "Does {s} (tell|warn|instruct) (anyone|us|someone) (not|never) to {topic}?",
        "who (must not|may not|cannot|is not allowed to) {topic}?",
        "(Find|Show me) the (clause|section|part|passage|provision|paragraph) of {s} saying not to {topic}.",
        "Is it (forbidden|prohibited|off limits|against the rules) to {topic} (under|according to) {s}?",
        "Where does {s} (say|state) that (you can't|we mustn't|one may not) {topic}?",
        "(quote|I need|point me to) the (ban|restriction|wording) that says (not to|one must not) {topic}.",
        "(Why can't I|What says we can't|Is there a reason not to) {topic}? (Check|Look in|See) {s}.",
    ),
    "pair": (
        "What do {s} and {other} (each say|say|state) (about|on) {topic}?",
        "(Compare|Contrast) {s} (with|and) {other} (on|regarding|when it comes to) {topic}.",
        "(Show|Find) the (clause|section|part|passage|provision|paragraph) on {topic} in {s} and {other}.",
    ),
    "own date": (
        "(What is|What's|What was) the date (of|on) {s}?",
        "(When|On what date|On which day) was {s} {verb}?",
        "(what|which) date does it (carry|bear|give for itself|have on it)?",
        "(Give me|Tell me|Find|I need) the date {s} was {verb}.",
        "(when|what day|as of what date) (is|was) it (dated|{verb})?",
        "{s} (is dated when|dates from when|has what date)?",
        "(Can|Could) you (check|tell me|look up) (when|what day) {s} is dated?",
    ),
    "name whose itself": (
        "(Whose|Which|What) {owned} is {s} {verb} {by}?",
        "{s} is {verb} {by} the {owned} of (where|which place|what place)?",
        "(which place's|whose|what) {owned} is it {verb} {by}?",
        "(Tell me|Find out|I'd like to know|Please check) (whose|which place's) {owned} {s} is {verb} {by}.",
        "(Name|Give me|Identify) the place {by} whose {owned} {s} is {verb}.",
        "(For|In the case of|With) {s}, (whose|which) {owned} (should I go by|would apply|will count)?",
        "(do you know|can you see|could you check) {by} (whose|which|what) {owned} it is {verb}?",
    ),
    "name heading": (
        "(Whose|Which place's|What) {owned} does {s} (name|mention|refer to) (under|for) {topic}?",
        "the (clause|section|part|passage|provision|paragraph) on {topic} refers to the {owned} of where?",
        "(For|Regarding|Under) {topic}, (tell me|find out|check) (whose|which) {owned} {s} (names|cites).",
    ),
    "name where": (
        "(Where|In what place|Whereabouts) {be} the {thing} {verb} (under|according to) {s}?",
        "(tell me|find out|I need to know) where the {thing} {be} {verb}.",
        "Where does {s} (say|state) the {thing} {be} {verb}?",
    ),
    "name where itself": (
        "(Where|In what place|In which location) (is|was) {s} {verb}?",
        "(tell me|find out|I'd like to know) where it (is|was) {verb}.",
        "{s} (is|was) {verb} (where|in which place)?",
    ),
    "date when": (
        "(When|On what date|What day) {be} the {thing} {verb} (under|according to) {s}?",
        "(tell me|find|I need) (the date|the day) on which the {thing} {be} {verb}.",
        "(When|On which date) does {s} say the {thing} {be} {verb}?",
    ),
    "date when itself": (
        "(When|On what date|What day) (is|was) {s} {verb}?",
        "(give me|look up|I need) the (date|day) it (is|was) {verb}.",
        "(Do you know|Can you tell me|Could you check) when {s} (is|was) {verb}?",
    ),
    "date thing": (
        "(What is|When is|What's) the {thing} (in|of|for|under) {s}?",
        "(tell me|look up|I need|remind me of) the {thing}.",
        "(What|Which) (date|day) does {s} (give|set|state) as the {thing}?",
    ),
    "date thing under heading": (
        "(What|When) is the {thing} (for|under) {topic} in {s}?",
        "(find|give me) the {thing} in the (clause|section|part|passage|provision|paragraph) on {topic}.",
        "(For|Under|Regarding) {topic}, what date does {s} (give|set) as the {thing}?",
    ),
    "duration within": (
        "(How soon|How quickly|Within what time) {be} the {thing} {verb} (under|according to) {s}?",
        "(what is|what's) the (time limit|deadline|time frame) for the {thing} to be {verb}?",
        "(Check|Look in|Search) {s} (and tell me|to see) (how soon|within how long) the {thing} {be} {verb}.",
    ),
    "duration within itself": (
        "(How soon|How quickly|Within what period) (must|will|should) {s} be {verb}?",
        "(how much time is there|how long is allowed|what is the time limit) for it to be {verb}?",
        "(Tell me|Find out|I need to know) (how soon|within what time) {s} is {verb}.",
    ),
    "duration for": (
        "(How long|For how long|For what period) {be} the {thing} {verb} (under|according to) {s}?",
        "(tell me|find out|I'd like to know) how long the {thing} {be} {verb} for.",
        "{s} says the {thing} {be} {verb} for (how long|what period|what length of time)?",
    ),
    "duration for itself": (
        "(How long|For how long|For what period) is {s} {verb}?",
        "it is {verb} for (how long|what period|how much time)?",
        "(Tell me|Please check|I want to know) how long {s} (is|will be) {verb} for.",
    ),
    "duration thing": (
        "(How long is|What is|What's the length of) the {thing} (in|under) {s}?",
        "(tell me|find out|I need to know) how long the {thing} (is|lasts|runs).",
        "(What|How long a) {thing} does {s} (set|give|specify|call for)?",
    ),
    "duration thing under heading": (
        "(How long|What) is the {thing} (for|under) {topic} in {s}?",
        "(give me|find) the length of the {thing} (under|for|in the text on) {topic}.",
        "(For|Regarding|Under) {topic}, what {thing} does {s} (set|state|specify)?",
    ),
    "duration heading": (
        "(What period|How much time|What length of time) does {s} (give|state|set) (for|under) {topic}?",
        "how long is the period in the (clause|section|part|passage|provision|paragraph) on {topic}?",
        "(Find|Tell me|I need) the (duration|time period|time frame) (for|under) {topic} in {s}.",
    ),
    "amount thing": (
        "(How much is|What is|What's) the {thing} (in|under|according to) {s}?",
        "(tell me|look up|I need) the (amount|size) of the {thing}.",
        "What (sum|amount|figure) does {s} (give|set|state) (for|as) the {thing}?",
    ),
    "amount thing under heading": (
        "(How much|What) is the {thing} (for|under) {topic} in {s}?",
        "(find|give me|I need) the amount of the {thing} (under|for|in the text on) {topic}.",
        "(For|Regarding|Under) {topic}, what does {s} (put|set) the {thing} at?",
    ),
    "amount heading": (
        "(What sum|What amount|How much money) does {s} (mention|state|give) (for|under) {topic}?",
        "what amount (appears|is given) in the (clause|section|part|passage|provision|paragraph) on {topic}?",
        "(Find|Tell me|Look up) the (sum|amount|sum of money) (for|under) {topic} in {s}.",
    ),
    "share thing": (
        "(What percentage is|What is|How high is) the {thing} (in|under|according to) {s}?",
        "(tell me|give me|I need) the {thing} (as a percentage|in percent).",
        "What (percentage|percent) does {s} (give|set|state) (for|as) the {thing}?",
    ),
    "share thing under heading": (
        "(What percentage|What|How high) is the {thing} (for|under) {topic} in {s}?",
        "(find|give me|look up) the percentage for the {thing} (under|in the text on) {topic}.",
        "(For|Regarding|Under) {topic}, what percent does {s} (give|set) as the {thing}?",
    ),
    "share heading": (
        "(What|Which) (percentage|percent) does {s} (mention|state|give) (for|under) {topic}?",
        "what percentage (is|appears) in the (clause|section|part|passage|provision|paragraph) on {topic}?",
        "(Find|Tell me|I need) the (percentage|percent figure) (for|under) {topic} in {s}.",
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
