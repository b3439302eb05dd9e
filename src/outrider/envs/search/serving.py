"""The environment as a trained agent meets it in use: with the tools that it knows, and held to a scope."""

from collections.abc import Callable, Sequence
from typing import Any

from outrider import Tool
from outrider.corpus import Hit, Passage
from outrider.envs.search.environment import Search
from outrider.envs.search.results import is_under, unknown_id


class ServedSearch(Search):
    """No tool shows anything outside the id in the task's `within`, whatever the model asks for."""

    known_tools: list[str] | None = None
    """Another index may have vectors, and so a tool that the model has never seen."""

    def list_tools(self) -> Sequence[Tool]:
        return [t for t in super().list_tools() if self.known_tools is None or t.name in self.known_tools]

    def _search(self, search: Callable[..., list[Hit]], query: str, within: str | None, trim: bool) -> str:
        scope = self.task.hidden.get("within")

        def scoped(query: str, within: str | None, **settings: Any) -> list[Hit]:
            return search(query, within=within if within and is_under(within, scope) else scope, **settings)

        return super()._search(scoped, query, within, trim and bool(within or not scope))

    def _passages(self, id: str) -> list[Passage]:
        scope = self.task.hidden.get("within")
        if passages := [passage for passage in super()._passages(id) if is_under(passage.id, scope)]:
            return passages
        raise unknown_id(id)
