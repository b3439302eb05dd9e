"""Gets one episode's replies from any kind of policy, through the recorder if it has tokens."""

from collections.abc import Sequence
from dataclasses import replace

from outrider.core.digest import derive_seed
from outrider.core.environment import Environment, Script
from outrider.core.episode import Episode, Stop
from outrider.core.errors import ContextFullError, PolicyError, explain
from outrider.core.messages import Message, with_call_ids
from outrider.core.tools import Tool
from outrider.policies.policy import ChatPolicy, Completion, Policy, Reply, Sampling, TokenPolicy
from outrider.policies.scripted import Demonstrator
from outrider.rollouts.limits import Limits
from outrider.rollouts.recorder import Recorder
from outrider.rollouts.worker import EpisodeWorker


class Speaker:
    """Adds each reply, with its tokens and their cost, to the episode."""

    def __init__(
        self,
        policy: Policy,
        environment: Environment,
        tools: Sequence[Tool],
        episode: Episode,
        worker: EpisodeWorker,
        limits: Limits,
        temperature: float,
    ) -> None:
        self._policy, self._environment, self._tools = policy, environment, tools
        self._episode, self._worker = episode, worker
        self._window = min(limits.max_context_tokens, policy.window or limits.max_context_tokens)
        self._sampling = Sampling(temperature, limits.max_reply_tokens, limits.stop)
        self._script: Script | None = None
        self._recorder = (
            Recorder(policy.format, tools, self._window, episode.spans) if policy.format else None
        )

    async def speak(self, view: Sequence[Message], forced_start: str | None) -> tuple[Message, Stop | None]:
        """Return the next message, and the limit that cut it off, if one did."""
        episode = self._episode
        prompt = self._recorder.prompt(view, forced_start or "") if self._recorder else []
        completion: Completion | None
        if isinstance(self._policy, TokenPolicy):
            reply, completion = await self._generate(self._policy, prompt)
        else:
            reply = await self._chat(view, self._sampling, must_answer=forced_start is not None)
            completion = self._transcribe(view, reply.message, len(prompt), forced_start)
        message = with_call_ids(reply.message, episode.turns)
        if self._recorder and completion:
            self._recorder.record(completion, message)
        episode.messages.append(message)
        episode.turns += 1
        episode.prompt_tokens += len(prompt) or reply.prompt_tokens
        episode.completion_tokens += len(completion.ids) if completion else reply.completion_tokens
        if not reply.cut_off:
            return message, None
        window_full = completion is not None and len(prompt) + len(completion.ids) >= self._window
        return message, Stop.CONTEXT_LIMIT if window_full else Stop.REPLY_LIMIT

    async def _generate(self, policy: TokenPolicy, prompt: list[int]) -> tuple[Reply, Completion]:
        assert self._recorder is not None
        sampling, episode = self._sampling, self._episode
        seed = derive_seed(self._environment.rollout.seed, episode.sample, episode.turns)
        default = self._environment.max_reply_tokens + policy.format.reply_allowance
        longest = min(sampling.max_tokens or default, self._window - len(prompt))
        try:
            completion = await policy.generate(prompt, replace(sampling, max_tokens=longest, seed=seed))
        except ContextFullError:
            raise
        except Exception as error:
            raise PolicyError(explain(error)) from error
        message = self._recorder.read(completion, sampling.stop)
        return Reply(message, cut_off=completion.finish == "length"), completion

    async def _chat(self, view: Sequence[Message], sampling: Sampling, must_answer: bool) -> Reply:
        if isinstance(self._policy, ChatPolicy):
            try:
                return await self._policy.chat(view, self._tools, sampling, must_answer=must_answer)
            except ContextFullError:
                raise
            except Exception as error:
                raise PolicyError(explain(error)) from error
        observation = self._episode.messages[-1].content if self._script else None
        self._script = self._script or await self._worker.call(self._environment.demonstrate)
        if self._script is None:
            raise PolicyError("the environment has no demonstration for this task")
        reply: Reply = await self._worker.call(Demonstrator.advance, self._script, observation)
        return reply

    def _transcribe(
        self, view: Sequence[Message], message: Message, prompt_length: int, forced_start: str | None
    ) -> Completion | None:
        """Return the tokens that would have said a scripted message."""
        if self._policy.format is None:
            return None
        if forced_start:
            rest = self._policy.format.escape(message.content.removeprefix(forced_start))
            ids = [*self._policy.format.encode(rest), self._policy.format.end_id]
        else:
            ids = self._policy.format.write_reply(view, message, self._tools)
        if prompt_length + len(ids) > self._window:
            raise ContextFullError
        return Completion(ids, None, "end")
