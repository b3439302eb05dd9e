"""The runtime for a task's own image."""

import csv
import io
from collections.abc import Mapping
from pathlib import Path

from outrider.sandbox.connection import find_program
from outrider.sandbox.images import prepare_image
from outrider.sandbox.packages import Packages
from outrider.sandbox.types import WORK, Launch

INSTALL = "install Apptainer, as with `conda install -c conda-forge apptainer`"
_PACKAGES = "/opt/sandbox/packages"
_ISOLATION = ("--containall", "--no-init", "--no-eval", "--net", "--network", "none", "--hostname", "sandbox")


def launch(image: str | Path, mounts: Mapping[str, Path], packages: Packages) -> Launch:
    program = find_program("apptainer", INSTALL)
    command = [program, "--quiet", "exec", *_ISOLATION, "--no-mount", "hostfs,bind-paths,cwd,home,sys"]
    command += ["--scratch", WORK, "--cwd", "/"]
    shown = {**{f"{_PACKAGES}/{name}": path for name, path in packages.entries.items()}, **mounts}
    for inside, host in shown.items():
        command += ["--mount", _csv_row("type=bind", f"source={host}", f"destination={inside}", "readonly")]
    return Launch(
        [*command, str(prepare_image(image, program)), "python3"],
        mount_points=list(mounts),
        python_path=_PACKAGES if packages.entries else "",
        mend=f"the image {image} must hold bash and python3 (3.8 or later), built for this processor",
    )


def _csv_row(*fields: str) -> str:
    csv.writer(row := io.StringIO(), lineterminator="").writerow(fields)
    return row.getvalue()
