"""A change that has been made is not refused because the disk is full."""

import asyncio
import io
import sqlite3
from types import SimpleNamespace

from outrider.service.control import PolicyControl
from outrider.service.state import State, StateDatabase


def test_a_version_published_on_a_full_disk_is_in_force_and_is_stored_later(tmp_path, monkeypatch):
    def full(*_):
        raise sqlite3.OperationalError("database or disk is full")

    async def switch(version, folder):
        pool.version = version

    async def main():
        state = State(tmp_path)
        control = PolicyControl(state, pool, "model", [])
        await control.publish(1, {"weights": io.BytesIO(b"1")})
        with monkeypatch.context() as patch:
            patch.setattr(StateDatabase, "_note", full)
            assert (await control.publish(2, {"weights": io.BytesIO(b"2")})).version == 2
            stored = (await state.call(StateDatabase.notes))["policy"]
            assert (tmp_path / "adapters" / stored["adapter"] / "weights").read_bytes() == b"1"
        await state.close()

    pool = SimpleNamespace(version=0, paused=False, format=None, publish=switch, witnesses=dict)
    asyncio.run(main())
    stored = StateDatabase(tmp_path / "state.sqlite").notes()["policy"]
    assert (stored["version"], (tmp_path / "adapters" / stored["adapter"] / "weights").read_bytes()) == (
        2,
        b"2",
    )
