"""The generated worlds, opened once, and a small task file with an index."""

import json

import pytest

from outrider.corpus import build_index
from outrider.inference.scripted import Demonstrator
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import OpenEnvironment
from outrider.rollouts.runner import Runner, plan_rollouts


@pytest.fixture(scope="session")
def normal():
    with OpenEnvironment("proactive") as world:
        yield world


@pytest.fixture(scope="session")
def easy():
    with OpenEnvironment("proactive", {"difficulty": "easy"}) as world:
        yield world


@pytest.fixture(scope="session")
def play():
    def play(world, tasks, policy=None, **limits):
        return Runner(world, policy or Demonstrator(), Limits(**limits)).play(plan_rollouts(tasks, 1, 0))

    return play


@pytest.fixture
def row():
    return {
        "task_id": 7,
        "initial_query": "I fancy a lighthouse trip.",
        "final_query": "Which lighthouse on Skerry can be climbed, and how tall is it?",
        "sub_queries": ["It must be on Skerry.", "How tall is it?"],
        "user_persona": "1. When asked where, say: Skerry.",
        "nodes": [
            {"node_id": "a", "node_name": " Gannet Light "},
            {"node_id": "b", "node_name": "海岩岛 (Skerry)"},
        ],
        "triples": [
            {"head_id": "a", "relation": "stands on", "tail_id": "b"},
            {"head_id": "a", "relation": "height", "tail_id": "31 m"},
        ],
        "domain": "travel",
    }


@pytest.fixture(scope="session")
def index(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lighthouses")
    (folder / "gannet.txt").write_text("Gannet Light stands on Skerry, and is 31 m tall.")
    build_index([folder / "gannet.txt"], folder / "index", semantic=False)
    return folder / "index"


@pytest.fixture
def options(tmp_path, row, index):
    (tmp_path / "task.json").write_text(json.dumps(row))
    return {"files": tmp_path / "task.json", "index": index}
