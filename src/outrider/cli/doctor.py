"""`outrider doctor`."""

from typing import Annotated

import typer

from outrider.cli.console import JsonFlag, print_json, say


def command(
    image: Annotated[
        str | None, typer.Option("--image", metavar="IMAGE", help="Also try a sandbox on this image.")
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Say what this machine can do, and how to get the rest."""
    from outrider.workflows.doctor import doctor

    findings = doctor(image)
    if json:
        print_json({"checks": findings})
        return
    width = max(len(finding.name) for finding in findings)
    for finding in findings:
        say(f"{finding.name:<{width}}  {'yes' if finding.ok else 'no':<3}  {finding.detail}")
        if finding.mend:
            say(f"{'':<{width + 7}}{finding.mend}")
