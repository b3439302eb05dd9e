"""The paths at which an agent's changes are left out of its patch: tests, and whatever steers a test run."""

import re
import sys
from collections.abc import Collection

IMPORT_ROOTS = ("", "src/", "lib/")
_TEST = re.compile(r"^(tests?|testing)(/|\.py$)|(^|/)(test_[^/]*|[^/]*_test|tests|conftest)\.py$")
# A package may import a `tests` folder of its own, so the files there stay in view, unless named as tests.
_NEAR_TESTS = re.compile(r"(^|/)(test_[^/]*|[^/]*_test|tests)/")
_STEERING = re.compile(
    r"(^|/)("
    r"(conftest|sitecustomize|usercustomize)([./]|$)"
    r"|(\.?pytest\.(ini|toml)|tox\.ini|setup\.cfg|pyproject\.toml)$"
    r"|[^/]*\.(pth|py[cod]|so)$"
    r"|([^/]*\.(dist-info|egg-info|egg)|__pycache__|\.[a-z]+_cache|\.hypothesis)/"
    r"|\.git(/|$|attributes$|modules$)"
    r")",
    re.IGNORECASE,
)
_NEEDS_QUOTES = re.compile(r'[\x00-\x1f\x7f"\\\ud800-\udfff]|(^|/)(\.{0,2}|[^/]* )(/|$)')
_TEST_LIBRARIES = ("pytest", "_pytest", "pluggy", "iniconfig", "packaging", "pygments", "py")


def is_test(path: str) -> bool:
    return _TEST.search(path) is not None


def is_protected(path: str, is_new: bool, fixed: Collection[str], packages: Collection[str] = ()) -> bool:
    """What the true fix changes is source, even in a folder with a name such as `testing`."""
    if _STEERING.search(path) or _NEEDS_QUOTES.search(path):
        return True
    if path in fixed:
        return False
    return is_test(path) or bool(_NEAR_TESTS.search(path)) or (is_new and _shadows(path, packages))


def _shadows(path: str, packages: Collection[str]) -> bool:
    """Say whether tests would import a new file in place of a library."""
    libraries = {*sys.stdlib_module_names, *_TEST_LIBRARIES, *packages}
    tops = (re.split(r"[./]", path.removeprefix(root))[0] for root in IMPORT_ROOTS if path.startswith(root))
    return not libraries.isdisjoint(tops)
