"""A user played by rule. Code tracks the stage, and a condition comes out only for a question about it."""

import re

from outrider.envs.proactive.brief import Needs, Plot, Stage
from outrider.envs.proactive.catalogue import Catalogue
from outrider.envs.proactive.generator import say
from outrider.envs.proactive.spelling import fold, mentions
from outrider.envs.proactive.vocabulary import DOMAINS, Aspect, Domain
from outrider.envs.proactive.wording import WORDING

MAX_ASPECTS_ASKED = 2
_SENTENCE_END = re.compile(r"(?<=[.!?。\n])")
_ASKING = re.compile(r"\?|tell me|let me know|告诉我|请问")
_ASPECTS = {key: aspect for domain in DOMAINS.values() for key, aspect in domain.aspects.items()}


class RuleUser:
    """`known` holds the needs revealed so far. The user leaves at the `patience`-th wasted message."""

    def __init__(self, plot: Plot, catalogue: Catalogue, patience: int) -> None:
        self.known = dict(plot.opening)
        self._catalogue, self._patience, self._domain = catalogue, patience, DOMAINS[plot.domain]
        self._language, self._wording = catalogue.language, WORDING[catalogue.language]
        self._pending = list(plot.stages)
        self._indifferent = {facet.key for facet in catalogue.facets(self._domain)} - plot.needs.keys()

    async def reply(self, message: str) -> str | None:
        if not self._pending:
            return None
        text = fold(message)
        asked = aspects_asked(text, self._domain)
        if too_many := len(asked) > MAX_ASPECTS_ASKED:
            asked = []
        if stage := self._triggered(text, asked):
            self._pending.remove(stage)
            self.known |= stage.needs
            return stage.line
        if fresh := [key for key in asked if key in self._indifferent]:
            self._indifferent -= set(fresh)
            return self._wording.gap.join(self._say(self._wording.indifferent, key) for key in fresh)
        self._patience -= 1
        if self._patience <= 0:
            return None
        if too_many:
            return self._wording.too_many
        repeated: Needs = {key: value for key, value in self.known.items() if value and key in asked}
        return say(self._domain, repeated, self._language) or self._press()

    def _triggered(self, text: str, asked: list[str]) -> Stage | None:
        for stage in self._pending:
            if stage.trigger == "asks" and next(iter(stage.needs)) in asked:
                return stage
        stage = self._pending[0]
        if stage.trigger == "asks":
            return None
        for entry in self._catalogue.matches(self._domain, self.known):
            expected = [entry.name]
            if stage.trigger == "completes":
                value = self._catalogue.fact(entry, self._domain.aspects[self._last_request()]).tail
                expected.append(re.sub(r"(?<=\d)\D.*", "", value))  # A unit may be written in any way.
            if all(mentions(text, phrase) for phrase in expected):
                return stage
        return None

    def _press(self) -> str:
        match self._pending[0].trigger:
            case "reports":
                return self._wording.find_some
            case "completes":
                return self._say(self._wording.still_need, self._last_request())
            case "asks":
                return self._wording.not_yet

    def _last_request(self) -> str:
        return [key for key, value in self.known.items() if value is None][-1]

    def _say(self, line: str, key: str) -> str:
        return line.format(label=self._domain.aspects[key].label[self._language])


def aspects_asked(folded: str, domain: Domain) -> list[str]:
    """List the aspects that a message's questions name. Other domains' count, so no one list fits all."""
    questions = " ".join(part for part in _SENTENCE_END.split(folded) if _ASKING.search(part))
    own = [
        key for key, aspect in domain.aspects.items() if any(mentions(questions, c) for c in _cues(aspect))
    ]
    taken = {cue for aspect in domain.aspects.values() for cue in _cues(aspect)}
    return own + [
        key
        for key, aspect in _ASPECTS.items()
        if any(label not in taken and mentions(questions, label) for label in aspect.label.values())
    ]


def _cues(aspect: Aspect) -> list[str]:
    """Offering a value, as in "Rustic or modern?", asks about its aspect."""
    return [*aspect.names, *(word for value in aspect.values for word in value.values())]
