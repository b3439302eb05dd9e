from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
from support.load import crowded

from outrider import ToolError
from outrider.envs.ads.cases import generate, plan_split
from outrider.envs.ads.sql import QueryPool, visible_tables, write_database


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    path = tmp_path_factory.mktemp("it's ads") / "ads.duckdb"
    write_database(path, visible_tables(generate(next(plan_split("dev", 1, "standard", 0))).observed))
    return path


@pytest.fixture(scope="module")
def pool():
    opened = QueryPool()
    yield opened
    opened.close()


@pytest.fixture
def ask(pool, database):
    return lambda query, seconds=60: pool.query(database, query, seconds, 500, print)


def test_there_are_four_tables_that_agree(ask):
    assert ask("SHOW TABLES") == "name\nbudget_log\ndaily_campaign\ninventory\nsegment_daily"
    agreeing = (
        "SELECT count(*) AS days FROM daily_campaign JOIN budget_log USING (ds, budget, spend) JOIN "
        "(SELECT ds, sum(clicks) AS clicks, round(sum(spend), 2) AS spend FROM segment_daily GROUP BY ds) "
        "USING (ds, clicks, spend)"
    )
    assert ask(agreeing) == "days\n28"


def test_results_are_csv(ask):
    assert ask("SELECT 1 / 3 AS a, NULL AS b, 'x,é' AS c;") == 'a,b,c\n0.333333,,"x,é"'
    assert ask("SELECT ds FROM inventory WHERE false") == "ds\n(no rows)"
    assert ask("PIVOT segment_daily ON geo USING count(*) GROUP BY device").startswith("device,DE,JP,UK,US\n")
    endless = ask("SELECT * FROM range(1000000000000)")
    assert endless.startswith("range\n0\n1\n")
    assert endless[500:] == "\n(cut at 500 characters)"


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("SELEC 1", "syntax error"),
        ("SELECT clics FROM daily_campaign", '"clicks"'),
        ("SELECT * FROM gt_episode", "does not exist"),
        ("SELECT * FROM statements", "does not exist"),
        ("SELECT repeat('x', 3000000000)", "(?i)memory"),
        ("SELECT " + "1+" * 9000 + "1", "(?i)memory|depth|nested"),
        ("SELECT " + "1" * 20_000, "20,000 characters"),
        ("", "one SELECT"),
        ("SELECT 1; SELECT 2", "one SELECT"),
        ("DROP TABLE inventory", "one SELECT"),
        ("SET enable_external_access = true", "one SELECT"),
        ("EXPLAIN ANALYZE DELETE FROM inventory", "one SELECT"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_comes_back_as_text(ask, query, cause):
    with pytest.raises(ToolError, match=cause):
        ask(query)


@pytest.mark.parametrize(
    "query",
    [
        "SELECT * FROM read_text('{folder}/secret.csv')",
        "SELECT * FROM '{folder}/secret.csv'",
        "SELECT * FROM glob('{folder}/*')",
        "COPY inventory TO '{folder}/out.csv'",
        "COPY (PIVOT inventory ON category) TO '{folder}/out.csv'; SELECT 1",
        "ATTACH '{folder}/new.duckdb'",
    ],
)
def test_no_file_can_be_read_or_written(ask, query, tmp_path):
    (tmp_path / "secret.csv").write_text("word\nswordfish\n")
    with pytest.raises(ToolError, match=r"disabled by configuration|one SELECT"):
        ask(query.format(folder=tmp_path))
    assert [path.name for path in tmp_path.iterdir()] == ["secret.csv"]


@pytest.mark.parametrize(
    "switch",
    [
        "enable_profiling(format = 'json', save_location = '{file}')",
        "enable_logging(storage = 'file', level = 'trace', storage_path = '{file}')",
    ],
)
def test_a_pivots_first_statement_cannot_send_its_second_to_a_file(ask, switch, tmp_path):
    (file := tmp_path / "kept.csv").write_text("kept")
    rows = f"FROM inventory LEFT JOIN {switch.format(file=file)} ON true"
    with suppress(ToolError):
        ask(f"PIVOT ({rows}) ON category GROUP BY campaign_id")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]
    assert ask("SELECT 7 AS n") == "n\n7"


def test_logging_cannot_garble_the_replies(ask):
    try:
        ask("SELECT * FROM enable_logging(storage = 'stdout', level = 'trace')")
    finally:
        assert ask("SELECT 7 AS n") == "n\n7"


def test_a_runaway_is_stopped_even_inside_one_function(ask):
    with pytest.raises(ToolError, match=r"stopped after 0\.3 s"):
        ask("SELECT levenshtein(repeat('a', 2000000), repeat('b', 2000000))", seconds=0.3)
    assert ask("SELECT 7 AS n") == "n\n7"


def test_a_query_is_charged_for_sleeping_and_not_for_being_kept_off_the_processor(ask, pool, database):
    with pytest.raises(ToolError, match=r"stopped after 0\.2 s"):
        ask("SELECT sleep_ms(100000)", seconds=0.2)
    ask("SELECT 1")
    worker, spent = psutil.Process(pool._idle[-1].pid), []
    with crowded(worker.pid):
        before, query = (
            sum(worker.cpu_times()[:2]),
            "SELECT count(*) AS n FROM range(9000000) WHERE range % 7",
        )
        assert pool.query(database, query, 60, 500, spent.append) == "n\n7714285"
    assert 0 < spent[0] < sum(worker.cpu_times()[:2]) - before + 0.1


def test_a_workers_failure_is_not_the_models_mistake(pool, tmp_path):
    with pytest.raises(RuntimeError, match="worker ended with status 1"):
        pool.query(tmp_path / "missing.duckdb", "SELECT 1", 60, 500, print)


def test_more_queries_than_workers_each_get_their_own_result(ask):
    with ThreadPoolExecutor(8) as episodes:
        results = list(episodes.map(ask, (f"SELECT {n} AS n" for n in range(8))))
    assert results == [f"n\n{n}" for n in range(8)]
