"""State groups: several replies to one state, each scored by the environment's oracle. A best one stands."""

import copy
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from outrider.core.digest import derive_seed
from outrider.core.episode import Episode, Stop
from outrider.rollouts.conversation import Move
from outrider.rollouts.session import EnvironmentSession


@dataclass(frozen=True)
class _Trial:
    """A move that was played and taken back, with all that is needed to go on from it."""

    episode: Episode
    state: object
    stop: Stop | None
    reward: float | None


class StateGroups:
    def __init__(self, session: EnvironmentSession) -> None:
        self._session = session
        self._rewards: list[float | None] = []

    async def play_best(self, moves: Sequence[Move]) -> tuple[list[Move], Stop | None]:
        """Return the moves with their rewards, the one that stands last, and the stop that it led to."""
        session, environment, episode = self._session, self._session.environment, self._session.episode
        with session.traced("score", "moves"):
            trials = await self._try_each(moves)
            rewards = [trial.reward for trial in trials]
            best = max((reward for reward in rewards if reward is not None), default=None)
            dice = random.Random(derive_seed("tie", environment.rollout.seed, episode.sample, episode.turns))
            chosen = dice.choice([place for place, reward in enumerate(rewards) if reward == best])
            order = sorted(range(len(moves)), key=lambda place: place == chosen)
            # Restored, not played again: a simulated user might not say the same twice.
            await session.hook(environment.restore_state, trials[chosen].state)
            environment.note_change(rewards=[rewards[place] for place in order])
        played = trials[chosen].episode
        episode.messages, episode.calls = played.messages, played.calls
        episode.answer, episode.turns = played.answer, played.turns
        episode.trace += played.trace
        self._rewards += rewards
        return [moves[place]._replace(reward=rewards[place]) for place in order], trials[chosen].stop

    def metrics(self) -> dict[str, float]:
        """Describe every candidate so far: the mean reward, and the share that the oracle could not score."""
        if not self._rewards:
            return {}
        scored = [reward for reward in self._rewards if reward is not None]
        unscored = {"unscored_moves": 1 - len(scored) / len(self._rewards)}
        return unscored | ({"move_reward": fmean(scored)} if scored else {})

    async def _try_each(self, moves: Sequence[Move]) -> list[_Trial]:
        before = await self._session.hook(self._session.environment.save_state)
        keys = [(move.message.model_dump_json(), move.cut_by) for move in moves]
        distinct = dict(zip(keys, moves, strict=True))
        trials = {key: await self._try(move, before) for key, move in distinct.items()}
        return [trials[key] for key in keys]

    async def _try(self, move: Move, before: object) -> _Trial:
        session, environment, real = (
            copy.copy(self._session),
            self._session.environment,
            self._session.episode,
        )
        own = {"messages": list(real.messages), "calls": list(real.calls), "trace": []}
        session.episode = real.model_copy(update=own)
        await session.hook(environment.restore_state, before)
        stop = await session.play(move)
        session.episode.stop = stop or real.stop
        after = await session.hook(environment.save_state)
        reward = await session.hook(environment.score_move, session.episode, before)
        environment._ended, environment._changes = False, ()
        if reward is not None and not (isinstance(reward, int | float) and math.isfinite(reward)):
            raise TypeError(f"score_move returned {reward!r}: return a finite number, or None")
        return _Trial(session.episode, after, stop, None if reward is None else float(reward))
