"""The scripted demonstration, and the sample that it runs on."""

import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import replace

from outrider.corpus import build_index
from outrider.envs.search import Search, parse_answer, write_sample
from outrider.envs.search.question_set import question_of
from outrider.envs.search.wording import as_query, name_phrases, ordinary_words
from outrider.inference.scripted import Demonstrator
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import OpenEnvironment
from outrider.rollouts.runner import Runner, plan_rollouts


def demonstrate(environment, split):
    runner = Runner(environment, Demonstrator(), Limits())
    return {
        episode.task_id: episode
        for episode in runner.play(plan_rollouts(environment.tasks(split), 1, seed=0))
    }


def assert_types_only_what_it_saw(episode):
    seen = ""
    for message in episode.messages:
        if message.role in ("user", "tool"):
            seen += message.content
        elif message.role == "assistant":
            typed = message.content + str([call.arguments for call in message.tool_calls])
            assert all(re.search(rf"\[{id}[:\]]", seen) for id in re.findall(r"\bd\d+(?::\d+)*", typed))
    answer = parse_answer(episode.answer)
    assert answer.abstained or answer.text in ("Yes", "No") or answer.text in seen


def test_a_question_is_divided_into_names_and_ordinary_words():
    question = 'What\'s the fee that Bank of the "West", Inc. owes shop.example under the 2019 deal?'
    assert name_phrases(question) == ['Bank of the "West", Inc', "shop.example under the 2019"]
    assert ordinary_words(question) == ["fee", "owes", "deal"]
    assert as_query(*name_phrases(question)[:1]) == "Bank of the West, Inc"


def test_every_shape_of_question_is_demonstrated(leases):
    episodes = demonstrate(leases, "train")
    prose = episodes.pop("prose")
    assert prose.reward.success and parse_answer(prose.answer).text == "It is a barn."
    for episode in episodes.values():
        assert episode.reward.success, episode
        assert_types_only_what_it_saw(episode)
    assert [call.name for call in episodes["far"].calls] == ["keyword_search", "keyword_search", "read"]
    assert len(parse_answer(episodes["both"].answer).citations) == 2


def test_search_by_meaning_is_the_fallback_and_without_it_the_demonstration_gives_up(tmp_path):
    sections = {"Alder Lease": "Alder Mill lets a barn. ", "Animals": "Dogs and cats are forbidden. "}
    text = "".join(f"## {heading}\n\n{sentence * 15}\n\n" for heading, sentence in sections.items())
    (tmp_path / "alder.md").write_text(text)
    row = {"id": "pets", "question": "May Alder keep pets?", "document": "alder.md", "evidence": "cats"}
    (tmp_path / "q.jsonl").write_text(json.dumps(row))
    options = {"index": tmp_path / "index", "questions": tmp_path / "q.jsonl"}
    episodes = []
    for semantic in False, True:
        build_index([tmp_path / "alder.md"], tmp_path / "index", semantic=semantic)
        with OpenEnvironment("search", options) as environment:
            episodes.append(demonstrate(environment, "train")["pets"])
    assert episodes[0].answer is None
    assert episodes[1].reward.success and episodes[1].calls[-1].name == "semantic_search"


def test_the_recipe_solves_most_held_out_questions_in_three_turns(sample):
    episodes = demonstrate(sample, "test")
    solved = [episode for episode in episodes.values() if episode.reward and episode.reward.success]
    assert sum(episode.turns == 3 for episode in solved) >= 0.55 * len(episodes)
    for episode in solved:
        assert_types_only_what_it_saw(episode)


def test_its_searches_need_no_capital_letters(sample):
    demonstrator = sample.prototype._demonstrator
    for question in map(question_of, sample.tasks("test")):
        lower = replace(question, question=question.question.lower())
        assert demonstrator.opening_query(lower) == demonstrator.opening_query(question).lower()
        assert question.documents[0].partition("-")[0] not in demonstrator.inner_query(lower)


def test_demonstrations_depend_on_no_hash_seed_and_no_order():
    code = """
import copy, sys
from outrider.corpus import build_index
from outrider.envs.search import Search
search = Search()
search.open_resources()
queries = {}
for task in list(search.tasks("test"))[:: int(sys.argv[1])]:
    episode = copy.copy(search)
    episode.task = task
    script = episode.demonstrate()
    queries[task.id] = script.send(search.keyword_search(**next(script).arguments)).arguments
print(search.fingerprints(), sorted(queries.items()))
search.close_resources()
"""
    first, second = (
        subprocess.check_output([sys.executable, "-c", code, step], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed, step in [("1", "1"), ("2", "-1")]
    )
    assert first == second


def test_the_sample_is_split_by_document_and_one_search_rarely_solves_it(sample):
    splits = [sample.tasks(split) for split in ("train", "dev", "test")]
    assert list(map(len, splits)) == [300, 32, 64]
    assert sum(len({task.cluster for task in tasks}) for tasks in splits) == 74
    assert len({task.cluster for tasks in splits for task in tasks}) == 74
    search, asked = sample.prototype, [q for q in map(question_of, splits[2]) if q.evidence]
    found = [
        q.evidence[0] in search.corpus.read(search.corpus.keyword_search(q.question)[0].id) for q in asked
    ]
    assert 0 < sum(found) < len(found) / 2


def test_the_sample_can_be_written_again(tmp_path):
    documents, _ = write_sample(tmp_path)
    before = {path: path.read_bytes() for path in documents.iterdir()}
    write_sample(tmp_path)
    assert before == {path: path.read_bytes() for path in documents.iterdir()}
    assert {path.suffix for path in before} == {".md", ".txt"}


def test_the_sample_leaves_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    search = Search()
    search.open_resources()
    assert list(tmp_path.iterdir()) and search.prepare_training(tmp_path / "run") == {}
    search.close_resources()
    assert not list(tmp_path.iterdir())


def test_a_chain_is_followed_by_the_name_that_its_first_document_gives(sample):
    with OpenEnvironment("search", {"chains": True}) as environment:
        tasks = environment.tasks("dev")
        episodes = [e for e in demonstrate(environment, "dev").values() if e.topic == "chain"]
    assert tasks[:32] == sample.tasks("dev") and len(episodes) == 32
    solved = [episode for episode in episodes if episode.reward and episode.reward.success]
    assert len(solved) >= 20
    for episode in solved:
        assert_types_only_what_it_saw(episode)
        _, name = (call.arguments["query"] for call in episode.calls if set(call.arguments) == {"query"})
        assert name not in episode.messages[1].content and name in episode.messages[5].content
        assert len({id.partition(":")[0] for id in parse_answer(episode.answer).citations}) == 2
