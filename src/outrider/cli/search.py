"""`outrider search`: the agent's two searches, by hand."""

from pathlib import Path
from typing import Annotated

import typer

from outrider.cli.console import JsonFlag, print_json, say


def command(
    index: Annotated[Path, typer.Argument(metavar="INDEX", help="A folder made by `outrider index`.")],
    query: Annotated[str, typer.Argument(metavar="QUERY", help="Plain words; nothing in them is syntax.")],
    semantic: Annotated[bool, typer.Option("--semantic", help="Search by meaning, not by keyword.")] = False,
    within: Annotated[str | None, typer.Option(metavar="ID", help="Search one document or section.")] = None,
    k: Annotated[int, typer.Option("-k", min=1, metavar="N", help="How many passages to show.")] = 5,
    as_json: JsonFlag = False,
) -> None:
    """Find passages in an index."""
    from outrider.corpus import Index

    with Index(index) as corpus:
        search = corpus.semantic_search if semantic else corpus.keyword_search
        hits = search(query, within=within, k=k)
    if as_json:
        print_json(hits)
    else:
        say(
            "\n".join(f"{hit.id}  {hit.document}\n    {hit.snippet}" for hit in hits) or "No passage matches."
        )
