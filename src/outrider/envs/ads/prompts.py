"""What the agent is told. TRACE says what its prompts cover; the words are ours."""

from outrider.envs.ads.campaigns import DRIVERS
from outrider.envs.ads.causes import CAUSES
from outrider.envs.ads.changes import BASELINE, SECOND_HALF
from outrider.envs.ads.database import COLUMNS
from outrider.envs.ads.simulator import HALF, Observed

REMINDER = "\nYour next reply is the last: give the answer."
BRIEF = (
    "Read table changes. Causes: BID_INCREASE (cpc), BUDGET_CAP, PAGE_DEGRADATION (cvr), OUT_OF_STOCK, "
    "CREATIVE_FATIGUE (a segment's ctr), COMPETITIVE_PRESSURE (a segment's cpc), NO_SIGNAL.\n"
    'Answer {"root_cause": "...", "driver_segments": ["name=value"]}'
)
_LEVELS = {
    "campaign_wide": "Across the whole campaign",
    "segment_mix": "In the mix of segments, whose own rates hold",
    "segment_specific": "In one slice, with the other segments untouched",
    "no_signal": "None",
}
_ANSWER = (
    '{"decision": {"root_cause": "NAME", "driver_segments": [{"dimension": "...", "value": "..."}]}, '
    '"evidence": ["..."], "explanation": "..."}'
)


def full_instructions(max_turns: int) -> str:
    lines = [
        "You are an advertising analyst. Find the one cause of a change in a campaign. The data has "
        f"{HALF} days of baseline, then {HALF} in which the cause may start at once, late or gradually. The "
        "season moves impressions and brand searches alike, and the market moves all rates a little.",
        "CTR = clicks / impressions, CVR = orders / clicks, CPC = spend / clicks.",
    ]
    for level, heading in _LEVELS.items():
        lines.append(f"\n{heading}:")
        lines += (f"- {cause.name}: {cause.definition}." for cause in CAUSES.values() if cause.level == level)
    lines.append("\nTables (DuckDB), which hold this campaign alone:")
    lines += (f"- {table}({', '.join(columns)})" for table, columns in COLUMNS.items())
    lines.append(
        f"\nA slice is one or two conditions on {', '.join(DRIVERS)}. Give it exactly for a cause in one "
        f"slice, and otherwise null. You have {max_turns} replies. Answer in JSON:\n{_ANSWER}"
    )
    return "\n".join(lines)


def observed_change(observed: Observed) -> str:
    """Report the same totals whatever the cause, so that the choice of words gives nothing away."""
    totals = {"clicks": observed.clicks, "orders": observed.orders, "spend": observed.spend}
    moves = (
        f"{name} {days[SECOND_HALF].sum() / days[BASELINE].sum() - 1:+.0%}" for name, days in totals.items()
    )
    first, middle, last = observed.dates[[0, HALF, -1]]
    return f"From {middle} to {last}, against the {HALF} days from {first}: {', '.join(moves)}."
