"""One tool loop on each SDK's interface, written as its users would. They know nothing of outrider.

Each takes an SDK's client, a question, and a function to offer with the schema of its arguments. It returns
the answer.
"""

import json

SYSTEM = "Be brief."


def on_chat(client, question, function, schema, *, turns=3, tokens=512, stream=False):
    tools = [{"type": "function", "function": {"name": function.__name__, "parameters": schema}}]
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
    for _ in range(turns):
        request = {"model": "any", "messages": messages, "tools": tools, "max_tokens": tokens}
        if stream:
            with client.chat.completions.stream(**request) as events:
                reply = events.get_final_completion().choices[0].message
        else:
            reply = client.chat.completions.create(**request).choices[0].message
        if not reply.tool_calls:
            return reply.content
        messages.append({"role": "assistant", "content": reply.content, "tool_calls": reply.tool_calls})
        for call in reply.tool_calls:
            result = function(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return None


def on_responses(client, question, function, schema, *, turns=3, tokens=512, stream=False, memory="items"):
    """It carries its history as whole `items`, as `references` to them, or by the `previous` response."""
    tools = [{"type": "function", "name": function.__name__, "parameters": schema}]
    state = {"input": [{"role": "user", "content": question}], "store": memory != "items"}
    for _ in range(turns):
        request = {"model": "any", "instructions": SYSTEM, "tools": tools, "max_output_tokens": tokens}
        if stream:
            with client.responses.stream(**request, **state) as events:
                reply = events.get_final_response()
        else:
            reply = client.responses.create(**request, **state)
        if not (calls := [item for item in reply.output if item.type == "function_call"]):
            return reply.output_text
        if memory == "previous":
            state = {"previous_response_id": reply.id, "input": []}
        else:
            state["input"] += reply.output if memory == "items" else [{"id": it.id} for it in reply.output]
        for call in calls:
            result = function(**json.loads(call.arguments))
            state["input"].append({"type": "function_call_output", "call_id": call.call_id, "output": result})
    return None


def on_messages(client, question, function, schema, *, turns=3, tokens=512, stream=False):
    tools = [{"name": function.__name__, "input_schema": schema}]
    messages = [{"role": "user", "content": question}]
    for _ in range(turns):
        request = {"model": "any", "system": SYSTEM, "messages": messages, "tools": tools}
        if stream:
            with client.messages.stream(**request, max_tokens=tokens) as events:
                reply = events.get_final_message()
        else:
            reply = client.messages.create(**request, max_tokens=tokens)
        if not (uses := [block for block in reply.content if block.type == "tool_use"]):
            return reply.content[0].text
        results = [
            {"type": "tool_result", "tool_use_id": use.id, "content": function(**use.input)} for use in uses
        ]
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    return None
