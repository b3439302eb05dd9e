"""Train language-model agents for multi-turn work, with rewards that can be checked."""

import os

from outrider.core.environment import Environment, Script
from outrider.core.episode import Episode, Reward
from outrider.core.errors import OutriderError, ToolError
from outrider.core.messages import Message, ToolCall
from outrider.core.task import Task
from outrider.core.tools import Tool, tool

# The hub client reads this when it is first imported.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

__all__ = [
    "Environment",
    "Episode",
    "Message",
    "OutriderError",
    "Reward",
    "Script",
    "Task",
    "Tool",
    "ToolCall",
    "ToolError",
    "tool",
]
