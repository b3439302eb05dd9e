"""A training's episodes from samplers with weights of their own: servers, or a second copy of the model."""

import asyncio
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from outrider.core.digest import digest
from outrider.core.errors import OutriderError
from outrider.core.messages import Message
from outrider.devices import Precision
from outrider.inference.backend import Backend, Weights
from outrider.inference.engine import EmbeddedBackend
from outrider.inference.policy import Completion, Sampling
from outrider.inference.pool.backends import BackendSpec, build_token_backend
from outrider.inference.pool.pool import Pool
from outrider.models.loading import ModelInfo
from outrider.models.model import LanguageModel
from outrider.rollouts.cluster import Workers
from outrider.rollouts.event_loop import run_to_end
from outrider.rollouts.loading import OpenEnvironment
from outrider.rollouts.runner import OnEpisode, Rollout, Runner
from outrider.training.config import TrainConfig
from outrider.training.learner import Learner
from outrider.training.packing import Row, Target
from outrider.training.sampler import NO_LOGPROBS, LocalSampler
from outrider.training.vllm import URL, ManagedVllm, starts_vllm


class PoolSampler(LocalSampler):
    def __init__(
        self,
        environment: OpenEnvironment,
        learner: Learner,
        config: TrainConfig,
        workers: Workers | None,
        run: Path,
    ) -> None:
        sampler = config.sampler
        key = os.environ.get(sampler.key_env, "").strip() if sampler.key_env else None
        self._vllm = ManagedVllm(learner, config, run / "vllm.log") if starts_vllm(config) else None
        self._pool = _TrainersPool(learner.model, config.precision, key, self._vllm)
        super().__init__(environment, learner, config, workers, self._pool)
        self._streams: list[asyncio.Task[Any]] = []
        self._to_add = [
            BackendSpec(kind=sampler.kind, url=url, model=sampler.model, capacity=config.concurrency)
            for url in sampler.urls or [URL if self._vllm else None]
        ]
        self._probe = Probe(learner, config.rl.temperature)
        # A shared folder may hold others' files, so only a part named for this run is ever emptied.
        own_part = f"outrider-{digest(str(run.resolve()))}"
        self._folder = sampler.folder.expanduser() / own_part if sampler.folder else run / "sampler"

    def interrupt(self) -> None:
        # Each is cancelled once, so that its episodes can clean up.
        streams, self._streams = self._streams, []
        for stream in streams:
            stream.get_loop().call_soon_threadsafe(stream.cancel)

    def _stream(self, runner: Runner, rollouts: Sequence[Rollout], on_episode: OnEpisode) -> None:
        async def play() -> None:
            if stream := asyncio.current_task():
                self._streams = [*(each for each in self._streams if not each.done()), stream]
            await runner.play_each(rollouts, runner.episode, on_episode)

        self._wake()
        run_to_end(play(), runner.limits.tool_timeout)

    def make_room(self) -> None:
        if self._vllm:
            run_to_end(self._vllm.sleep())

    def close(self) -> None:
        if self._vllm:
            self._vllm.stop()
        run_to_end(self._pool.withdraw())
        run_to_end(self._pool.close())
        shutil.rmtree(self._folder, ignore_errors=True)

    def _wake(self) -> None:
        if self._vllm:
            run_to_end(self._vllm.wake())

    def _send(self, version: int) -> None:
        folder = self._folder / f"version-{version}"
        try:
            self._learner.save_weights(folder)
            self._wake()
            run_to_end(self._pool.publish(version, folder))
            # They join with the first version in place, since one of them may have it already.
            while self._to_add:
                run_to_end(self._pool.add(self._to_add.pop(0)))
        except OSError as error:  # A full disk, or calls that never drained.
            raise OutriderError(f"version {version} was not published to the samplers: {error}") from None
        for old in set(self._folder.iterdir()) - {folder}:
            with suppress(OSError):
                shutil.rmtree(old)
        if self._config.sampler.kind != "embedded":
            self._confirm(version)

    def _confirm(self, version: int) -> None:
        tolerance = self._config.sampler.tolerance
        for address, replies in run_to_end(self._pool.probe(self._probe.prompt, self._probe.samplings)):
            if (gap := self._probe.gap(replies)) is None:
                raise OutriderError(NO_LOGPROBS)
            if not gap <= tolerance:
                raise OutriderError(
                    f"{address} does not serve version {version}: its log-probabilities are {gap:.3f} from "
                    f"the trainer's. See that it runs {self._model.base} and applies what it loads; if it is "
                    f"quantised, raise sampler.tolerance from {tolerance:g}"
                )


class _TrainersPool(Pool):
    """Unlike a service's pool, it follows the trainer's device, window and whole weights."""

    def __init__(
        self, model: LanguageModel, precision: Precision, api_key: str | None, vllm: ManagedVllm | None = None
    ) -> None:
        super().__init__(model.base, precision=precision, api_key=api_key)
        self._trained, self._vllm = model, vllm
        self._number_format: Precision = precision

    async def check_usable(self, error: str) -> None:
        if self._vllm:
            await self._vllm.require_alive()
        if all(backend.state == "dead" for backend in self.statuses()):
            raise OutriderError(
                f"no sampler is answering ({error}): start one, and run the same command again"
            )

    async def _build(self, spec: BackendSpec, api_key: str | None) -> tuple[Backend, ModelInfo]:
        if self._vllm:
            return self._vllm, self._vllm.model_info
        return await asyncio.to_thread(self._build_now, spec, api_key)

    def _build_now(self, spec: BackendSpec, api_key: str | None) -> tuple[Backend, ModelInfo]:
        trained = self._trained
        model_info = self._model_info or ModelInfo(trained.base, trained.yarn, trained.format.options)
        if spec.url:
            return build_token_backend(spec, trained.base, self._number_format, api_key, model_info)
        copy = LanguageModel(trained.base, self._number_format, str(trained.device), trained.yarn)
        if trained.is_fully_trained:
            copy.train_fully()
        return _SecondCopy(copy, spec.capacity), model_info


class _SecondCopy(EmbeddedBackend):
    """The embedded engine on a copy of the model, which can also take a whole model's weights."""

    def vet(self, weights: Weights) -> None:
        if not weights.folder:
            super().vet(weights)

    async def load(self, weights: Weights) -> None:
        await super().load(weights)
        if weights.folder:
            await asyncio.to_thread(self.model.load_weights, weights.folder)


_REPLIES, _TOKENS = 8, 4
# A reply's own first tokens are often certain, and certain tokens look the same under every version.
_REQUEST, _OPENING = "Go on.", "Some unrelated words, picked at random:"


class Probe:
    """Confirms that a version reached a server: it samples a few tokens, and the trainer scores the same."""

    def __init__(self, learner: Learner, temperature: float) -> None:
        self._learner, self._temperature, model = learner, temperature, learner.model
        asked = model.format.render([Message(role="user", content=_REQUEST)], ())
        self.prompt = model.format.encode(asked + _OPENING)
        self.samplings = [Sampling(temperature, _TOKENS, seed=seed) for seed in range(_REPLIES)]

    def gap(self, replies: Sequence[Completion]) -> float | None:
        """Return the mean distance from the trainer's log-probabilities, or None if there are none."""
        rows = []
        for reply in replies:
            targets = [
                Target(len(self.prompt) + offset - 1, token, logprob, 0.0, 0.0)
                for offset, (token, logprob) in enumerate(zip(reply.ids, reply.logprobs or (), strict=False))
                if logprob is not None
            ]
            rows += [Row(self.prompt + reply.ids[:-1], targets)] if targets else []
        distances = [
            abs(own - target.sampled_logprob)
            for row, found in zip(rows, self._learner.logprobs(rows, self._temperature), strict=True)
            for own, target in zip(found, row.targets, strict=True)
            if target.sampled_logprob is not None
        ]
        return sum(distances) / len(distances) if distances else None
