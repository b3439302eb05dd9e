"""From a plan to a verified case: draw, simulate, and draw again until the verifier accepts."""

from dataclasses import dataclass

import numpy as np

from outrider.envs.ads.campaigns import make_campaign
from outrider.envs.ads.causes import CAUSES
from outrider.envs.ads.difficulty import DIFFICULTIES
from outrider.envs.ads.plans import Plan
from outrider.envs.ads.simulator import Intervention, Observed, draw_intervention, simulate
from outrider.envs.ads.verifier import Verdict, verify

_MAX_DRAWS = 1000


@dataclass(frozen=True)
class Case:
    """Only `observed` reaches the agent. `truth` and `verdict` stand for TRACE's three hidden tables."""

    observed: Observed
    truth: Intervention
    verdict: Verdict
    rejections: tuple[str, ...]


def generate(plan: Plan) -> Case:
    campaign, settings = make_campaign(plan.seed, plan.campaign), DIFFICULTIES[plan.difficulty]
    rejections: list[str] = []
    for draw in range(1, _MAX_DRAWS + 1):
        dice = np.random.default_rng([plan.seed, plan.campaign, plan.number, draw])
        truth = draw_intervention(CAUSES[plan.cause], plan.slice_size, settings, dice)
        observed = simulate(campaign, truth, settings, dice)
        verdict = verify(observed, truth)
        if verdict.rejection is None:
            return Case(observed, truth, verdict, tuple(rejections))
        rejections.append(verdict.rejection)
    raise RuntimeError(f"none of {_MAX_DRAWS} draws of {plan.cause} in {campaign.name} could be diagnosed")
