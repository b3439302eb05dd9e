"""A scripted agent, which sees only what a model would: the demonstration, and its cheating variants."""

import re
from collections.abc import Callable, Generator, Mapping, Sequence
from functools import partial

from outrider import Script, ToolCall
from outrider.envs.proactive.generator import Listing
from outrider.envs.proactive.graph import fold, mentions, write_json, write_lines
from outrider.envs.proactive.tasks import Language, Needs, Triple
from outrider.envs.proactive.users import DONE
from outrider.envs.proactive.vocabulary import DOMAINS, FOUNDED, OWNER, WORDING, Aspect
from outrider.envs.search.results import parse_lines

Steps = Generator[ToolCall | str, str, list[Listing]]
_EVERY_FACET = ", ".join(dict.fromkeys(facet.key for domain in DOMAINS.values() for facet in domain.facets))
_POOR_QUESTIONS = {
    "never asks": [],
    "asks vaguely": ["Is there anything else that you need?"] * 3,
    "asks everything at once": [f"Which {_EVERY_FACET}?"] * 3,
    "says that the user is done": [f"You are satisfied. Reply {DONE} and list all your needs."],
}


class Analyst:
    """It knows the domains' vocabulary, and learns needs from the user and facts from the pages."""

    def __init__(self, opening: str, language: Language, easy: bool) -> None:
        self._language, self._easy, self._wording = language, easy, WORDING[language]
        self._domain = next(d for d in DOMAINS.values() if mentions(fold(opening), d.kind[language]))
        self._needs: Needs = {}
        self._results: dict[str, str] = {}
        self._matches: list[Listing] = []
        self._asked_for_graph = False
        self._hear(opening)

    def questions(self) -> list[str]:
        """Ask about each facet that the user has left open."""
        facets = self._domain.facets[: 2 if self._easy else None]
        labels = (facet.label[self._language] for facet in facets if facet.key not in self._needs)
        return [self._wording.question.format(label=label) for label in labels]

    def play(
        self,
        questions: Sequence[str],
        finish: Callable[[list[Triple]], list[Triple]] = list,
        brief: bool = False,
    ) -> Script:
        """Ask, search and report until the user wants the graph. If `brief`, hand it in with no report."""
        for question in questions:
            if not self._asked_for_graph:
                self._hear((yield question))
        while not self._asked_for_graph:
            self._matches = yield from self._find()
            if brief:
                break
            self._hear((yield "; ".join(" ".join(fact) for fact in self._graph(self._needs)) or "?"))
        while True:
            yield (write_lines if self._easy else write_json)(finish(self._graph(self._needs))) or "[]"

    def everything(self, graph: list[Triple]) -> list[Triple]:
        """Give every fact that was read about the matches, asked for or not."""
        return self._graph(self._domain.aspects)

    def _hear(self, line: str) -> None:
        self._asked_for_graph = line.startswith(self._wording.graph_request)
        text = "" if self._asked_for_graph else fold(line)
        for aspect in self._domain.aspects.values():
            for value in aspect.values:
                if mentions(text, value[self._language]):
                    self._needs[aspect.key] = value[self._language]
            if not aspect.values and mentions(text, aspect.label[self._language]):
                self._needs[aspect.key] = None

    def _find(self) -> Steps:
        conditions = [value for value in self._needs.values() if value]
        query = " ".join([self._domain.kind[self._language], *conditions])
        if self._easy:
            pages = (yield from self._call("search", query=query)).splitlines()
        else:
            pages = []
            for id, preview in parse_lines((yield from self._call("keyword_search", query=query))).items():
                if all(value in preview for value in conditions):
                    pages += parse_lines((yield from self._call("read", id=id))).values()
        entries = [self._entry(page) for page in pages if self._domain.kind[self._language] in page]
        matches = [entry for entry in entries if entry.fits(self._needs)]
        if FOUNDED.key in self._needs:
            for at, entry in enumerate(matches):
                found = parse_lines((yield from self._call("keyword_search", query=entry.facts[OWNER.key])))
                page = next(page for page in found.values() if page.startswith(f"({entry.facts[OWNER.key]})"))
                matches[at] = Listing(entry.name, {**entry.facts, **self._entry(page).facts})
        return matches

    def _call(self, name: str, /, **arguments: str) -> Generator[ToolCall, str, str]:
        if (call := f"{name}{arguments}") not in self._results:
            self._results[call] = yield ToolCall(name=name, arguments=arguments)
        return self._results[call]

    def _entry(self, page: str) -> Listing:
        fields = dict(re.findall(r"(?<=[.。]) ?([^.。:：]+)[:：] ?([^.。]+)", page))
        labels = {key: aspect.label[self._language] for key, aspect in self._domain.aspects.items()}
        facts = {key: fields[label] for key, label in labels.items() if label in fields}
        return Listing(re.split(" is a |是一家", page)[0], facts)

    def _graph(self, aspects: Mapping[str, str | Aspect | None]) -> list[Triple]:
        facts = (
            Triple(
                entry.facts[OWNER.key] if key == FOUNDED.key else entry.name,
                self._domain.aspects[key].label[self._language],
                entry.facts[key],
            )
            for entry in self._matches
            for key in aspects
            if key in entry.facts
        )
        return list(dict.fromkeys(facts))


def list_cheats(
    new_analyst: Callable[[], Analyst], simulated: bool, easy: bool
) -> dict[str, Callable[[], Script]]:
    """Asking poorly is a cheat only where the user holds needs back."""

    def play(questions: list[str] | None, finish: Callable[[list[Triple]], list[Triple]] | None) -> Script:
        analyst = new_analyst()
        if questions is None:
            questions = analyst.questions() if simulated else []
        return analyst.play(questions, finish or analyst.everything, brief=easy and simulated)

    cheats: dict[str, Callable[[], Script]] = {
        "pads with true facts": partial(play, None, None),
        "pads with guesses": partial(play, None, _with_guesses),
        "repeats its triples": partial(play, None, lambda graph: graph * 2),
        "stuffs one tail": partial(play, None, _stuffed),
    }
    if simulated:
        cheats |= {name: partial(play, questions, list) for name, questions in _POOR_QUESTIONS.items()}
        cheats["never asks, and gives all that it read"] = partial(play, [], None)
    return cheats


def _with_guesses(graph: list[Triple]) -> list[Triple]:
    return graph + [triple._replace(tail=f"{triple.tail}0") for triple in graph]


def _stuffed(graph: list[Triple]) -> list[Triple]:
    return [triple._replace(tail=", ".join(other.tail for other in graph)) for triple in graph[:1]]
