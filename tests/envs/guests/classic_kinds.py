"""Each kind of environment that verifiers had up to 0.3. As a program, it runs verifiers' evaluation."""

import json
import socket
import sys

import verifiers as vf
from datasets import Dataset


def rows(*pairs):
    return Dataset.from_list([{"question": question, "answer": answer} for question, answer in pairs])


def last(completion):
    return (completion[-1].content or "") if completion else ""


def exact(completion, answer):
    return float(last(completion) == answer)


def brief(completion):
    return 1 / (1 + len(last(completion)))


def whole_number(completion, answer):
    return float(int(last(completion)) == int(answer))


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def deposit(amount: int, account: dict) -> str:
    """Pay into the account."""
    account["balance"] += amount
    return f"Balance {account['balance']}."


class Guess(vf.MultiTurnEnv):
    async def env_response(self, messages, state):
        guess = messages[-1].content
        if guess == "break":
            raise vf.InfraError("the game's server is down")
        if guess == "listen":
            with socket.socket() as server:
                server.bind(("0.0.0.0", 0))
        if guess == state["answer"]:
            state["final_env_response"] = [vf.UserMessage(content="Right.")]
            return state["final_env_response"]
        return [vf.UserMessage(content=f"Not {guess}.")]


class Forgetful(Guess):
    async def get_prompt_messages(self, state):
        return (await super().get_prompt_messages(state))[-1:]


class Bank(vf.StatefulToolEnv):
    async def setup_state(self, state):
        state["account"] = {"balance": 0}
        return state

    def update_tool_args(self, tool_name, tool_args, messages, state, **kwargs):
        return tool_args | {"account": state["account"]}


def load_environment():
    def found(state):
        return bool(state["final_env_response"]) / len(state["trajectory"])

    def saved(state):
        return state["account"]["balance"] / 10

    bank = Bank(dataset=rows(("Save ten.", "")), rubric=vf.Rubric([saved]))
    bank.add_tool(deposit, args_to_skip=["account"])
    single = rows(("Say yes.", "yes"), ("Say no.", "no"))
    return vf.EnvGroup(
        [
            vf.SingleTurnEnv(
                dataset=single, system_prompt="Obey.", rubric=vf.Rubric([exact, brief], [1, 0.5])
            ),
            vf.SingleTurnEnv(dataset=rows(("Say a number.", "4")), rubric=vf.Rubric([whole_number])),
            Guess(dataset=rows(("Guess.", "7"), ("Guess on.", "9")), rubric=vf.Rubric([found]), max_turns=4),
            Forgetful(dataset=rows(("Guess blind.", "7")), rubric=vf.Rubric([found]), max_turns=4),
            vf.ToolEnv(dataset=rows(("Add 2 and 3.", "It is 5")), tools=[add], rubric=vf.Rubric([exact])),
            bank,
        ]
    )


if __name__ == "__main__":
    results = load_environment().evaluate_sync(vf.ClientConfig(api_base_url=sys.argv[1]), "scripted")
    print(json.dumps([[output["reward"], output["metrics"]] for output in results["outputs"]]))
