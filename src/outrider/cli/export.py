"""`outrider export`."""

from pathlib import Path
from typing import Annotated

import typer

from outrider.cli import arguments
from outrider.cli.console import JsonFlag, print_json, say, working
from outrider.core.errors import OutriderError

_TABLES = (".jsonl", ".parquet", ".json", ".csv", ".gz")


def command(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A training, or for episodes any run.")],
    out: Annotated[
        Path,
        typer.Option(metavar="PATH", help="A new folder for the model, or FILE.jsonl or FILE.parquet."),
    ],
    merged: Annotated[bool, typer.Option("--merged", help="Write a whole model, not an adapter.")] = False,
    gguf: Annotated[
        bool, typer.Option("--gguf", help="Write a whole model for llama.cpp and Ollama.")
    ] = False,
    push: Annotated[
        str | None, typer.Option(metavar="OWNER/NAME", help="Also upload it to the Hugging Face hub.")
    ] = None,
    public: Annotated[bool, typer.Option("--public", help="Push to a public repository.")] = False,
    with_labels: Annotated[
        bool, typer.Option("--with-labels", help="Let a push include what `learn` keeps of your labels.")
    ] = False,
    phase: arguments.Phase = None,
    step: arguments.Step = None,
    tokens: Annotated[
        bool, typer.Option("--tokens", help="Add episodes' ids and log-probabilities.")
    ] = False,
    json: JsonFlag = False,
) -> None:
    """Write a trained model for Transformers or llama.cpp, or a run's episodes for `datasets`."""
    if out.suffix.lower() in _TABLES:
        if merged or gguf or push is not None or public or with_labels:
            raise OutriderError("--merged, --gguf and --push are for a model: give a folder as --out")
        from outrider.runs.export import export_episodes

        table = export_episodes(run, out, phase=phase, step=step, tokens=tokens)
        print_json(table) if json else say(f"{out} holds {table.episodes:,} {table.phase} episodes.")
        return
    if out.suffix.lower() == ".gguf":
        raise OutriderError("a GGUF export is a folder, with model.gguf in it: give --gguf --out FOLDER")
    if phase or step is not None or tokens:
        raise OutriderError("--phase, --step and --tokens are for episodes: give FILE.jsonl as --out")
    with working():
        from outrider.training.export import export

        written = export(
            run, out, merged=merged, gguf=gguf, push=push, public=public, with_labels=with_labels
        )
    if json:
        print_json(written)
        return
    if not written.base_model:
        say(f"{out} holds what the run tuned. It trained no language model.")
    else:
        what = "a merged model" if written.merged else f"a PEFT adapter for {written.base_model}"
        what = "model.gguf and a Modelfile" if gguf else what
        say(f"{out} holds {what}. Its README.md has the held-out result, and says how to run it.")
    if written.url:
        say(f"It is also at {written.url}, which is {'public' if public else 'private'}.")
