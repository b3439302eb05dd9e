"""The generated world's facts, and the pages that state them. Every name is invented."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from random import Random

from outrider.envs.proactive.brief import Language, Needs, Triple
from outrider.envs.proactive.vocabulary import CITY, DOMAINS, FOUNDED, OWNER, Aspect, Domain
from outrider.envs.proactive.wording import WORDING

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


@dataclass(frozen=True)
class Entry:
    """The subject of one page, with its facts by aspect."""

    name: str
    facts: Mapping[str, str]

    def fits(self, needs: Needs) -> bool:
        return all(value in (None, self.facts.get(aspect)) for aspect, value in needs.items())


class Catalogue:
    """One language's entries. An easy one has two facets, no firms or units, and one match for any need."""

    def __init__(self, language: Language, easy: bool, seed: int) -> None:
        self.language, self.easy = language, easy
        self._dice = Random(f"catalogue {language} {easy} {seed}")
        self._names = ["".join(parts) for parts in product(*map(str.split, _SYLLABLES[language]))]
        self._dice.shuffle(self._names)
        self.entries: dict[str, list[Entry]] = {key: [] for key in DOMAINS}
        self.firms: dict[str, Entry] = {}
        for city in CITY.values:
            firms = [] if easy else [self._firm() for _ in range(_FIRMS_TO_A_CITY)]
            self.firms |= {firm.name: firm for firm in firms}
            for domain in DOMAINS.values():
                self.entries[domain.key] += self._entries(domain, city[language], firms)

    def facets(self, domain: Domain) -> tuple[Aspect, ...]:
        return domain.facets[:2] if self.easy else domain.facets

    def matches(self, domain: Domain, needs: Needs) -> list[Entry]:
        return [entry for entry in self.entries[domain.key] if entry.fits(needs)]

    def fact(self, entry: Entry, aspect: Aspect) -> Triple:
        """State an aspect of an entry. The founding year is its owner's, a page further on."""
        subject = self.firms[entry.facts[OWNER.key]] if aspect is FOUNDED else entry
        return Triple(subject.name, aspect.label[self.language], subject.facts[aspect.key])

    def facts(self, domain: Domain, entry: Entry) -> list[Triple]:
        aspects = [*entry.facts] if self.easy else [*entry.facts, FOUNDED.key]
        return [self.fact(entry, domain.aspects[aspect]) for aspect in aspects]

    def pages(self) -> Iterator[tuple[str, str]]:
        for domain in DOMAINS.values():
            for entry in self.entries[domain.key]:
                yield entry.name, self._page(entry, domain.kind[self.language], domain.aspects)
        for firm in self.firms.values():
            yield firm.name, self._page(firm, WORDING[self.language].firm, {FOUNDED.key: FOUNDED})

    def _page(self, entry: Entry, kind: str, aspects: Mapping[str, Aspect]) -> str:
        wording = WORDING[self.language]
        fields = (
            wording.field.format(label=aspects[aspect].label[self.language], value=value)
            for aspect, value in entry.facts.items()
        )
        return wording.gap.join([wording.page.format(name=entry.name, kind=kind), *fields])

    def _entries(self, domain: Domain, city: str, firms: list[Entry]) -> Iterator[Entry]:
        _, second, third = domain.facets
        for value in second.values if self.easy else self._dice.choices(second.values, k=ENTRIES_TO_A_CITY):
            facts = {CITY.key: city, second.key: value[self.language]}
            if not self.easy:
                facts[third.key] = self._dice.choice(third.values)[self.language]
            facts |= {detail.key: self._number(detail) for detail in domain.details}
            if not self.easy:
                facts[OWNER.key] = self._dice.choice(firms).name
            yield Entry(self._names.pop(), facts)

    def _firm(self) -> Entry:
        name = _FIRM_NAME[self.language].format(self._names.pop())
        return Entry(name, {FOUNDED.key: self._number(FOUNDED)})

    def _number(self, aspect: Aspect) -> str:
        unit = [aspect.unit[self.language]] if aspect.unit and not self.easy else []
        return WORDING[self.language].gap.join([str(self._dice.choice(aspect.numbers)), *unit])


def write_corpus(file: Path, catalogues: Mapping[Language, Catalogue]) -> None:
    pages = (page for catalogue in catalogues.values() for page in catalogue.pages())
    rows = (json.dumps({"id": name, "text": text}, ensure_ascii=False) for name, text in pages)
    file.write_text("".join(f"{row}\n" for row in rows), encoding="utf-8")
