"""Generate fictional contracts with questions, so that the environment and the demo need no files.

Questions name the parties and clauses do not, so one search rarely reaches the evidence.
"""

from calendar import month_name
from collections.abc import Iterator
from dataclasses import replace
from datetime import date, timedelta
from itertools import product
from pathlib import Path
from random import Random
from typing import NamedTuple

from outrider.corpus.questions import Question, write_splits
from outrider.envs.search import sample_clauses as text
from outrider.envs.search.sample_clauses import Clause
from outrider.storage import write_atomically

_SIZES = {"train": (50, 6), "dev": (8, 4), "test": (16, 4)}
"""The contracts of each split, and the questions about each contract."""
_OPTIONAL_TOPIC = "insurance"
"""Some contracts lack this clause, so the right reply to a question about it is to abstain."""


class _Contract(NamedTuple):
    name: str
    called: str
    text: str
    questions: list[Question]


def write_sample(
    folder: str | Path, seed: int = 0, *, chains: bool = False, mediators: bool = False
) -> tuple[Path, Path]:
    """Write `documents` and `questions` under a folder, and return those two folders.

    With `chains`, each contract names another, and half of the questions reach their contract only so.
    With `mediators`, each names a firm that has a page of its own, and one question asks about that firm.
    """
    folder, random = Path(folder), Random(seed)
    names = ["".join(parts) for parts in product(text.NAME_STARTS, text.NAME_ENDS)]
    random.shuffle(names)
    companies = (f"{name} {random.choice(text.TRADES)} {random.choice(text.FORMS)}" for name in names)
    firms = [f"{start}{end} Mediation" for start, end in product(text.MEDIATOR_NAMES, text.MEDIATOR_ENDS)]
    Random(seed).shuffle(firms)
    files: dict[str, str] = {}
    splits: dict[str, list[Question]] = {}
    for split, (contracts, asked) in _SIZES.items():
        questions: list[Question] = []
        drafts = []
        for parties in _pairs(random, companies, contracts):
            drafts.append(draft := draft_contract(random, parties))
            files[draft.name] = draft.text
            questions += random.sample(draft.questions, asked)
        if chains:
            # Its own generator, so that all else stays as it is.
            questions += _chain(Random(f"{seed} {split}"), drafts, asked, files)
        for draft in drafts if mediators else ():
            questions.append(_mediate(Random(f"{seed} {draft.name}"), draft, firms.pop(), files))
        splits[split] = [replace(q, id=f"{split}-{n}") for n, q in enumerate(questions, start=1)]
    write_splits(folder / "questions", splits)
    for name, content in files.items():
        write_atomically(folder / "documents" / name, content)
    return folder / "documents", folder / "questions"


def _chain(random: Random, drafts: list[_Contract], asked: int, files: dict[str, str]) -> Iterator[Question]:
    """Add to each contract a clause that names another, and ask about that one by way of it."""
    # Neighbours may share a provider, whose name would be a short cut.
    for first, second in zip(drafts, drafts[len(drafts) // 2 :] + drafts[: len(drafts) // 2], strict=True):
        link = random.choice(text.LINKS).format(contract=second.called)
        _add_clause(files, first.name, text.LINK_HEADING, f"{link} {text.LINK_ASIDE}")
        called = text.LINKED.format(contract=first.called)
        for question in random.sample([q for q in second.questions if q.kind != "absent"], asked):
            wordings = {clause.topic: clause.wordings for clause in text.ASKED}
            wording = random.choice(wordings.get(question.topic or "", text.SIGNING_WORDINGS))
            yield replace(
                question,
                question=wording.format(contract=called),
                documents=(first.name, second.name),
                evidence=(link, *question.evidence),
                topic="chain",
            )


def _mediate(random: Random, draft: _Contract, firm: str, files: dict[str, str]) -> Question:
    """Name a mediator in a contract, write the firm's page, and ask what only that page says."""
    facts = {"city": random.choice(text.CITIES), "year": str(random.randrange(1950, 2015))}
    clause = random.choice(text.MEDIATOR_CLAUSES).format(firm=firm)
    profile, page = text.MEDIATOR_PROFILE.format(firm=firm, **facts), f"{firm.split()[0].lower()}.md"
    _add_clause(files, draft.name, text.MEDIATOR_HEADING, clause)
    files[page] = f"# {firm}\n\n{profile}\n"
    fact = random.choice(list(facts))
    wording = random.choice(text.MEDIATOR_WORDINGS[fact]).format(contract=draft.called)
    return Question(
        "", wording, "text", facts[fact], (draft.name, page), (clause, profile), text.MEDIATOR_TOPIC
    )


def _add_clause(files: dict[str, str], name: str, heading: str, clause: str) -> None:
    heading = f"## {heading}" if name.endswith(".md") else heading.upper()
    files[name] += f"\n{heading}\n\n{clause}\n"


def _pairs(random: Random, companies: Iterator[str], count: int) -> Iterator[tuple[str, str]]:
    """Some providers have several contracts, so one name does not always identify a document."""
    provider = next(companies)
    for _ in range(count):
        yield provider, next(companies)
        if random.random() > 0.25:
            provider = next(companies)


def draft_contract(random: Random, parties: tuple[str, str]) -> _Contract:
    title, a, b, subject = random.choice(text.DEALS)
    is_markdown = random.random() < 0.5
    name = "-".join(party.split()[0].lower() for party in parties) + (".md" if is_markdown else ".txt")
    signed = date(2015, 1, 1) + timedelta(days=random.randrange(3600))
    clauses = [(heading, list(text.UNASKED[heading])) for heading in random.sample(list(text.UNASKED), 5)]
    preamble = random.choice(text.PREAMBLES).format(
        first=parties[0], second=parties[1], a=a, b=b, title=title, value=_spell(random, signed)
    )

    def ask(wordings: tuple[str, ...], topic: str, kind: str, answer: str = "", *evidence: str) -> Question:
        both = " and ".join(random.sample(parties, 2))
        contract = f"the {title} {random.choice(['between', 'of'])} {both}"
        return Question(
            "", random.choice(wordings).format(contract=contract), kind, answer, (name,), evidence, topic
        )

    questions = [ask(text.SIGNING_WORDINGS, "signing date", "date", signed.isoformat(), preamble)]
    for clause in text.ASKED:
        if clause.topic == _OPTIONAL_TOPIC and random.random() < 0.25:
            questions.append(ask(clause.wordings, clause.topic, "absent"))
            continue
        value, answer = _value(random, clause, signed)
        evidence = random.choice(clause.phrasings).format(a=a, b=b, value=value)
        sentences = random.sample(clause.asides, 2)
        sentences.insert(random.choice([0, 0, 1]), evidence)
        clauses.append((random.choice(clause.headings), sentences))
        questions.append(ask(clause.wordings, clause.topic, clause.kind, answer, evidence))
    random.shuffle(clauses)

    purpose = text.PURPOSE.format(a=a, b=b, subject=subject)
    blocks = [f"# {title}" if is_markdown else title.upper(), f"{preamble} {purpose}"]
    for number, (heading, sentences) in enumerate(clauses, start=1):
        blocks.append(f"## {number}. {heading}" if is_markdown else f"{number}. {heading.upper()}")
        blocks.append(" ".join(sentences).format(a=a, b=b))
    return _Contract(name, f"the {title} of {' and '.join(parties)}", "\n\n".join(blocks) + "\n", questions)


def _value(random: Random, clause: Clause, signed: date) -> tuple[str, str]:
    """Return a value as the contract spells it, and as the question file does."""
    if clause.kind == "date":
        start = signed + timedelta(days=random.randrange(7, 90))
        return _spell(random, start), start.isoformat()
    value = random.choice(clause.values)
    return value, ("yes" if value == "may" else "no") if clause.kind == "yesno" else value


def _spell(random: Random, day: date) -> str:
    month = month_name[day.month]
    return random.choice([f"{month} {day.day}, {day.year}", f"{day.day} {month} {day.year}"])
