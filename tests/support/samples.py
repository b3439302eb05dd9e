"""Writes a small sample of each stored format, for later releases to open: `python -m support.samples NAME`.

The documents are the demo's fictional contracts, and the model is tiny and random.
"""

import argparse
import json
import shutil
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

from support.models import save_tiny_model
from support.serving import serving

from outrider import learn
from outrider.corpus import build_index
from outrider.envs.search import write_sample
from outrider.search.questions import write_questions

SAMPLES = Path(__file__).parents[1] / "compatibility/samples"
QUESTIONS = 12
LIMITS = {"max_reply_tokens": 4}
SETTINGS = {
    "precision": "fp32",
    "lora": {"rank": 2, "alpha": 4},
    "warm_start": {"demonstrations": 2, "learning_rate": 0.05},
    # A random model's rewards are all equal. It must still update, to store the optimizer's state.
    "rl": {"tasks_per_step": 1, "group_size": 2, "kl": 0.01, "drop_equal_groups": False},
    "dev": {"tasks": 1},
    "limits": LIMITS,
    "tuning": {"ranker_tokens": 0, "reader_tokens": 0},
}


def learn_sample(steps):
    """This and `serve_sample` work in a sample's folder, so that what they store names no other."""
    config = SETTINGS | {"budget": {"steps": steps}}
    return learn("documents", questions="questions", out="run", model="model", semantic=False, config=config)


def serve_sample():
    options = {"index": "run/index", "questions": "questions"}
    return serving(Path("service"), "search", options=options, settings={"limits": LIMITS})


def _write(scratch):
    Path("documents").mkdir()
    for document in sorted(write_sample(scratch)[0].iterdir())[::15]:
        shutil.copy(document, "documents")
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
    save_tiny_model(Path("model"), "llama", num_hidden_layers=1, tie_word_embeddings=True, **shape)
    build_index(["documents"], scratch / "index", semantic=False)
    write_questions(scratch / "index", Path("questions"), count=QUESTIONS)
    learn_sample(steps=1)
    for file in Path("run").rglob("adapter_config.json"):
        # A local base model is recorded by its full path.
        config = json.loads(file.read_text()) | {"base_model_name_or_path": "model"}
        file.write_text(json.dumps(config, indent=2))
    for file in Path("run").rglob("run.json"):
        manifest = json.loads(file.read_text())
        manifest["paths"] = {option: places[:1] for option, places in manifest["paths"].items()}
        file.write_text(json.dumps(manifest, indent=2) + "\n")
    with serve_sample() as service:
        client = service.client
        client.publish(1, "run/adapter")
        list(client.episodes(client.submit("search", id="finished", limit=1, samples=2)))
        client.pause()
        client.submit("search", id="unfinished", limit=2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="of a new folder in tests/compatibility/samples, such as the release")
    target = SAMPLES / parser.parse_args().name
    if target.exists():
        parser.error(f"{target} exists, and a release's samples are kept as it wrote them")
    with TemporaryDirectory() as made, TemporaryDirectory() as scratch, chdir(made):
        _write(Path(scratch))
        for file in filter(Path.is_file, Path().rglob("*")):
            for place in made, scratch, SAMPLES.parents[2]:
                assert str(place).encode() not in file.read_bytes(), f"{file} names {place}"
        shutil.copytree(made, target, ignore=shutil.ignore_patterns("*.lock", "*-journal"))
        target.chmod(0o755)


if __name__ == "__main__":
    main()
