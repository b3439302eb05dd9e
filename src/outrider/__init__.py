"""Train language-model agents for multi-turn work, with rewards that can be checked."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from outrider.core.answer import Answer, Citation
    from outrider.core.environment import Environment, Grammar, Script
    from outrider.core.episode import Episode, Reward
    from outrider.core.errors import OutriderError, ToolError
    from outrider.core.judge import Judge, JudgeError
    from outrider.core.messages import Message, ToolCall
    from outrider.core.rubric import Criterion, Rubric
    from outrider.core.task import Task
    from outrider.core.tools import Tool, tool
    from outrider.evaluation.audit import audit
    from outrider.evaluation.compare import compare
    from outrider.evaluation.diagnoses import diagnose
    from outrider.evaluation.evaluate import evaluate
    from outrider.evaluation.rescore import rescore
    from outrider.inference.endpoint import Endpoint
    from outrider.inference.scripted import ScriptedPolicy
    from outrider.rollouts.tracing import send_traces
    from outrider.runs.episodes import read_episodes
    from outrider.runs.export import export_episodes
    from outrider.search.ask import Agent, ask
    from outrider.search.learn import learn
    from outrider.training.export import export
    from outrider.training.sft import sft
    from outrider.training.train import train

__all__ = [
    "Agent",
    "Answer",
    "Citation",
    "Criterion",
    "Endpoint",
    "Environment",
    "Episode",
    "Grammar",
    "Judge",
    "JudgeError",
    "Message",
    "OutriderError",
    "Reward",
    "Rubric",
    "Script",
    "ScriptedPolicy",
    "Task",
    "Tool",
    "ToolCall",
    "ToolError",
    "ask",
    "audit",
    "compare",
    "diagnose",
    "evaluate",
    "export",
    "export_episodes",
    "learn",
    "read_episodes",
    "rescore",
    "send_traces",
    "sft",
    "tool",
    "train",
]

# Loaded on first use, so that `import outrider` and `--help` need neither torch nor Pydantic.
_MODULES = {
    "core.answer": "Answer Citation",
    "core.environment": "Environment Grammar Script",
    "core.episode": "Episode Reward",
    "core.errors": "OutriderError ToolError",
    "core.judge": "Judge JudgeError",
    "core.messages": "Message ToolCall",
    "core.rubric": "Criterion Rubric",
    "core.task": "Task",
    "core.tools": "Tool tool",
    "evaluation.audit": "audit",
    "evaluation.compare": "compare",
    "evaluation.diagnoses": "diagnose",
    "evaluation.evaluate": "evaluate",
    "evaluation.rescore": "rescore",
    "inference.endpoint": "Endpoint",
    "inference.scripted": "ScriptedPolicy",
    "rollouts.tracing": "send_traces",
    "runs.episodes": "read_episodes",
    "runs.export": "export_episodes",
    "search.ask": "Agent ask",
    "search.learn": "learn",
    "training.export": "export",
    "training.sft": "sft",
    "training.train": "train",
}
# Those that may run a model. The libraries' defaults have to be set before their modules import PyTorch.
_ENTRY_POINTS = {"Agent", "ask", "audit", "evaluate", "export", "learn", "rescore", "sft", "train"}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'outrider' has no attribute {name!r}")
        if name in _ENTRY_POINTS:
            import_module("outrider.process").set_library_defaults()
        return getattr(import_module(f"outrider.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
