"""`outrider search`: search an index by hand."""

from dataclasses import replace
from typing import Annotated

import typer

from outrider.cli import arguments
from outrider.cli.console import JsonFlag, print_json, say


def command(
    index: arguments.IndexFolder,
    query: Annotated[str, typer.Argument(metavar="QUERY", help="Plain words; nothing in them is syntax.")],
    semantic: Annotated[bool, typer.Option("--semantic", help="Search by meaning, not by keyword.")] = False,
    hybrid: Annotated[bool, typer.Option("--hybrid", help="Search by keyword and meaning together.")] = False,
    within: Annotated[str | None, typer.Option(metavar="ID", help="Search one document or section.")] = None,
    k: Annotated[int, typer.Option("-k", min=1, metavar="N", help="How many passages to show.")] = 5,
    as_json: JsonFlag = False,
) -> None:
    """Find passages in an index."""
    from outrider.corpus import Index

    if semantic and hybrid:
        raise typer.BadParameter("give --semantic or --hybrid, not both")
    with Index(index) as corpus:
        search = (
            corpus.hybrid_search if hybrid else corpus.semantic_search if semantic else corpus.keyword_search
        )
        hits = [replace(hit, document=corpus.shown_name(hit.id)) for hit in search(query, within=within, k=k)]
    if as_json:
        print_json(hits)
        return
    for hit in hits:
        page = f", page {hit.page}" if hit.page else ""
        section = f"  ({hit.section})" if hit.section else ""
        # Only a hit's own line starts at the margin, whatever a name or a snippet holds.
        say(" ".join(f"{hit.id}  {hit.document}{page}{section}".splitlines()))
        say("\n".join(f"    {line}" for line in hit.snippet.splitlines()))
    if not hits:
        say("No passage matches.")
