import json

import typer
from huggingface_hub import constants
from support.marks import needs_sandbox
from typer.testing import CliRunner

from outrider.cli.doctor import command, doctor
from outrider.corpus.language import models_for
from outrider.models import DEFAULT_MODEL


def findings(**options):
    return {finding.name: finding for finding in doctor(**options)}


def cache_model(cache, name, file):
    snapshot = cache / f"models--{name.replace('/', '--')}" / "snapshots" / ("0" * 40)
    snapshot.mkdir(parents=True)
    (snapshot / file).write_bytes(bytes(2_000_000))


@needs_sandbox
def test_it_finds_a_sandbox_and_the_number_format():
    from outrider.devices import best_dtype

    found = findings()
    assert found["sandbox"].ok
    assert found["bf16"].ok == (str(best_dtype()) == "torch.bfloat16")
    assert all(bool(finding.mend) != finding.ok for finding in found.values())


def test_a_bare_machine_is_told_how_to_get_each_thing(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "absent"))
    found = findings()
    assert found["sandbox"].detail == "no sandbox can run, since bwrap is not on PATH"
    assert "apt install bubblewrap" in found["sandbox"].mend
    assert "conda-forge apptainer" in found["images"].mend
    assert "apt install git" in found["git"].mend
    assert f"hf download {DEFAULT_MODEL}" in found["default model"].mend
    assert not (tmp_path / "absent").exists()


def test_a_model_is_on_disk_only_with_its_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    cache_model(tmp_path, DEFAULT_MODEL, "model.safetensors")
    cache_model(tmp_path, models_for("english").embedder, "config.json")
    cache_model(tmp_path, "someone/other", "model.safetensors")
    found = findings()
    assert found["default model"].detail == f"{DEFAULT_MODEL} is on disk (2 MB)"
    assert not found["embedder"].ok
    assert found["other models"].detail == "someone/other"


def test_the_command_prints_text_or_json_and_succeeds_whatever_is_missing(tmp_path):
    app = typer.Typer()
    app.command()(command)
    result = CliRunner().invoke(app, ["--json", "--image", str(tmp_path / "absent.sif")])
    assert result.exit_code == 0
    [images] = [check for check in json.loads(result.stdout)["checks"] if check["name"] == "images"]
    assert images["ok"] is False
    assert images["mend"]
    assert "GB free in" in CliRunner().invoke(app, []).stdout
