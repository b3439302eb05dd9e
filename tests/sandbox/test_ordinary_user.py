"""Root and an ordinary user are confined in different ways, so root repeats the suite as nobody."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
NOBODY = "65534"


def opened_up(paths):
    """Give bubblewrap's arguments for a view of this machine in which anyone can reach these paths."""
    covers, binds = {}, []
    for path in sorted({Path(path).resolve() for path in paths}):
        if closed := [parent for parent in path.parents if not parent.stat().st_mode & 0o001]:
            covers[closed[-1]] = ["--tmpfs", closed[-1]]
            binds += [word for parent in path.parents[::-1] for word in ("--perms", "0755", "--dir", parent)]
            binds += ["--ro-bind", path, path]
    return [word for cover in covers.values() for word in cover] + binds


@pytest.mark.skipif(os.geteuid() != 0, reason="the suite itself ran as an ordinary user")
@pytest.mark.skipif(
    not shutil.which("bwrap") or not shutil.which("setpriv"), reason="needs bwrap and setpriv"
)
@pytest.mark.parametrize("runtime", ["bubblewrap", "apptainer"])
def test_the_suite_passes_as_an_ordinary_user(runtime, request):
    paths = [sys.base_prefix, sys.prefix, HERE.parents[1]]
    variables = {"PATH": os.environ["PATH"], "HOME": "/var/tmp", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    if runtime == "apptainer":
        variables["OUTRIDER_TEST_IMAGE"] = str(request.getfixturevalue("image_file"))
        paths += [variables["OUTRIDER_TEST_IMAGE"], Path(shutil.which("apptainer")).resolve().parents[1]]
    view = ["bwrap", "--dev-bind", "/", "/", "--perms", "1777", "--tmpfs", "/var/tmp", *opened_up(paths)]
    user = [
        "--cap-add",
        "ALL",
        "setpriv",
        "--reuid",
        NOBODY,
        "--regid",
        NOBODY,
        "--clear-groups",
        "--inh-caps=-all",
    ]
    if subprocess.run([*view, *user, "true"], capture_output=True).returncode:
        pytest.skip("root can't become another user here")
    tests = [HERE / "test_conformance.py", HERE / "test_lifetime.py", "-k", runtime, "--confcutdir", HERE]
    options = ["-qx", "--tb=short", "-p", "no:cacheprovider", "--basetemp", "/var/tmp/tests"]
    done = subprocess.run(
        [*view, *user, sys.executable, "-m", "pytest", *tests, *options],
        env=variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout
