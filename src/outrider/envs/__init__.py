"""Built-in environments, found by entry point like anyone's plug-in."""

from importlib.util import find_spec

from outrider import OutriderError


def require_extra(extra: str, *modules: str) -> None:
    """Name a missing library before any episode, without paying for its import."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise OutriderError(f"{missing[0]} is not installed: run `pip install 'outrider[{extra}]'`")
