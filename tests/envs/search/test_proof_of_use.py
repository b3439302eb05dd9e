import json
import math
import random
import re

import pytest
from support.models import chat_format, with_random_adapter
from support.playing import Dictated, call, sampled_contexts

from outrider import Message, OutriderError, ScriptedPolicy, audit
from outrider.envs.search import Search
from outrider.envs.search.proof_of_use import read_steps, without_verdict, write_verdict
from outrider.inference.engine import Engine
from outrider.inference.scripted import Demonstrator
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import OpenEnvironment
from outrider.rollouts.runner import Runner, plan_rollouts

LOOK = 'call keyword_search("law of Ohio", within="d1")'


class Reader(Dictated):
    """Its chance of `yes` is 0.9 if the last result speaks of the law, and else 0.2."""

    async def logprobs(self, prompt, continuation):
        assert self.format.decode(continuation) == "yes"
        self.asked = [*getattr(self, "asked", []), self.format.decode(prompt)]
        return [math.log(0.9 if "law of Ohio" in self.asked[-1].rpartition("Result:")[2] else 0.2)]


class Judge:
    def __init__(self, *verdicts):
        self.verdicts, self.material = list(verdicts), []

    async def holds(self, criterion, **material):
        self.material.append(material)
        return self.verdicts.pop(0)

    async def chat(self, messages):
        return "It is under the\nlaw of Ohio. [d9:9]"

    async def disconnect(self):
        pass


def run(options, policy, id="law", step=None, judge=None, limits=None, **chosen):
    with OpenEnvironment(Search, options | chosen, judge) as search:
        tasks = [task for task in search.tasks("test") if task.id == id]
        [episode] = Runner(search, policy, Limits(**limits or {})).play(plan_rollouts(tasks, 1, 0, step))
    assert episode.error is None
    return episode


def prove(options, *turns, **settings):
    policy = Reader(chat_format(), *turns)
    return run(options, policy, proof_of_use=True, **settings), policy


def terms(episode):
    return [episode.reward.metrics[f"proof_{name}"] for name in ("citation", "perturbation", "alignment")]


@pytest.fixture(scope="module")
def ids(leases):
    words = {"law": "Ohio governs", "rent": "rent landlord"}
    search = leases.prototype.corpus.keyword_search
    return {name: search(query, within="d1")[0].id for name, query in words.items()}


def test_an_answer_that_rests_on_its_evidence_earns_every_term(options, ids):
    law = ids["law"]
    episode, policy = prove(options, LOOK, f"yes [{law}]\nAnswer: Ohio [{law}]")
    assert (episode.answer, episode.reward.success) == (f"Answer: Ohio [{law}]", True)
    assert terms(episode) == pytest.approx([1, 0.7, 1])
    assert episode.reward.value == pytest.approx((1 + 0.7 + 1) / 3)
    real, altered = policy.asked
    assert real == policy.format.decode(policy.prompts[1])
    assert (len(altered), altered.partition("Result:")[0]) == (len(real), real.partition("Result:")[0])
    assert f"[{law}] " in altered


@pytest.mark.parametrize(("step", "weight"), [(0, 1 / 3), (5, 2 / 3), (10, 1), (99, 1)])
def test_the_curriculum_moves_the_weight_to_the_answer(options, ids, step, weight):
    reply = f"yes [{ids['law']}]\nAnswer: Utah [{ids['law']}]"
    episode, _ = prove(options, LOOK, reply, step=step, curriculum_steps=10)
    assert episode.reward.value == pytest.approx((1 - weight) * 1.7 / 2)


@pytest.mark.parametrize(
    "verdict", ["", "yes\n", "no [LAW]\n", "yes [d2:1]\n", "yes [LAW] [d2:1]\n", "maybe\n"]
)
def test_a_verdict_that_breaks_the_protocol_loses_and_is_not_perturbed(options, ids, verdict):
    episode, policy = prove(options, LOOK, f"{verdict}Answer: Ohio [LAW]".replace("LAW", ids["law"]))
    assert (terms(episode), hasattr(policy, "asked")) == ([-1, 0, 0], False)


@pytest.mark.parametrize("judge", [None, Judge()], ids=["labels", "judge"])
def test_a_no_is_tested_with_relevant_text(options, judge):
    episode, policy = prove(options, 'call keyword_search("Cedar memo")', "no\nI don't know", judge=judge)
    assert terms(episode) == pytest.approx([1, 0.7, 0])
    assert "d9:9" not in policy.asked[1]


def test_alignment_by_rule_and_by_judge(options, ids):
    turns = 'call keyword_search("rent landlord", within="d1")', "yes [RENT]\nAnswer: Ohio [RENT]"
    turns = [turn.replace("RENT", ids["rent"]) for turn in turns]
    for value, expected in ("Ohio", 0), ("", 0), ("$900", 0.5):
        assert terms(prove(options, turns[0], turns[1].replace("Ohio", value))[0])[2] == expected
    for verdicts, expected in ((False,), 0), ((True, False), 0.5), ((True, True), 1):
        judge = Judge(*verdicts)
        assert terms(prove(options, *turns, judge=judge)[0])[2] == expected
        assert (judge.material[0]["answer"], "$900" in judge.material[0]["evidence"]) == ("Ohio", True)


def test_a_bad_call_is_a_format_error_and_no_search_earns_no_process_reward(options, ids):
    assert prove(options, "call nothing()", "no\nI don't know")[0].reward.value == -1
    assert prove(options, f"Answer: Ohio [{ids['law']}]")[0].reward.value == pytest.approx(1 / 6)


def test_demonstrations_follow_the_protocol(options):
    for id in "law", "both", "far", "clause", "absent":
        episode = run(options, Demonstrator(chat_format()), id, proof_of_use=True)
        assert (episode.reward.success, terms(episode)) == (True, [1, 0, 1]), id
    spoken = [chat_format().decode(span.ids) for _, span in sampled_contexts(episode)]
    assert re.fullmatch(r"yes \[d2\S+\]\ncall keyword_search\(.*", spoken[1])
    assert spoken[-1] == "no\nAnswer: I don't know<|im_end|>"


def test_a_forced_answer_needs_no_verdict(options):
    turns = run(options, Demonstrator()).turns - 1
    episode = run(options, Demonstrator(chat_format()), limits={"max_turns": turns}, proof_of_use=True)
    assert (episode.stop, episode.reward.success, terms(episode)[0]) == ("turn_limit", True, int(turns > 1))
    assert terms(episode)[2] == 1


def test_the_control_keeps_the_protocol_and_pays_for_the_outcome(options, ids):
    answer = f"Answer: Ohio [{ids['law']}]"
    control, policy = prove(options, LOOK, f"yes [{ids['law']}]\n{answer}", proof_reward=False)
    assert control.reward == run(options, Dictated(chat_format(), LOOK, answer)).reward
    assert control.reward.success and not hasattr(policy, "asked")


def test_the_embedded_engine_measures_the_perturbation(options, ids, tiny):
    engine = Engine(with_random_adapter(tiny("llama")))
    engine.generate = Dictated(engine.format, LOOK, f"yes [{ids['law']}]\nAnswer: Ohio").generate
    assert 0 < abs(terms(run(options, engine, proof_of_use=True))[1]) < 1e-3


def test_it_passes_the_audit():
    report = audit(Search, options={"proof_of_use": True}, limit=6)
    assert report.passed, [check for check in report.checks if not check.passed]
    assert any("every result unhelpful" in check.name and not check.skipped for check in report.checks)


def test_what_it_cannot_serve_is_refused(options, tmp_path):
    with pytest.raises(OutriderError, match="needs the model's log-probabilities"):
        run(options, ScriptedPolicy(["Ohio"]), proof_of_use=True)
    assert run(options, ScriptedPolicy(["Ohio"]), proof_of_use=True, perturbations=0).reward.value == 0
    (tmp_path / "bare.jsonl").write_text(json.dumps({"question": "What is the rent?", "answer": "900"}))
    with pytest.raises(OutriderError, match="no question names a document to cite"):
        OpenEnvironment(Search, options | {"questions": tmp_path / "bare.jsonl", "proof_of_use": True})
    with pytest.raises(OutriderError, match="is no tool of this index: choose from keyword_search, read"):
        OpenEnvironment(Search, options | {"without_tool": "semantic_search"})


def test_blank_evidence_keeps_only_the_ids_and_a_removed_tool_is_unknown(options):
    def results(**chosen):
        policy = ScriptedPolicy([call("keyword_search", query="law of Ohio"), call("read", id="d1"), "Ohio"])
        return [each.content for each in run(options, policy, **chosen).messages if each.role == "tool"]

    for plain, blank in zip(results(), results(blank_evidence=True), strict=True):
        assert blank.splitlines() == [f"{line.split()[0]} blank" for line in plain.splitlines()]
    assert results(without_tool="read")[1].startswith("Error: there is no tool 'read'")


def test_a_written_verdict_reads_back():
    dice = random.Random(0)
    for _ in range(100):
        shown = [f"d{number}:{dice.randint(1, 99)}" for number in range(4)]
        cited = dice.sample(shown, dice.randint(0, 3))
        reply = Message(role="assistant", content=f"{write_verdict(cited)}\nAnswer: yes")
        result = Message(role="tool", content="\n".join(f"[{id}] text" for id in shown))
        [step] = read_steps([result, reply])
        assert (step.is_valid, step.cited, without_verdict(reply.content)) == (True, cited, "Answer: yes")
    assert without_verdict("yes [d1:2]") == "yes [d1:2]"
