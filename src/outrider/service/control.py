"""The policy's version and the back ends: changed by request, and put back after a restart."""

import asyncio
import logging
import secrets
import shutil
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from os import fsync
from pathlib import Path
from typing import Any, BinaryIO

from yarl import URL

from outrider.core.errors import OutriderError
from outrider.inference.pool.backends import BackendSpec, BackendStatus
from outrider.inference.pool.pool import Pool
from outrider.service.schema import PolicyStatus, RequestError
from outrider.service.state import State, StateDatabase

logger = logging.getLogger(__name__)
MAX_BACKENDS = 1024


class PolicyControl:
    def __init__(self, state: State, pool: Pool, model: str, allowed_backends: Sequence[str]) -> None:
        self._state, self._pool, self._model, self._allowed = state, pool, model, allowed_backends
        self._adapters = state.folder.resolve() / "adapters"
        self._added: dict[str, Any] = {}
        self._removed: set[str] = set()
        self._replaced = False
        self._changing = asyncio.Lock()

    async def restore(self, notes: Mapping[str, Any]) -> None:
        self._removed = set(notes.get("removed", ()))
        for stored in notes.get("backends", {}).values():
            spec = BackendSpec(**stored)
            if self._is_allowed(spec):
                self._added[(await self._pool.add(spec, check=False, trusted=False)).id] = stored
            else:
                logger.warning("left out a back end that --allow-backend no longer allows")
        if policy := notes.get("policy"):
            self._replaced, witnesses = policy["replaced"], notes.get("witnesses", {})
            if self._replaced:
                # One that the flags name again was removed for having the old weights.
                for backend in self._pool.statuses():
                    if backend.id in self._removed:
                        await self._pool.remove(backend.id)
                await self._pool.publish(policy["version"], None, witnesses)
            if policy["adapter"]:
                await self._pool.publish(policy["version"], self._adapters / policy["adapter"], witnesses)
        if notes.get("paused"):
            await self._pool.pause()

    def policy(self) -> PolicyStatus:
        pool = self._pool
        return PolicyStatus(
            model=self._model,
            version=pool.version,
            paused=pool.paused,
            has_tokens=pool.format is not None,
            template=pool.format.options if pool.format else {},
        )

    async def pause(self, seconds: float) -> PolicyStatus:
        async with self._changing:
            # An earlier `resume` may still be waiting for room on the disk, and must not be stored later.
            await self._state.flush()
            await self._state.call(StateDatabase.add_notes, {"paused": True})
            try:
                await self._pool.pause(seconds)
            except TimeoutError:
                message = f"calls are still running after {seconds:g} s: pause again, or resume"
                raise RequestError(409, message) from None
        return self.policy()

    async def resume(self) -> PolicyStatus:
        async with self._changing:
            await self._pool.resume()
            await self._keep(paused=False)
        return self.policy()

    async def publish(self, version: int, files: Mapping[str, BinaryIO]) -> PolicyStatus:
        """Serve an adapter, given as its files, or with none the weights that the back ends now have."""
        async with self._changing:
            # Engines key their caches by an adapter's path, so none is used twice.
            name = f"{version}-{secrets.token_hex(4)}" if files else None
            folder = self._adapters / name if name else None
            try:
                if folder:
                    await asyncio.to_thread(_store, folder, files)
                await self._pool.publish(version, folder)
            except (OutriderError, OSError) as error:
                if folder:
                    shutil.rmtree(folder, ignore_errors=True)
                status = 409 if isinstance(error, OutriderError | TimeoutError) else 503
                raise RequestError(status, f"version {version} was not published: {error}") from None
            self._replaced |= name is None
            policy = {"version": version, "adapter": name, "replaced": self._replaced}
            # Until the new version is stored, a restart needs the old one's files.
            if await self._keep(policy=policy):
                for old in set(self._adapters.glob("*")) - {folder}:
                    shutil.rmtree(old, ignore_errors=True)
        logger.info("policy published", extra={"version": version})
        return self.policy()

    async def add_backend(self, spec: BackendSpec) -> BackendStatus:
        if not self._is_allowed(spec):
            raise RequestError(403, "the address fits no pattern of --allow-backend")
        async with self._changing:
            if len(self._pool.statuses()) >= MAX_BACKENDS:
                raise RequestError(409, f"there may be {MAX_BACKENDS:,} back ends: remove one first")
            try:
                status = await self._pool.add(spec, trusted=False)
            except OutriderError as error:
                raise RequestError(409, str(error)) from None
            self._added[status.id] = spec.model_dump(mode="json")
            self._removed.discard(status.id)
            await self._save_backends()
        return status

    async def remove_backend(self, id: str) -> None:
        async with self._changing:
            try:
                await self._pool.remove(id)
            except KeyError:
                raise RequestError(404, "there is no such back end") from None
            self._added.pop(id, None)
            self._removed.add(id)
            await self._save_backends()

    async def _save_backends(self) -> None:
        await self._keep(backends=dict(self._added), removed=sorted(self._removed))

    async def _keep(self, **notes: Any) -> bool:
        """Store a change that has been made, and so can't be refused. Say whether it is on the disk yet.

        On a full disk it waits with the finished episodes, so none that rests on it is stored first.
        """
        self._state.note(**notes, witnesses=self._pool.witnesses())
        try:
            await self._state.flush()
        except RequestError as error:
            logger.warning("%s: the change is in force, and is stored when there is room", error)
            return False
        return True

    def _is_allowed(self, spec: BackendSpec) -> bool:
        """Read the address with the parser that will connect to it, so that the two can't disagree."""
        try:
            url = URL(spec.url or "")
            host, port = url.raw_host, url.port
        except ValueError:
            return False
        if spec.kind == "embedded" or url.scheme not in ("http", "https") or not host:
            return False
        return any(_fits(host, port, pattern.lower()) for pattern in self._allowed)


def _fits(host: str, port: int | None, pattern: str) -> bool:
    """A `*` stays within one label, so `10.0.*.*` can't match `10.0.example.com`, nor `gpu*` a domain."""
    host_pattern, colon, port_pattern = pattern.rpartition(":")
    if not colon or pattern.endswith("]"):
        host_pattern, port_pattern = pattern, "*"
    if host_pattern.startswith("["):
        return host == host_pattern.strip("[]") and fnmatchcase(str(port), port_pattern)
    labels, wanted = host.split("."), host_pattern.split(".")
    is_numeric = wanted[0].isdigit() and len(wanted) == 4
    return (
        len(labels) == len(wanted)
        and all(map(fnmatchcase, [*labels, str(port)], [*wanted, port_pattern]))
        and (not is_numeric or all(map(str.isdigit, labels)))
    )


def _store(folder: Path, files: Mapping[str, BinaryIO]) -> None:
    folder.mkdir(parents=True)
    for name, source in files.items():
        with (folder / name).open("wb") as target:
            shutil.copyfileobj(source, target)
            target.flush()
            fsync(target.fileno())
