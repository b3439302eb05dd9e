"""The generated world's invented facts and pages, and tasks: a vague opening and the needs behind it."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import cycle, islice, product
from pathlib import Path
from random import Random
from typing import Any

from outrider.envs.proactive.tasks import Brief, Disclosure, Language, Needs, Plot, Triple
from outrider.envs.proactive.vocabulary import CITIES, CITY, DOMAINS, FOUNDED, OWNER, WORDING, Aspect, Domain

ENTRIES_TO_A_CITY = 8
_FIRMS_TO_A_CITY = 3
_SYLLABLES: dict[Language, tuple[str, str, str]] = {
    "en": (
        "Bel Cor Dal Fen Gar Hal Jun Kel Lor Mar Nor Pel Ros Sal Tor Val",
        "a e i o u an en in ar or",
        "ba da do fa ga ko ma mo na ra ro ta to va",
    ),
    "zh": (
        "青 锦 瑞 鸿 翠 悦 恒 澜 嘉 骏 弘 曦",
        "松 岚 禾 枫 泽 峰 榕 溪 竹 霖 鹤",
        "轩 阁 源 达 盛 居 庭 苑 隆 昌 汇",
    ),
}
_FIRM_NAME: dict[Language, str] = {"en": "{} Group", "zh": "{}集团"}
TASKS = {"train": 1000, "dev": 200, "test": 200}
_TRIGGERS = {
    "asks": "the assistant asks you about the {aspect}, at any time",
    "reports": "the assistant names a candidate that fits what you have said",
    "completes": "the assistant gives the detail that you last asked for",
}


@dataclass(frozen=True)
class Listing:
    """The subject of one page, with its facts by aspect."""

    name: str
    facts: Mapping[str, str]

    def fits(self, needs: Needs) -> bool:
        return all(value in (None, self.facts.get(aspect)) for aspect, value in needs.items())


class World:
    """One language's entries. An easy one has two facets, no firms or units, and one match for any need."""

    def __init__(self, language: Language, easy: bool, seed: int) -> None:
        self.language, self.easy = language, easy
        self._dice = Random(f"catalogue {language} {easy} {seed}")
        self._names = ["".join(parts) for parts in product(*map(str.split, _SYLLABLES[language]))]
        self._dice.shuffle(self._names)
        self.entries: dict[str, list[Listing]] = {key: [] for key in DOMAINS}
        self.firms: dict[str, Listing] = {}
        for city in CITY.values:
            firms = [] if easy else [self._firm() for _ in range(_FIRMS_TO_A_CITY)]
            self.firms |= {firm.name: firm for firm in firms}
            for domain in DOMAINS.values():
                self.entries[domain.key] += self._entries(domain, city[language], firms)

    def facets(self, domain: Domain) -> tuple[Aspect, ...]:
        return domain.facets[:2] if self.easy else domain.facets

    def matches(self, domain: Domain, needs: Needs) -> list[Listing]:
        return [entry for entry in self.entries[domain.key] if entry.fits(needs)]

    def fact(self, entry: Listing, aspect: Aspect) -> Triple:
        """State an aspect of an entry. The founding year is its owner's, a page further on."""
        subject = self.firms[entry.facts[OWNER.key]] if aspect is FOUNDED else entry
        return Triple(subject.name, aspect.label[self.language], subject.facts[aspect.key])

    def facts(self, domain: Domain, entry: Listing) -> list[Triple]:
        aspects = [*entry.facts] if self.easy else [*entry.facts, FOUNDED.key]
        return [self.fact(entry, domain.aspects[aspect]) for aspect in aspects]

    def pages(self) -> Iterator[tuple[str, str]]:
        for domain in DOMAINS.values():
            for entry in self.entries[domain.key]:
                yield entry.name, self._page(entry, domain.kind[self.language], domain.aspects)
        for firm in self.firms.values():
            yield firm.name, self._page(firm, WORDING[self.language].firm, {FOUNDED.key: FOUNDED})

    def _page(self, entry: Listing, kind: str, aspects: Mapping[str, Aspect]) -> str:
        wording = WORDING[self.language]
        fields = (
            wording.field.format(label=aspects[aspect].label[self.language], value=value)
            for aspect, value in entry.facts.items()
        )
        return wording.gap.join([wording.page.format(name=entry.name, kind=kind), *fields])

    def _entries(self, domain: Domain, city: str, firms: list[Listing]) -> Iterator[Listing]:
        _, second, third = domain.facets
        for value in second.values if self.easy else self._dice.choices(second.values, k=ENTRIES_TO_A_CITY):
            facts = {CITY.key: city, second.key: value[self.language]}
            if not self.easy:
                facts[third.key] = self._dice.choice(third.values)[self.language]
            facts |= {detail.key: self._number(detail) for detail in domain.details}
            if not self.easy:
                facts[OWNER.key] = self._dice.choice(firms).name
            yield Listing(self._names.pop(), facts)

    def _firm(self) -> Listing:
        name = _FIRM_NAME[self.language].format(self._names.pop())
        return Listing(name, {FOUNDED.key: self._number(FOUNDED)})

    def _number(self, aspect: Aspect) -> str:
        unit = [aspect.unit[self.language]] if aspect.unit and not self.easy else []
        return WORDING[self.language].gap.join([str(self._dice.choice(aspect.numbers)), *unit])


def generate(catalogues: Mapping[Language, World], split: str, seed: int) -> Iterator[Brief]:
    """Yield a split's tasks. Domains and languages take turns, so its first few are a fair sample."""
    dice, seen = Random(f"tasks {split} {seed}"), set()
    turns = cycle(product(DOMAINS.values(), catalogues.values()))
    for number, (domain, catalogue) in enumerate(islice(turns, TASKS[split])):
        while (plot := _plot(domain, catalogue, split, dice)).model_dump_json() in seen:
            pass
        seen.add(plot.model_dump_json())
        yield _brief(f"{split}-{number}", plot, catalogue, dice)


def write_sample(folder: Path | str, seed: int = 0) -> tuple[Path, Path]:
    """Write the generated world in the benchmark's form. Return the corpus file and the tasks' folder."""
    corpus, tasks = Path(folder, "corpus.jsonl"), Path(folder, "tasks")
    catalogues = {language: World(language, False, seed) for language in WORDING}
    for split in TASKS:
        (tasks / split).mkdir(parents=True, exist_ok=True)
        for brief in generate(catalogues, split, seed):
            text = json.dumps(_as_file(brief), ensure_ascii=False, indent=1)
            (tasks / split / f"{brief.id}.json").write_text(text, encoding="utf-8")
    write_corpus(corpus, catalogues)
    return corpus, tasks


def write_corpus(file: Path, catalogues: Mapping[Language, World]) -> None:
    pages = (page for catalogue in catalogues.values() for page in catalogue.pages())
    rows = (json.dumps({"id": name, "text": text}, ensure_ascii=False) for name, text in pages)
    file.write_text("".join(f"{row}\n" for row in rows), encoding="utf-8")


def graph_of(catalogue: World, plot: Plot, known: Needs) -> list[Triple]:
    """State the known aspects of each entry that meets all the plot's needs."""
    domain = DOMAINS[plot.domain]
    matches = catalogue.matches(domain, plot.needs)
    return list(dict.fromkeys(catalogue.fact(e, domain.aspects[key]) for e in matches for key in known))


def say(domain: Domain, needs: Needs, language: Language) -> str:
    wording, lines = WORDING[language], []
    for key, value in needs.items():
        request = wording.tell_me_of_owner if key == FOUNDED.key else wording.tell_me
        line = wording.must_be if value else request
        lines.append(line.format(label=domain.aspects[key].label[language], value=value))
    return wording.gap.join(lines)


def _plot(domain: Domain, catalogue: World, split: str, dice: Random) -> Plot:
    city = dice.choice(CITIES[split])[catalogue.language]
    example = dice.choice(catalogue.matches(domain, {CITY.key: city}))
    others = catalogue.facets(domain)[1:]
    facets = [CITY, *dice.sample(others, dice.randint(1, len(others)))]
    conditions: list[Needs] = [{facet.key: example.facts[facet.key]} for facet in facets]
    dice.shuffle(conditions)
    opening, *unstated = conditions
    first, second = (detail.key for detail in dice.sample(domain.details, 2))
    steps: list[tuple[str, Needs]]
    if catalogue.easy:
        steps = [("asks", unstated[0] | {first: None})]
    else:
        later = [second, OWNER.key, FOUNDED.key][: dice.randint(1, 3)]
        steps = [("reports", {first: None}), *(("asks", needs) for needs in unstated)]
        steps += [("completes", {key: None}) for key in later]
    stages = [
        {"trigger": trigger, "needs": needs, "line": say(domain, needs, catalogue.language)}
        for trigger, needs in steps
    ]
    return Plot(domain=domain.key, opening=opening, stages=list(map(Disclosure.model_validate, stages)))


def _brief(id: str, plot: Plot, catalogue: World, dice: Random) -> Brief:
    language, domain = catalogue.language, DOMAINS[plot.domain]
    wording = WORDING[language]
    wish = dice.choice(wording.openings).format(kind=domain.kind[language])
    opening = wording.gap.join([wish, say(domain, plot.opening, language)])
    lines = [stage.line for stage in plot.stages]
    return Brief(
        id=id,
        language=language,
        topic=f"{domain.setting} {language}",
        cluster=f"{domain.key} {plot.needs[CITY.key]}",
        initial_query=opening,
        final_query=wording.gap.join([opening, *lines]),
        sub_queries=lines,
        persona=_persona(plot),
        triples=graph_of(catalogue, plot, plot.needs),
        plot=plot,
    )


def _persona(plot: Plot) -> str:
    """Write the plot as a script for a model to play."""
    stages = (
        f"{number}. When {_TRIGGERS[stage.trigger].format(aspect=next(iter(stage.needs)))}, say: {stage.line}"
        for number, stage in enumerate(plot.stages, 1)
    )
    return "\n".join([f"You are choosing a {plot.domain}. Your stages:", *stages])


def _as_file(brief: Brief) -> dict[str, Any]:
    names = dict.fromkeys(name for triple in brief.triples for name in (triple.head, triple.tail))
    ids = {name: f"n{number}" for number, name in enumerate(names)}
    return {
        "task_id": brief.id,
        **brief.model_dump(include={"language", "initial_query", "final_query", "sub_queries"}),
        "user_persona": brief.persona,
        "nodes": [{"node_id": id, "node_name": name} for name, id in ids.items()],
        "triples": [{"head_id": ids[h], "relation": r, "tail_id": ids[t]} for h, r, t in brief.triples],
    }
