"""The one agent loop. Training, evaluation, demonstrations and `ask` all play their episodes here."""

from collections.abc import Sequence

from outrider.core.environment import Environment, TimeLimits
from outrider.core.episode import Episode, Reward, Stop
from outrider.core.errors import ContextFullError, OutriderError, PolicyError
from outrider.core.messages import Message
from outrider.inference.policy import Policy
from outrider.rollouts.clock import EpisodeClock
from outrider.rollouts.context import Context
from outrider.rollouts.conversation import Conversation, Move
from outrider.rollouts.likelihood import PolicyLikelihood
from outrider.rollouts.limits import Limits
from outrider.rollouts.session import EnvironmentSession
from outrider.rollouts.state_groups import StateGroups
from outrider.rollouts.threads import DeadlineError

_GIVE_A_JUDGE = "give --judge MODEL and --judge-url URL, or in Python judge=Endpoint(model, url)"


async def run_episode(
    environment: Environment,
    policy: Policy,
    limits: Limits,
    temperature: float,
    *,
    scored: bool = True,
    clock: EpisodeClock | None = None,
) -> Episode:
    """Play the environment's task to a named stop. A failure is recorded in the episode, never raised."""
    clock = clock or EpisodeClock()
    loop = _Loop(environment, policy, limits, temperature, clock)
    episode, deadline = loop.episode, clock.start(limits.episode_timeout)
    blame = Stop.ENVIRONMENT_ERROR
    try:
        async with deadline:
            require_oracle(type(environment), limits)
            if scored:
                require_logprobs(environment, policy)
            await loop.session.traced_hook("setup", environment.setup)
            await clock.enter("run")
            episode.stop = await loop.converse()
            blame = Stop.SCORE_ERROR
            if scored:
                await clock.enter("score")
                episode.reward = await loop.score()
    except Exception as error:
        if deadline.expired():
            waiting = ", while waiting for the model" if _ended_at_model(episode) else ""
            episode.stop, episode.error = (
                Stop.TIME_LIMIT,
                f"not done in {limits.episode_timeout:g} s{waiting}",
            )
        elif blame is Stop.SCORE_ERROR or not isinstance(error, DeadlineError | PolicyError):
            episode.stop, episode.error = blame, loop.describe(error)
        else:
            episode.stop = Stop.POLICY_ERROR if isinstance(error, PolicyError) else Stop.TOOL_TIMEOUT
            episode.error = str(error)
    finally:
        clock.is_ending = True
        await loop.clean_up()
    episode.seconds = clock.seconds
    return episode


def model_failed(episode: Episode) -> bool:
    """Say whether the policy is why an episode has no score: it gave an error, or no reply in time."""
    return episode.stop is Stop.POLICY_ERROR or (episode.stop is Stop.TIME_LIMIT and _ended_at_model(episode))


def _ended_at_model(episode: Episode) -> bool:
    return bool(episode.trace) and episode.trace[-1].kind == "model"


class _Loop:
    def __init__(
        self,
        environment: Environment,
        policy: Policy,
        limits: Limits,
        temperature: float,
        clock: EpisodeClock,
    ) -> None:
        task = environment.task
        self.episode = Episode(
            task_id=task.id, sample=environment.rollout.sample, topic=task.topic, cluster=task.cluster
        )
        self._environment, self._policy, self._limits = environment, policy, limits
        self._temperature, self._clock = temperature, clock
        if limits.max_turns:
            # Its prompt and its reward may depend on the limit.
            vars(environment)["max_turns"] = limits.max_turns
        vars(environment)["time_limits"] = TimeLimits(limits.tool_timeout, limits.episode_timeout)
        self.session = EnvironmentSession(environment, self.episode, limits, clock)
        self._groups = StateGroups(self.session)

    def describe(self, error: Exception) -> str:
        is_on_none = isinstance(error, AttributeError) and error.obj is None
        asks_judge = getattr(error, "name", "") in ("holds", "explain", "chat")
        if is_on_none and self._environment.judge is None and asks_judge:
            return f"{type(self._environment).__name__} asks a judge, and has none: {_GIVE_A_JUDGE}"
        return str(error) if isinstance(error, DeadlineError) else self._clock.describe(error)

    async def converse(self) -> Stop:
        environment, episode, session, limits = self._environment, self.episode, self.session, self._limits
        session.tools = {tool.name: tool for tool in await session.hook(environment.list_tools)}
        tools = [*session.tools.values()]
        conversation = Conversation(
            self._policy, environment, tools, episode, session.thread, limits, self._temperature
        )
        context = self._context(conversation)
        episode.messages += _opening(environment)
        while True:
            out_of_turns = episode.turns >= (limits.max_turns or environment.max_turns)
            if out_of_turns and environment.answer_prefix is None:
                return Stop.TURN_LIMIT
            forced_start = environment.answer_prefix if out_of_turns else None
            try:
                moves = await self._propose(conversation, context, forced_start)
            except ContextFullError:
                return Stop.CONTEXT_LIMIT
            if stop := await self._advance(conversation, moves):
                return stop

    async def score(self) -> Reward:
        policy, tools = self._policy, [*self.session.tools.values()]
        if self._environment.needs_logprobs and policy.gives_logprobs and policy.format:
            vars(self._environment)["logprobs"] = PolicyLikelihood(policy, policy.format, tools)
        reward = _checked(await self.session.traced_hook("score", self._environment.score, self.episode))
        metrics = self._groups.metrics()
        return reward.model_copy(update={"metrics": metrics | reward.metrics}) if metrics else reward

    async def clean_up(self) -> None:
        try:
            await self.session.hook(self._environment.teardown)
        except Exception as error:
            if self.episode.error is None:
                self.episode.stop, self.episode.reward = Stop.ENVIRONMENT_ERROR, None
                self.episode.error = self.describe(error)
        finally:
            self.session.thread.close()

    def _context(self, conversation: Conversation) -> Context | None:
        policy, method = self._policy, self._limits.context
        # A script with no tokens has no context to fill.
        has_context = not policy.needs_whole_history and (policy.format or not policy.is_demonstration)
        if method == "stop" or not has_context:
            return None
        return Context(conversation, self.session, summarises=method == "summary")

    async def _propose(
        self, conversation: Conversation, context: Context | None, start: str | None
    ) -> list[Move]:
        # A demonstration has one reply to give.
        count = 1 if self._policy.is_demonstration else self._limits.candidates
        history = await self._view()
        view = await context.fit(history) if context else history
        while True:
            try:
                with self.session.traced("model"):
                    return await conversation.propose(view, start, count)
            except ContextFullError:
                # An endpoint's window may be less than the limit, and its prompts' sizes are estimates.
                if not context or self._policy.format:
                    raise
                view = await context.narrow()

    async def _view(self) -> Sequence[Message]:
        messages = self.episode.messages
        if (state := await self.session.hook(self._environment.describe_state)) is not None:
            instructions = [message for message in messages[:1] if message.role == "system"]
            messages = [*instructions, Message(role="user", content=state)]
        view: Sequence[Message] = await self.session.hook(self._environment.rewrite_history, tuple(messages))
        return view

    async def _advance(self, conversation: Conversation, moves: list[Move]) -> Stop | None:
        stop = None
        if len(moves) > 1:
            moves, stop = await self._groups.play_best(moves)
        conversation.keep(moves)
        self._clock.observe(moves[-1].message)
        return stop if len(moves) > 1 else await self.session.play(moves[0])


def _opening(environment: Environment) -> list[Message]:
    prompt = environment.task.prompt
    messages = [Message(role="user", content=prompt)] if isinstance(prompt, str) else list(prompt)
    if not environment.instructions:
        return messages
    own = [messages.pop(0).content] if messages and messages[0].role == "system" else []
    return [Message(role="system", content="\n\n".join([environment.instructions, *own])), *messages]


def _checked(reward: object) -> Reward:
    if not isinstance(reward, Reward):
        raise TypeError(f"score returned {reward!r}: return a Reward")
    if not reward.is_finite:
        raise ValueError(f"the reward is not finite: {reward!r}")
    return reward


_ORACLE_HOOKS = ("score_move", "save_state", "restore_state")


def missing_oracle_hooks(cls: type[Environment]) -> list[str]:
    return [name for name in _ORACLE_HOOKS if getattr(cls, name) is getattr(Environment, name)]


def require_oracle(cls: type[Environment], limits: Limits) -> None:
    if limits.candidates > 1 and (missing := missing_oracle_hooks(cls)):
        raise OutriderError(
            f"process rewards (candidates={limits.candidates}) need an oracle, and {cls.__name__} has no "
            f"{', '.join(missing)}: write {'them' if missing[1:] else 'it'}, or use one candidate"
        )


def require_logprobs(environment: Environment, policy: Policy) -> None:
    if environment.needs_logprobs and not (policy.gives_logprobs or policy.is_demonstration):
        raise OutriderError(
            f"the score of {type(environment).__name__} needs the model's log-probabilities of given text, "
            f"and {policy.name} has none: run the model in this process, or turn off the option that asks"
        )
