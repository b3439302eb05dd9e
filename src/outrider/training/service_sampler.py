"""A training's episodes from a rollout service, which is sent each new adapter first."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from outrider.core.episode import Episode
from outrider.core.errors import OutriderError
from outrider.core.task import Task
from outrider.service import Client, ServiceError
from outrider.service.schema import LimitsRequest, ListedEnvironment
from outrider.training.config import TrainConfig
from outrider.training.learner import Learner
from outrider.training.sampler import Sampler


class ServiceSampler(Sampler):
    def __init__(
        self, client: Client, environment: ListedEnvironment, learner: Learner, config: TrainConfig
    ) -> None:
        super().__init__(learner, config)
        self.has_demonstration = environment.has_demonstration
        self._client, self._name = client, environment.name
        self._jobs: set[str] = set()

    def demonstrate(self, tasks: Sequence[Task]) -> list[Episode]:
        played = {episode.task_id: episode for episode in self._play(tasks, 0.0, demonstrate=True)}
        return [played[task.id] for task in tasks]

    def sample(
        self,
        split: str,
        tasks: Sequence[Task],
        samples: int,
        temperature: float,
        step: int | None,
        on_episode: Callable[[Episode], object],
    ) -> None:
        oldest = self._published or 0
        with closing(self._play(tasks, temperature, split=split, samples=samples, step=step)) as episodes:
            for episode in episodes:
                ours = set(range(oldest, self._model.version + 1))
                if other := {span.version for span in episode.spans if span.sampled} - ours:
                    raise OutriderError(
                        f"the service sampled version {other.pop()}, not {self._published}: "
                        "give each trainer a service of its own"
                    )
                on_episode(episode)

    def interrupt(self) -> None:
        for job in self._jobs.copy():
            with suppress(ServiceError):
                self._client.cancel(job)

    def _send(self, version: int) -> None:
        with TemporaryDirectory() as folder:
            self._learner.save_weights(Path(folder))
            self._client.publish(version, folder)
        self._client.resume()

    def _play(self, tasks: Sequence[Task], temperature: float, **fields: Any) -> Generator[Episode]:
        limits = self._config.limits
        job = self._client.submit(
            self._name,
            task_ids=[task.id for task in tasks],
            sampling={"temperature": temperature, "max_tokens": limits.max_reply_tokens, "stop": limits.stop},
            limits=limits.model_dump(include=set(LimitsRequest.model_fields), exclude_unset=True),
            seed=self._config.seed,
            **fields,
        )
        self._jobs.add(job)
        try:
            for episode in self._client.episodes(job):
                yield Episode.model_construct(
                    **{name: getattr(episode, name) for name in Episode.model_fields}
                )
            if self._client.status(job).status == "cancelled":
                raise OutriderError(f"someone cancelled job {job}: run the same command again")
        except ServiceError:
            raise  # Purging would only wait for the same service again.
        except BaseException:
            with suppress(ServiceError):
                self._client.cancel(job, purge=True)
            raise
        finally:
            self._jobs.discard(job)
        # The run keeps the episodes.
        self._client.cancel(job, purge=True)
