from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from outrider.envs.ads import Ads
from outrider.envs.ads.cases import CasePlan, generate, plan_split, verify
from outrider.envs.ads.simulator import (
    CAUSES,
    DIFFICULTIES,
    HALF,
    SLICES,
    Intervention,
    make_campaign,
    simulate,
)

CALM = replace(DIFFICULTIES["medium"], concentration=1e6, noise=0.005, confounding=0)
CAMPAIGN = replace(make_campaign(0, 100), volume=2e7)
WHERE = {
    "PLACEMENT_SHIFT": {"placement": "PRODUCT_PAGE"},
    "TARGETING_BROADENING": {"audience": "broad"},
    "TARGETING_NARROWING": {"audience": "broad"},
    "CREATIVE_FATIGUE": {"device": "mobile"},
    "COMPETITIVE_PRESSURE": {"geo": "US", "device": "mobile"},
    "AD_QUALITY_DEGRADATION": {"geo": "US", "device": "mobile"},
    "AUDIENCE_SATURATION": {"audience": "shoppers"},
}


def label(name, strength=0.5, onset="immediate", delay=0):
    return Intervention(CAUSES[name], frozenset(WHERE.get(name, {}).items()), strength, onset, delay)


def world(truth, settings=CALM):
    campaign = replace(CAMPAIGN, budget=CAMPAIGN.budget * 2e7 / make_campaign(0, 100).volume)
    return simulate(campaign, truth, settings, np.random.default_rng(0))


def moves(observed, members):
    """Plain ratios, with none of the verifier's code: a sign each for impressions, CTR, CVR and CPC."""
    columns = observed.impressions, observed.clicks, observed.orders, observed.spend
    shown, clicks, orders, spend = ((x[HALF:] @ members).sum() / (x[:HALF] @ members).sum() for x in columns)
    ratios = shown, clicks / shown, orders / clicks, spend / clicks
    return "".join("+" if ratio > 1.02 else "-" if ratio < 0.98 else "=" for ratio in ratios)


@pytest.mark.parametrize(
    ("name", "signs"),
    [
        ("BID_INCREASE", "=-=+"),
        ("BUDGET_CAP", "-==="),
        ("PAGE_DEGRADATION", "==-="),
        ("OUT_OF_STOCK", "==-="),
        ("TARGETING_BROADENING", "+--"),
        ("TARGETING_NARROWING", "-++"),
        ("PLACEMENT_SHIFT", "="),
        ("NO_SIGNAL", "===="),
    ],
)
def test_a_campaigns_totals_move_as_the_cause_says(name, signs):
    assert moves(world(label(name)), np.ones(len(CAMPAIGN.weights))).startswith(signs)


@pytest.mark.parametrize(
    ("name", "inside", "outside"),
    [
        ("CREATIVE_FATIGUE", "=-==", "===="),
        ("COMPETITIVE_PRESSURE", "=-=+", "===="),
        ("AD_QUALITY_DEGRADATION", "--=+", "===="),
        ("AUDIENCE_SATURATION", "=--=", "===="),
        ("PLACEMENT_SHIFT", "+===", "-==="),
    ],
)
def test_a_slice_moves_and_the_rest_keeps_its_rates(name, inside, outside):
    observed, members = world(label(name)), CAMPAIGN.members[SLICES.index(label(name).slice)]
    assert (moves(observed, members), moves(observed, 1 - members)) == (inside, outside)


def test_onsets():
    assert label("BID_INCREASE", 1).course().tolist() == [0] * 14 + [1] * 14
    assert label("BID_INCREASE", 1, "delayed", 4).course().tolist() == [0] * 18 + [1] * 10
    assert label("BID_INCREASE", 14, "ramping").course() == pytest.approx([0] * 14 + [*range(1, 15)])


@pytest.mark.parametrize("name", CAUSES)
def test_the_verifier_accepts_the_true_label_and_no_other(name):
    observed = world(label(name))
    assert [other for other in CAUSES if verify(observed, label(other)).rejection is None] == [name]


def test_the_verifier_says_what_tells_look_alikes_apart():
    def excluded(name):
        return verify(world(label(name)), label(name)).excluded

    assert excluded("PAGE_DEGRADATION")["OUT_OF_STOCK"] == "source table inventory"
    assert excluded("COMPETITIVE_PRESSURE")["AD_QUALITY_DEGRADATION"] == "primary metric"
    assert excluded("AD_QUALITY_DEGRADATION")["COMPETITIVE_PRESSURE"] == "companion impressions"
    assert excluded("AUDIENCE_SATURATION")["CREATIVE_FATIGUE"] == "dimension"
    whole_geo = replace(label("COMPETITIVE_PRESSURE", 0.7), slice=frozenset({("geo", "US")}))
    assert verify(world(whole_geo), whole_geo).excluded["BID_INCREASE"] == "signal level"


def test_the_verifier_rejects_what_cannot_be_diagnosed():
    def rejection(observed, truth):
        return verify(observed, truth).rejection.partition(":")[0]

    faint, cap, pressure = label("BID_INCREASE", 0.1), label("BUDGET_CAP"), label("COMPETITIVE_PRESSURE")
    assert rejection(world(faint), faint) == "signature"
    assert rejection(world(pressure), replace(pressure, slice=frozenset({("geo", "US")}))) == "slice"
    slump = np.where(np.arange(28) < HALF, 1000, 500)
    assert rejection(replace(world(cap), brand_searches=slump), cap) == "confounder"
    observed, members = world(pressure), CAMPAIGN.members[SLICES.index(pressure.slice)]
    swings = 1 + np.outer([0.7, -0.7] * 7 + [0] * 14, members)
    assert rejection(replace(observed, spend=observed.spend * swings), pressure) == "noise"
    both = replace(observed, orders=observed.orders // (1 + (np.arange(28) >= HALF))[:, None])
    assert rejection(both, label("NO_SIGNAL")) == "rival"


def test_a_late_onset_must_still_show_in_the_last_week():
    late = label("BID_INCREASE", onset="delayed", delay=3)
    observed, untouched = world(late), world(label("NO_SIGNAL"))
    assert verify(observed, late).rejection is None
    spend = np.concatenate([observed.spend[:21], untouched.spend[21:] * 0.88])
    assert verify(replace(observed, spend=spend), late).rejection == "signature: primary metric"


def test_splits_have_the_papers_sizes_and_share_no_campaign():
    train, dev, test = (list(Ads().tasks(split)) for split in ("train", "dev", "test"))
    assert (len(train), len(dev)) == (4472, 528)
    assert Counter(task.topic for task in test) == DIFFICULTIES["standard"].mix
    assert len(test) == 235
    assert {task.hidden["cause"] for task in test} == set(CAUSES)
    campaigns = [{task.cluster for task in tasks} for tasks in (train, dev, test)]
    assert len(set.union(*campaigns)) == sum(map(len, campaigns))


@pytest.mark.parametrize("difficulty", DIFFICULTIES)
def test_cases_follow_their_plan_and_their_setting(difficulty):
    settings = DIFFICULTIES[difficulty]
    for plan in plan_split("dev", 14, difficulty, seed=3):
        case = generate(plan)
        truth, observed = case.truth, case.observed
        assert (truth.cause.name, len(truth.slice)) == (plan.cause, plan.slice_size)
        assert truth.onset in (["ramping"] if truth.cause.gradual else settings.onsets)
        assert (observed.orders <= observed.clicks).all()
        assert (observed.clicks <= observed.impressions).all()
        assert len(case.verdict.excluded) == 11 - bool(truth.cause.signature)


def test_a_case_is_repeatable_and_differs_by_seed():
    def clicks(seed):
        return generate(CasePlan(**next(Ads(seed=seed).tasks("dev")).hidden)).observed.clicks

    assert np.array_equal(clicks(1), clicks(1))
    assert not np.array_equal(clicks(1), clicks(2))
