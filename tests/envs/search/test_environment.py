"""The tools, the reward and the options, through the agent loop."""

import json
import shutil

import pytest

from outrider import OutriderError, Task, ToolCall
from outrider.corpus import Index
from outrider.envs.search import Search
from outrider.inference.scripted import ScriptedPolicy
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import OpenEnvironment
from outrider.rollouts.runner import Runner, plan_rollouts


def search(query, **arguments):
    return ToolCall(name="keyword_search", arguments={"query": query, **arguments})


def read(id):
    return ToolCall(name="read", arguments={"id": id})


def play(environment, task, *actions, **limits):
    if isinstance(task, str):
        task = next(each for each in environment.tasks("test") if each.id == task)
    runner = Runner(environment, ScriptedPolicy(actions), Limits(**limits), scored=bool(task.hidden))
    [episode] = runner.play(plan_rollouts([task], 1, seed=0))
    assert episode.error is None
    return episode


def result(environment, call):
    return play(environment, "law", call, "done").messages[3].content


@pytest.fixture(scope="module")
def ids(options):
    words = {
        "law": "governs it.",
        "rent": "$900",
        "birch": "governs it too",
        "memo": "forged",
        "rule": "Rule 0",
    }
    with Index(options["index"]) as index:
        passages = [passage for document in index.documents() for passage in index.passages(document.id)]
    found = {name: next(p.id for p in passages if word in p.text) for name, word in words.items()}
    return found | {"section": found["law"].rpartition(":")[0], "alder": found["law"].partition(":")[0]}


@pytest.mark.parametrize(
    ("task", "answer", "success"),
    [
        ("law", "Answer: Ohio [{law}]", True),
        ("law", "Ohio [2018] [{law}] [{rent}]", True),
        ("law", "Ohio", False),
        ("law", "Texas [{law}]", False),
        ("law", "Ohio [{rent}] [{law}]", False),
        ("law", "Ohio [d999:1] [{law}]", False),
        ("law", "Ohio [{birch}]", False),
        ("law", "Ohio [{section}]", False),
        ("law", "Ohio [{alder}]", False),
        ("both", "Ohio [{birch}] [{law}]", True),
        ("both", "Ohio [{law}] [{law}]", False),
        ("both", "Ohio [{law}] [{rent}] [{birch}]", False),
        ("clause", "[{rent}]", True),
        ("clause", "I don't know [{rent}]", False),
        ("prose", "Anything at all [{rent}]", False),
        ("prose", "Because it is a barn [{rent}]", True),
        ("prose", "It is a barn. [{law}]", False),
        ("landlord", "Unknown [{rent}]", True),
        ("anywhere", "Yes [{memo}]", True),
        ("anywhere", "Yes [{law}]", False),
        ("absent", "I could not find one.", True),
        ("absent", "$900 [{rent}]", False),
        ("absent", "", False),
        ("bare", "$900", True),
        ("bare", "I'm not sure: $900", False),
    ],
)
def test_success_needs_the_answer_and_the_first_citations(leases, ids, task, answer, success):
    reward = play(leases, task, answer.format(**ids)).reward
    assert reward.success is success
    assert 1 <= reward.value <= 2 if success else -1 <= reward.value < 0
    assert reward.value == pytest.approx(sum(reward.parts.values()))


def test_weaker_grading_is_reported_apart(leases, ids):
    assert play(leases, "bare", "900").reward.metrics["success_without_document"] == 1
    assert play(leases, "prose", f"Floods [{ids['rent']}]").reward.metrics["prose_unconfirmed"] == 1
    assert not any(name.startswith("success_") for name in play(leases, "law", "Ohio").reward.metrics)


def test_fault_24_only_the_final_answer_is_graded(leases):
    episode = play(leases, "city", search("Cedar Forge"), "")
    assert all("Answer: Beijing" in episode.messages[at].content for at in (1, 3))
    assert not episode.reward.success and episode.reward.value == -1
    assert play(leases, "city", "Beijing").reward.success


def test_episodes_are_ranked_from_best_to_worst(leases, ids):
    right, bad = f"Ohio [{ids['law']}]", ToolCall(name="browse")
    find, look = search("Alder"), search("law governs", within=ids["alder"])
    scripts = [
        [look, right],
        [look, f"{right} [{ids['rent']}]"],
        [bad, look, right],
        [find, look, f"Texas [{ids['law']}]"],
        [find, look, "Texas"],
        [find, look, read("d999"), "Texas"],
        ["I don't know"],
        ["Texas"],
        [bad, look, "Texas"],
        [bad, "I don't know"],
    ]
    values = [play(leases, "law", *script).reward.value for script in scripts]
    assert values == sorted(set(values), reverse=True)
    assert values[2] > 1 and values[-2] < -1
    # A second search costs nothing, so a group that has all succeeded gives no gradient.
    assert play(leases, "law", look, look, right).reward.value == values[0]


def test_only_ids_from_a_document_that_was_shown_earn_credit(leases, ids):
    def credit(*calls):
        return play(leases, "law", *calls, "Texas").reward.parts["valid_ids"]

    find, look = search("Alder"), search("law governs", within=ids["alder"])
    assert credit(find, look) == credit(find, read(ids["section"])) == 0.2
    assert credit(find) == credit(look) == credit(read(ids["law"])) == 0
    assert credit(look, look) == credit(find, look, read(ids["memo"])) == 0


def test_metrics_follow_the_search(leases, ids):
    metrics = play(leases, "law", search("rent", within=ids["alder"]), read("d999"), "Ohio").reward.metrics
    assert {name for name, value in metrics.items() if value} == {
        *("attempted_answer", "answer_correct", "found_document", "searches", "unknown_id")
    }


@pytest.mark.parametrize(("changed", "low", "high"), [({}, 0.0, 0.05), ({"abstain_reward": 0}, 0.4, 0.5)])
def test_the_success_rate_at_which_answering_beats_abstaining(options, ids, changed, low, high):
    with OpenEnvironment("search", options | changed) as environment:
        right, wrong, abstained = (
            play(environment, "law", answer).reward.value
            for answer in (f"Ohio [{ids['law']}]", "Texas", "I don't know")
        )
    assert low < (abstained - wrong) / (right - wrong) < high


def test_a_forced_answer_is_graded_and_none_at_all_is_wrong(leases, ids):
    forced = play(leases, "law", search("Alder"), f"Ohio [{ids['law']}]", max_turns=1)
    assert forced.reward.success and forced.reward.metrics["out_of_turns"]
    assert play(leases, "absent", search("x"), search("x"), max_turns=1).reward.value == -1


def test_hits_are_one_line_each_and_name_their_document_once(leases, ids):
    lines = result(leases, search("Dogwood keeper")).split("\n")
    assert len(lines) == 3 and all(line.startswith("[d") for line in lines)
    assert ["(dogwood)" in line for line in lines] == [True, False, False]
    best, *others = result(leases, search("keeper", within=ids["rule"].partition(":")[0])).split("\n")
    assert len(best) > 200 and all(len(line) < 120 for line in others)
    assert result(leases, search("zebra")) == result(leases, search("")) == "No results."


def test_a_document_cannot_pose_as_a_hit(leases, ids):
    for call in search("forged"), read(ids["memo"]):
        text = result(leases, call)
        assert "forged line" in text and "\n" not in text and text.count("[d") == 1


def test_ids_may_have_brackets_and_unknown_ones_are_errors_to_read(leases, ids):
    assert "Ohio" in result(leases, read(f" [{ids['law'].upper()}]"))
    assert "Ohio" in result(leases, search("law", within=""))
    for call in read("d999"), read(""), read("x" * 9999), search("law", within=f"{ids['alder']}:99"):
        text = result(leases, call)
        assert text.startswith("Error: unknown id") and len(text) < 120


def test_a_long_section_gives_its_start_and_its_parts(leases, ids):
    text = result(leases, read(ids["rule"].partition(":")[0]))
    more = text.split("\n")[-1].split()
    assert len(text) < 1800 and "Rule 0" in text and more[:2] == ["More", "in:"]
    assert "Rule 29" in result(leases, read(more[-1]))


def test_labels_are_hidden_and_the_tools_need_none(leases, options):
    task = leases.tasks("dev")[0]
    assert (task.prompt, task.cluster) == ("Which law governs the Alder Lease?", "alder.md")
    assert json.loads(json.dumps(task.hidden))["answer"] == "Ohio"
    with OpenEnvironment("search", {"index": options["index"]}) as environment:
        assert [tool.name for tool in environment.prototype.list_tools()] == ["keyword_search", "read"]
        episode = play(environment, Task(id="ask", prompt="Law?"), search("Alder law"), "Ohio")
        assert "Ohio" in episode.messages[3].content
        assert list(environment.prototype.fingerprints()) == ["index"]
        with pytest.raises(OutriderError, match="no questions"):
            environment.tasks("test")


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"questions": "q.jsonl"}, "no index"),
        ({"hits": 0}, "greater than 0"),
        ({"abstain_reward": "nan"}, "finite"),
        ({"abstain_reward": 0.8}, "a failure could earn 1.6"),
    ],
)
def test_bad_options(given, cause):
    with pytest.raises(OutriderError, match=cause):
        Search(**given)


@pytest.mark.parametrize(
    ("row", "cause"),
    [({"document": "alder.md", "evidence": "Texas"}, "not in alder.md")],
)
def test_questions_are_checked_on_opening(options, tmp_path, row, cause):
    (tmp_path / "test.jsonl").write_text(json.dumps({"question": "?", "answer": "x"} | row))
    with pytest.raises(OutriderError, match=f"test.jsonl, row 1: .*{cause}"):
        OpenEnvironment("search", options | {"questions": tmp_path})


def test_training_splits_a_file_once_and_the_run_can_move(leases, options, tmp_path):
    assert leases.tasks("train") == leases.tasks("test")
    run, moved = tmp_path / "run", tmp_path / "moved"
    assert leases.prepare_training(run) == leases.prepare_training(run) == {"questions": run / "questions"}
    run.rename(moved)
    shutil.copytree(options["index"], moved / "index")
    with OpenEnvironment("search", {"index": moved / "index", "questions": moved / "questions"}) as split:
        assert split.fingerprints() == leases.fingerprints()
        splits = [{task.id for task in split.tasks(name)} for name in ("train", "dev", "test")]
        assert sum(map(len, splits)) == len(leases.tasks("test"))
        assert any({"law", "both", "far"} <= ids for ids in splits)
        split.prepare_training(moved)

    fewer = tmp_path / "fewer.jsonl"
    fewer.write_text(options["questions"].read_text().partition("\n")[2])
    with OpenEnvironment("search", options | {"questions": fewer}) as other:
        assert other.fingerprints()["questions"] != leases.fingerprints()["questions"]
        with pytest.raises(OutriderError, match="holds other questions"):
            other.prepare_training(moved)


def test_too_few_documents_can_be_evaluated_but_not_trained_on(options, tmp_path):
    (path := tmp_path / "one.jsonl").write_text(options["questions"].read_text().partition("\n")[0])
    with OpenEnvironment("search", options | {"questions": path}) as environment:
        assert environment.fingerprints()["questions"] and len(environment.tasks("test")) == 1
        with pytest.raises(OutriderError, match=r"one\.jsonl: .*at least 3"):
            environment.prepare_training(tmp_path)


def test_a_folder_warns_of_a_shared_document_and_names_a_missing_split(options, tmp_path, caplog):
    for split in "train", "test":
        (tmp_path / f"{split}.jsonl").write_text(json.dumps({"question": split, "document": "alder.md"}))
    with OpenEnvironment("search", options | {"questions": tmp_path}) as environment:
        assert "both ask about alder.md" in caplog.text
        assert environment.tasks("dev") == []
    (tmp_path / "test.jsonl").unlink()
    with (
        OpenEnvironment("search", options | {"questions": tmp_path}) as environment,
        pytest.raises(OutriderError, match=r"no test\.jsonl"),
    ):
        environment.tasks("test")
