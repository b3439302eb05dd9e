"""The visible tables as a DuckDB file, and the model's queries, which run in processes of their own."""

import signal
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outrider import ToolError
from outrider.envs.ads.cases import LAST_WEEK, MetricChanges
from outrider.envs.ads.simulator import DAYS, DIMENSIONS, Observed, write_slice
from outrider.envs.subprocess_pool import SubprocessEndedError, SubprocessPool

Table = Mapping[str, NDArray[Any]]
_TOTALS = ("impressions", "clicks", "orders", "spend", "sales")
COLUMNS = {
    "daily_campaign": ("ds", "campaign_id", "category", "budget", *_TOTALS, "page_views", "brand_searches"),
    "segment_daily": ("ds", "campaign_id", "category", *DIMENSIONS, *_TOTALS),
    "budget_log": ("ds", "campaign_id", "advertiser_id", "budget", "spend"),
    "inventory": ("ds", "campaign_id", "category", "in_stock_fraction"),
}
_SQL_TYPES = {"U": "VARCHAR", "M": "DATE", "i": "BIGINT", "f": "DOUBLE"}
_NOTABLE = 0.2
MAX_QUERY_CHARS = 20_000
_WORKERS = 4
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS)


class QueryPool(SubprocessPool):
    """Its processes keep nothing from one query to the next."""

    def __init__(self) -> None:
        super().__init__("SQL", [str(Path(__file__).with_name("sql_worker.py"))], _WORKERS, quiet=True)

    def query(
        self, database: Path, query: str, seconds: float, most_chars: int, spend: Callable[[float], object]
    ) -> str:
        """Return the rows as CSV, and `spend` the query's own time. Bad SQL or a limit raises `ToolError`."""
        if len(query) > MAX_QUERY_CHARS:
            raise ToolError(f"a query may have {MAX_QUERY_CHARS:,} characters")
        try:
            # The first line says that the database is open, so what ends it afterwards is the query.
            failed, text, spent = self.ask([str(database), query, seconds, most_chars], lines=2)
        except SubprocessEndedError as ended:
            spend(seconds)
            if ended.began and ended.status == -signal.SIGPROF:
                raise ToolError(f"the query was stopped after {seconds:g} s") from None
            if ended.began and -ended.status in _CRASHES:
                raise ToolError("the query was stopped: it is too large or too deeply nested") from None
            raise
        spend(spent)
        if failed:
            raise ToolError(text)
        return str(text)


def visible_tables(observed: Observed) -> dict[str, Table]:
    campaign = observed.campaign
    days = {
        "ds": observed.dates.astype("datetime64[s]"),
        "campaign_id": np.full(DAYS, campaign.name),
        "advertiser_id": np.full(DAYS, campaign.advertiser),
        "category": np.full(DAYS, campaign.vertical),
        "budget": observed.budget,
        "in_stock_fraction": observed.stock,
        "page_views": observed.page_views,
        "brand_searches": observed.brand_searches,
    }
    segments = {name: np.repeat(values, len(campaign.weights)) for name, values in days.items()}
    segments |= {name: np.tile(values, DAYS) for name, values in campaign.segments.items()}
    segments |= {name: getattr(observed, name).ravel() for name in _TOTALS}
    days |= {name: getattr(observed, name).sum(axis=1).round(2) for name in _TOTALS}
    return {
        table: {name: (segments if table == "segment_daily" else days)[name] for name in names}
        for table, names in COLUMNS.items()
    }


def changes_table(observed: Observed) -> Table:
    """Do the measuring for the easy setting: what moved, which way and where, but not why."""
    rows = [
        (metric, direction, " ".join(write_slice(where)) or "all")
        for metric, direction, where in MetricChanges(observed, LAST_WEEK).notable(_NOTABLE)
    ]
    columns = np.array(rows, dtype=str).reshape(-1, 3).T
    return dict(zip(("metric", "change", "segment"), map(np.array, columns), strict=True))


def write_database(path: Path, tables: Mapping[str, Table]) -> None:
    import duckdb  # It is an extra, and listing the environments needs none.

    with duckdb.connect(path, config={"threads": 1, "default_block_size": 16384}) as database:
        database.begin()
        for name, table in tables.items():
            columns = ", ".join(
                f"{column} {_SQL_TYPES[values.dtype.kind]}" for column, values in table.items()
            )
            database.execute(f"CREATE TABLE {name} ({columns})")
            if len(next(iter(table.values()))):
                database.register("arrays", table)
                database.execute(f"INSERT INTO {name} SELECT * FROM arrays")
        database.commit()
