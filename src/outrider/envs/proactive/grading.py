"""Grading a graph against a task, by rule or by a judge."""

from collections.abc import Sequence

from outrider import Judge, Reward
from outrider.envs.proactive.brief import Brief, Needs, Triple
from outrider.envs.proactive.catalogue import Catalogue
from outrider.envs.proactive.coverage import judge_coverage
from outrider.envs.proactive.generator import graph_of
from outrider.envs.proactive.matcher import match
from outrider.envs.proactive.scores import Support, reward_for
from outrider.envs.proactive.vocabulary import DOMAINS


async def grade(
    predicted: Sequence[Triple],
    brief: Brief,
    catalogue: Catalogue | None = None,
    known: Needs | None = None,
    judge: Judge | None = None,
) -> Reward:
    """Given the needs that the user made `known`, a lucky guess at another earns nothing."""
    gold = earned = brief.triples
    domain, others = None, []
    if brief.plot and catalogue:
        domain = DOMAINS[brief.plot.domain]
        matches = catalogue.matches(domain, brief.plot.needs)
        others = [fact for entry in matches for fact in catalogue.facts(domain, entry) if fact not in gold]
        earned = gold if known is None else graph_of(catalogue, brief.plot, known)
    truths = list(dict.fromkeys([*gold, *others]))
    stated = match(predicted, truths, domain)
    found: Support = (
        await judge_coverage(judge, predicted, gold) if judge else {at: {by} for at, by in stated.items()}
    )
    credited = set(earned)
    support = {at: by for at, by in found.items() if truths[at] in credited}
    unasked = {by for at, by in stated.items() if truths[at] not in credited}.difference(*support.values())
    return reward_for(predicted, gold, support, unasked)
