"""A run's paid calls: one token budget for all its endpoints, and its judge's verdicts, kept in the run."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from outrider.core.errors import OutriderError
from outrider.policies.budget import DEFAULT_TOKEN_BUDGET, TokenBudget
from outrider.policies.endpoint import Endpoint
from outrider.rollouts.judge import EndpointJudge
from outrider.rollouts.store import RUN, Run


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
    budget = next((payee.budget for payee in payees if payee.budget.save), None) or TokenBudget(
        limit=min((payee.budget.limit for payee in payees), default=DEFAULT_TOKEN_BUDGET),
        spent=sum(record["tokens"] for record in run.metrics("spent")),
        save=lambda spent: run.add("spent", 0, [], {"tokens": spent}),
    )
    with ExitStack() as undo:
        for payee in payees:
            undo.callback(setattr, payee, "budget", payee.budget)
            payee.budget = budget
        if judge and judge.verdicts is None:
            undo.callback(setattr, judge, "verdicts", None)
            judge.verdicts = run
        yield budget
