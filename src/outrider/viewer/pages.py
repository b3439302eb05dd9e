"""The pages that every run has: its overview, episodes, transcripts, tokens, groups and comparisons."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.responses import HTMLResponse

from outrider.viewer.background import BackgroundResult
from outrider.viewer.comparison import Pairing, pairing
from outrider.viewer.episode_index import ORDERS, Count, Filter, IndexEntry, Totals
from outrider.viewer.overview import overview
from outrider.viewer.rendering import address, page_holding, page_of
from outrider.viewer.report import report
from outrider.viewer.runs import HeldOut
from outrider.viewer.state import Viewer
from outrider.viewer.tokens import branches, tokenizer_of
from outrider.viewer.transcript import ShownRollout, rollouts, show_episode

router = APIRouter()
_TASKS_ON_A_PAGE = 20
_MOST_ROLLOUTS = 64


async def _viewer(request: Request) -> Viewer:
    viewer: Viewer = request.app.state.viewer
    return viewer


TheViewer = Annotated[Viewer, Depends(_viewer)]


@router.get("/")
def home(viewer: TheViewer) -> Response:
    return viewer.page("home.html")


@router.get("/runs/{slug}")
def run_page(viewer: TheViewer, slug: str) -> Response:
    run = viewer.run(slug)
    added = viewer.panel_of(run).overview(run, in_report=False)
    return viewer.page("run.html", run=run, overview=overview(run, viewer.background), added=added)


@router.get("/runs/{slug}/report.html")
def download_report(viewer: TheViewer, slug: str) -> Response:
    page = report(viewer, viewer.run(slug))
    return HTMLResponse(page, headers={"Content-Disposition": f'attachment; filename="{slug}-report.html"'})


@router.get("/compare")
def compare(viewer: TheViewer, first: str = "", second: str = "", page: int = 1) -> Response:
    choices = [run for run in viewer.runs.values() if run.held_out]
    values: dict[str, Any] = {"choices": choices, "slugs": (first, second), "result": None, "sides": ()}
    if not (first and second):
        return viewer.page("compare.html", **values)
    sides = _held_out(viewer, first), _held_out(viewer, second)
    revision = [(side.run.slug, side.step, side.run.episodes.revision) for side in sides]
    result: BackgroundResult[Pairing] = BackgroundResult(pending=True)
    if not any(side.run.episodes.is_behind for side in sides):
        name = "pairing", first, second
        result = viewer.background.recall(name, tuple(revision), lambda: pairing(*sides, viewer.background))
    values |= {"sides": sides, "result": result}
    if result.value:
        pages = [page_of(tasks, page, _TASKS_ON_A_PAGE) for tasks in result.value.ahead]
        values["lists"] = [[_groups(sides, task) for task in each.items] for each in pages]
        values["pages"] = pages
    return viewer.page("compare.html", **values)


@router.get("/runs/{slug}/episodes")
def episodes(viewer: TheViewer, request: Request, slug: str, page: int = 1) -> Response:
    run = viewer.run(slug)
    filter = Filter.model_validate(dict(request.query_params)).within(run.main_phase)
    shown, totals = page_of(run.episodes.find(filter), page), run.episodes.totals()
    return viewer.page(
        "episodes.html",
        run=run,
        filter=filter,
        page=shown,
        entries=run.episodes.entries(shown.items),
        phases=totals,
        tally=run.episodes.tally(filter),
        totals=totals.get(str(filter.phase), Totals()),
        orders=ORDERS,
    )


class _EpisodePage:
    """The episode that an address names, and the filter of the list that it was found in."""

    def __init__(
        self, viewer: TheViewer, request: Request, slug: str, phase: str, at: Count, id: str, sample: int = 0
    ) -> None:
        self.run = viewer.run(slug)
        self.filter = Filter.model_validate(dict(request.query_params))
        self.group = self.run.episodes.group(phase, at, id)
        entry = next((entry for entry in self.group if entry.sample == sample), None)
        # Only in RL does an episode's advantage depend on the others.
        found = rollouts(self.run, self.group if phase == "rl" else [entry]) if entry else []
        if (rollout := next((each for each in found if each.entry == entry), None)) is None:
            is_early = self.run.episodes.is_behind
            raise HTTPException(404, "It has not been read yet." if is_early else "There is no such episode.")
        self.rollout: ShownRollout = rollout
        self.rollouts = found

    def values(self) -> dict[str, Any]:
        """Return what the head of each of its pages shows."""
        ids, own = self.run.episodes.find(self.filter), self.rollout.entry.id
        # A group leads to rollouts that the filter leaves out. The way up is then that of one that it has.
        listed = next((id for id in (own, *(entry.id for entry in self.group)) if id in ids), None)
        at = 0 if listed is None else ids.index(listed)
        near = (ids[max(0, at - 1) : at], ids[at + 1 : at + 2]) if listed == own else ((), ())
        before, after = (next(iter(self.run.episodes.entries(each)), None) for each in near)
        up = address(f"/runs/{self.run.slug}/episodes", **self.filter.query(), page=page_holding(at))
        return {
            "run": self.run,
            "chosen": self,
            "before": before,
            "after": after,
            "place": f"{at + 1:,} of {len(ids):,}" if listed == own else "",
            "up": up if listed is None else f"{up}#row-{listed}",
        }


TheEpisode = Annotated[_EpisodePage, Depends()]


@router.get("/runs/{slug}/episode")
def episode(viewer: TheViewer, chosen: TheEpisode) -> Response:
    shown = show_episode(viewer.panel_of(chosen.run), chosen.run, chosen.rollout)
    return viewer.page("episode.html", shown=shown, **chosen.values())


@router.get("/runs/{slug}/tokens")
def tokens(viewer: TheViewer, chosen: TheEpisode) -> Response:
    tokenizer = tokenizer_of(chosen.run, viewer.background)
    found = branches(chosen.rollout.episode.spans, tokenizer.value)
    return viewer.page("tokens.html", branches=found, tokenizer=tokenizer, **chosen.values())


@router.get("/runs/{slug}/group")
def group(viewer: TheViewer, chosen: TheEpisode) -> Response:
    is_whole = len(chosen.rollouts) == len(chosen.group)
    found = chosen.rollouts if is_whole else rollouts(chosen.run, chosen.group[:_MOST_ROLLOUTS])
    best_first = sorted(found, key=lambda each: (each.entry.reward is None, -(each.entry.reward or 0)))
    panel = viewer.panel_of(chosen.run)
    shown = [show_episode(panel, chosen.run, rollout) for rollout in best_first[:_MOST_ROLLOUTS]]
    return viewer.page("group.html", group=shown, **chosen.values())


def _held_out(viewer: Viewer, slug: str) -> HeldOut:
    if (held_out := viewer.run(slug).held_out) is None:
        raise HTTPException(
            404, "That run has no held-out result yet: wait, or measure it with `outrider eval`."
        )
    viewer.run(held_out.run.slug)  # This takes in its newest episodes.
    return held_out


def _groups(sides: tuple[HeldOut, HeldOut], task: str) -> list[list[IndexEntry]]:
    return [side.run.episodes.group(side.phase, side.step, task) for side in sides]
