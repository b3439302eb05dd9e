"""Generated tasks: a vague opening, the stages behind it, and the graph that follows from them."""

from collections.abc import Iterator, Mapping
from itertools import cycle, islice, product
from random import Random

from outrider.envs.proactive.brief import Brief, Language, Needs, Plot, Stage, Triple
from outrider.envs.proactive.catalogue import Catalogue
from outrider.envs.proactive.vocabulary import CITIES, CITY, DOMAINS, FOUNDED, OWNER, Domain
from outrider.envs.proactive.wording import WORDING

TASKS = {"train": 1000, "dev": 200, "test": 200}
_TRIGGERS = {
    "asks": "the assistant asks you about the {aspect}, at any time",
    "reports": "the assistant names a candidate that fits what you have said",
    "completes": "the assistant gives the detail that you last asked for",
}


def generate(catalogues: Mapping[Language, Catalogue], split: str, seed: int) -> Iterator[Brief]:
    """Yield a split's tasks. Domains and languages take turns, so its first few are a fair sample."""
    dice, seen = Random(f"tasks {split} {seed}"), set()
    turns = cycle(product(DOMAINS.values(), catalogues.values()))
    for number, (domain, catalogue) in enumerate(islice(turns, TASKS[split])):
        while (plot := _plot(domain, catalogue, split, dice)).model_dump_json() in seen:
            pass
        seen.add(plot.model_dump_json())
        yield _brief(f"{split}-{number}", plot, catalogue, dice)


def graph_of(catalogue: Catalogue, plot: Plot, known: Needs) -> list[Triple]:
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


def _plot(domain: Domain, catalogue: Catalogue, split: str, dice: Random) -> Plot:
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
    return Plot(domain=domain.key, opening=opening, stages=list(map(Stage.model_validate, stages)))


def _brief(id: str, plot: Plot, catalogue: Catalogue, dice: Random) -> Brief:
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
