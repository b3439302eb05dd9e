"""Templates with which plain Transformers writes the prompts of training, and reads the model's replies.

Where the model's own template has no tools or no system role, `ChatFormat` rewrites the messages before
applying it. The exported template does the same rewriting first, in Jinja. The options of the training
become its defaults.
"""

import re
from contextlib import suppress
from typing import Any

from jinja2 import TemplateError
from transformers.utils.chat_parsing import parse_response

from outrider.core.errors import OutriderError
from outrider.core.messages import Message, ToolCall
from outrider.core.tools import Tool
from outrider.models.chat.dialect import ANSWER, CALL, QUESTION, TOOL
from outrider.models.chat.replies import CallSyntax, ShippedReader
from outrider.models.chat.template import ChatFormat

_COMPACT_TOOLS = r"""
{#- Tools are listed in the system prompt, calls are lines of text, and results are user messages. -#}
{%- set compact = namespace(listing='Tools:', first={}, messages=messages | list, turns=[]) -%}
{%- for tool in tools or [] -%}
  {%- set function = tool.get('function', tool) -%}
  {%- set names = function.parameters.get('properties', {}) | list -%}
  {%- set compact.first = dict(compact.first, **{function.name: names[:1]}) -%}
  {%- set line -%}
    call {{ function.name }}(
    {%- for name in names -%}
      {{ name }}{{ '' if name in function.parameters.get('required', []) else '=' }}
      {{- '' if loop.last else ', ' }}
    {%- endfor -%}
    ): {{ function.get('description', '').split() | join(' ') }}
  {%- endset -%}
  {%- set compact.listing = compact.listing ~ '\n' ~ line -%}
  {%- for name, schema in function.parameters.get('properties', {}).items() -%}
    {%- set note -%}
      {%- for option in schema.get('anyOf', [schema]) -%}
        {%- if 'enum' in option -%}
          {{ option.enum | tojson ~ ' ' }}
        {%- elif option.get('type', 'string') not in ['string', 'null'] -%}
          {{ option.type ~ ' ' }}
        {%- endif -%}
      {%- endfor -%}
      {{ schema.get('description', '').split() | join(' ') }}
    {%- endset -%}
    {%- set compact.listing = compact.listing ~ ('\n- ' ~ name ~ ': ' ~ note.strip() if note else '') -%}
  {%- endfor -%}
{%- endfor -%}
{%- if tools -%}
  {%- set lead = 1 if messages and messages[0].role == 'system' else 0 -%}
  {%- set listing = {'role': 'system', 'content': compact.listing} -%}
  {%- set compact.messages = compact.messages[:lead] + [listing] + compact.messages[lead:] -%}
{%- endif -%}
{%- for message in compact.messages -%}
  {%- set turn = namespace(role='user' if message.role == 'tool' else message.role, lines=[], extra={}) -%}
  {%- if compact.turns and compact.turns[-1].role == turn.role -%}
    {%- set turn.lines = [compact.turns[-1].content] | select | list -%}
    {%- set turn.extra = compact.turns[-1] -%}
    {%- set compact.turns = compact.turns[:-1] -%}
  {%- endif -%}
  {%- if message.role == 'tool' -%}
    {%- set turn.lines = turn.lines + ['Result:\n' ~ message.content] -%}
  {%- elif message.content -%}
    {%- set turn.lines = turn.lines + [message.content] -%}
  {%- endif -%}
  {%- for tool_call in message.tool_calls or [] -%}
    {%- set function = tool_call.get('function', tool_call) -%}
    {%- set line -%}
      call {{ function.name }}(
      {%- for name, value in function.arguments.items() -%}
        {{ '' if loop.first and [name] == compact.first.get(function.name) else name ~ '=' }}
        {{- value | tojson if value is string else value | string }}{{ '' if loop.last else ', ' }}
      {%- endfor -%}
      )
    {%- endset -%}
    {%- set turn.lines = turn.lines + [line] -%}
  {%- endfor -%}
  {%- if message.reasoning_content -%}
    {%- set turn.extra = {'reasoning_content': message.reasoning_content} -%}
  {%- endif -%}
  {%- set content = turn.lines | join('\n') -%}
  {%- set compact.turns = compact.turns + [dict(turn.extra, role=turn.role, content=content)] -%}
{%- endfor -%}
{%- set messages = compact.turns -%}
{%- set tools = none %}
""".lstrip()

_CALLS_AS_TEXT = r"""
{#- A message's text holds its calls. -#}
{%- set written = namespace(turns=[]) -%}
{%- for message in messages -%}
  {%- set turn = namespace(lines=[message.content] | select | list) -%}
  {%- for tool_call in message.tool_calls or [] -%}
    {%- set function = tool_call.get('function', tool_call) -%}
    {%- set body = {'name': function.name, 'arguments': function.arguments} | tojson -%}
    {%- set turn.lines = turn.lines + ['<tool_call>\n' ~ body ~ '\n</tool_call>'] -%}
  {%- endfor -%}
  {%- set written.turns = written.turns + [dict(message, content=turn.lines | join('\n'), tool_calls=[])] -%}
{%- endfor -%}
{%- set messages = written.turns %}
""".lstrip()

_NO_SYSTEM_ROLE = r"""
{#- The system prompt opens the first message. -#}
{%- set messages = [dict(messages[1], content=messages[0].content ~ '\n\n' ~ messages[1].content)]
  + messages[2:] if messages | length > 1 and messages[0].role == 'system' else messages %}
""".lstrip()


def export_template(format: ChatFormat) -> str:
    """Find, by trying each, the template that renders a conversation exactly as training does."""
    properties = {
        "query": {"type": "string"},
        "k": {"type": "integer", "description": "How\n many."},
        "by": {"anyOf": [{"enum": ["é", "b"]}, {"type": "null"}]},
    }
    tool = Tool("find", "Find\n it.", {"properties": properties, "required": ["query"]}, str)
    call = ToolCall(id="call00000", name="find", arguments={"query": 'a "é"', "k": 2})
    messages = [
        Message(role="system", content="Rules."),
        Message(role="user", content="Question?"),
        Message(role="assistant", tool_calls=(call,)),
        Message(role="tool", content="Found.", tool_call_id=call.id),
    ]
    turns = [message.model_dump(exclude_defaults=True, exclude={"tool_calls"}) for message in messages]
    function = {"name": call.name, "arguments": call.arguments}
    turns[2] |= {"content": "", "tool_calls": [{"id": call.id, "type": "function", "function": function}]}
    tokenizer, schemas, trained = format.tokenizer, [tool.schema()], format.render(messages, [tool])
    owns = [tokenizer.get_chat_template(format.template, tools) for tools in (schemas, None)]
    preludes = "", _NO_SYSTEM_ROLE, _CALLS_AS_TEXT, _COMPACT_TOOLS, _COMPACT_TOOLS + _NO_SYSTEM_ROLE
    defaults = "".join(
        f"{{%- set {name} = {name} if {name} is defined else {value!r} %}}\n"
        for name, value in format.options.items()
    )
    for template in (defaults + prelude + own for prelude in preludes for own in owns):
        with suppress(TemplateError, TypeError):
            rendered = tokenizer.apply_chat_template(
                turns, tools=[*schemas], chat_template=template, add_generation_prompt=True, tokenize=False
            )
            if rendered == trained:
                return template
    raise OutriderError(
        "no chat template reproduces this model's prompts: use the run's `adapter` with outrider"
    )


def response_template(format: ChatFormat) -> dict[str, Any] | None:
    """Find one with which `parse_response` reads replies back. Compact calls stay in the content."""
    reader, prompt = format._reader, format.render([QUESTION], [TOOL])
    if isinstance(reader, ShippedReader):
        return reader.template
    marks = [
        reader.thoughts.headers if reader.thoughts else "",
        reader.syntax.wrapper if reader.syntax else "",
    ]
    content = {"repeats": True, "join": "", "close_pattern": "|".join(filter(None, marks)) or "(?!)"}
    fields: dict[str, Any] = {"content": content}
    if thoughts := reader.thoughts:
        fields["reasoning_content"] = {"open_pattern": thoughts.start, "close": thoughts.close}
    template = {"start_anchor": "unused", "fields": fields}
    wanted = [(call.name, call.arguments) for call in CALL.tool_calls]
    for calls in _call_fields(reader.syntax) if reader.syntax else [None]:
        fields |= {"tool_calls": calls} if calls else {}
        with suppress(ValueError, KeyError, TypeError):
            said, called = (
                parse_response(
                    format.decode(format.write(prompt, reply, [TOOL])[1][:-1]),
                    template,
                    prefix="",
                    tools=[TOOL.schema()],
                )
                for reply in (ANSWER, CALL)
            )
            found = [each["function"] for each in called.get("tool_calls", ())]
            is_read = not calls or [(each["name"], each["arguments"]) for each in found] == wanted
            if is_read and said["content"] == ANSWER.content:
                return template
    return None


def _call_fields(syntax: CallSyntax) -> list[dict[str, Any]]:
    start = syntax.start.replace("TOOL_NAMES", r"[\w.-]+")
    following = re.sub(r"\?P<\w+>", "?:", start)
    field = {"open_pattern": start, "close_pattern": syntax.close or f"(?={following})", "repeats": True}

    def reading(name: str, arguments: str, **more: Any) -> dict[str, Any]:
        transform = {"type": "function", "function": {"name": name, "arguments": arguments}}
        return field | syntax.body | {"transform": transform} | more

    bare = {"open_pattern": r'(?:<\|python_tag\|>)?(?=\{\s*"(?:name|type)":)', "close_pattern": "(?!)"}
    return [
        reading("{name}", "{content}"),
        reading("{content.name}", "{content.arguments}"),
        reading("{name}", "{arguments}", transform_each=True, repeats=False),
        reading("{content.name}", "{content.parameters}", **bare),
    ]
