"""A run's paid calls: one token budget for all its endpoints, and its judge's verdicts, kept in the run."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from outrider.core.errors import OutriderError
from outrider.inference.endpoint import DEFAULT_TOKEN_BUDGET, Endpoint, TokenBudget
from outrider.inference.judge import EndpointJudge
from outrider.runs.store import RUN, Run


def open_judge(endpoint: Endpoint | None, out: Path) -> EndpointJudge | None:
    """Make the judge that `OpenEnvironment` takes. A new run fails now if nothing answers at its address."""
    if endpoint is None:
        return None
    if not isinstance(endpoint, Endpoint):
        raise OutriderError("the judge must be an outrider.Endpoint(model, base_url)")
    if not RUN.holds(out):
        endpoint.check("--judge-url")
    return EndpointJudge(endpoint)


@contextmanager
def charging(run: Run, judge: EndpointJudge | None, *endpoints: Endpoint | None) -> Iterator[TokenBudget]:
    """Charge the judge and the endpoints to one budget, the smallest of theirs, which the run remembers.

    Inside another such block, as when an evaluation is part of a larger run, the outer run keeps the books.
    """
    payees = [endpoint for endpoint in (judge and judge.endpoint, *endpoints) if endpoint]
    limit = min((payee.budget.limit for payee in payees), default=DEFAULT_TOKEN_BUDGET)
    with ExitStack() as undo:
        outer = next((payee.budget for payee in payees if payee.budget.save), None)
        budget = outer or undo.enter_context(_remembered(run, limit))
        for payee in payees:
            undo.callback(setattr, payee, "budget", payee.budget)
            payee.budget = budget
        if judge and judge.verdicts is None:
            undo.callback(setattr, judge, "verdicts", None)
            judge.verdicts = run
        yield budget


@contextmanager
def _remembered(run: Run, limit: int) -> Iterator[TokenBudget]:
    """Store more than is spent, so that few calls wait for the disk, and the true count on leaving.

    A kill leaves the count too high: by at most 1% of the limit, and at most what this process spent.
    """
    at_start = stored = sum(record["tokens"] for record in run.metrics("spent"))

    def store(tokens: int) -> None:
        nonlocal stored
        run.add("spent", 0, [], {"tokens": tokens})
        stored = tokens

    def save(spent: int) -> None:
        if spent > stored:
            store(spent + min(limit // 100, spent - at_start))

    budget = TokenBudget(limit, at_start, save)
    try:
        yield budget
    finally:
        if budget.spent != stored:
            store(budget.spent)
