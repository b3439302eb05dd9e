"""OpenEnv apps: a game with typed actions and a list of tasks, and a shop with MCP tools.

As a program, it plays actions with OpenEnv's own client and harness, and prints the rewards.
"""

import json
import os
import sys
from typing import Literal

from fastmcp import FastMCP
from fastmcp.exceptions import ToolError
from openenv.core.env_server.http_server import create_app
from openenv.core.env_server.interfaces import Environment
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from openenv.core.env_server.types import Action, Observation, State


class Move(Action):
    """Walk along the line."""

    direction: Literal["left", "right"]
    steps: int = 1


class Place(Observation):
    position: int
    goal: int


class Walk(Environment):
    """Its position is the class's, so two sessions in one process would spoil each other."""

    position, state = 0, State()

    def list_splits(self):
        return ["train", "test"]

    def num_tasks(self, split):
        return {"train": 10, "test": 3}[split]

    def reset(self, split="train", index=0):
        Walk.position, self.goal = 0, index + (2 if split == "test" else 5)
        return Place(position=0, goal=self.goal, metadata={"secret": "go right"})

    def step(self, action):
        if action.steps == 13:
            raise RuntimeError("the simulator is down")
        if action.steps == 14:
            return Place(position="lost", goal=self.goal)
        if action.steps == 15:
            os._exit(1)
        Walk.position += action.steps * (1 if action.direction == "right" else -1)
        done = Walk.position == self.goal
        return Place(position=Walk.position, goal=self.goal, done=done, reward=1.0 if done else -0.25)


class Shop(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        tools = FastMCP("shop")

        @tools.tool
        def buy(count: int) -> str:
            """Buy apples."""
            if count < 0:
                raise ToolError("You can't sell.")
            self.apples += 6 // count
            return f"You have {self.apples}."

        super().__init__(tools)

    def reset(self, seed=0, **kwargs):
        self.apples = 0
        return Observation(metadata={"task": f"Shop {seed}"})

    async def step_async(self, action, **kwargs):
        observation = await super().step_async(action, **kwargs)
        if isinstance(action, CallToolAction):
            observation.reward = self.apples / 10
        return observation

    def _step_impl(self, action, **kwargs):
        raise NotImplementedError


app = create_app(Walk, Move, Place, env_name="walk")
shop = create_app(Shop, CallToolAction, CallToolObservation, max_concurrent_envs=4)

if __name__ == "__main__":
    import socket
    import threading

    import uvicorn
    from openenv import GenericEnvClient
    from openenv.core.env_server.mcp_types import Tool
    from openenv.core.harness import StepEnvSessionAdapter

    def serve(served):
        listener = socket.create_server(("127.0.0.1", 0))
        server = uvicorn.Server(uvicorn.Config(served, log_level="error"))
        threading.Thread(target=server.run, args=[[listener]], daemon=True).start()
        return f"http://127.0.0.1:{listener.getsockname()[1]}"

    urls, rewards = {"app": serve(app), "shop": serve(shop)}, []
    for name, reset, actions in json.loads(sys.argv[1]):
        session = StepEnvSessionAdapter(
            GenericEnvClient(base_url=urls[name]),
            tool_specs=[Tool(name="act", description="", input_schema={})],
            action_builder=lambda _, arguments: arguments,
            initial_messages_builder=lambda *_: [],
            reset_kwargs=reset,
        )
        for action in actions:
            session.call_tool("act", action)
        rewards.append(session.verify([]).env_reward)
        session.close()
    print(json.dumps({"rewards": rewards, "url": urls["app"]}), flush=True)
    sys.stdin.read()
