"""Bodies with wrong values anywhere, and replies that are jumbles of markup."""

import json
from contextlib import nullcontext

import pytest
import trio
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from hypothesis import given
from hypothesis import strategies as st
from openai.types import Completion, ErrorObject
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic_core import from_json

from cake.api import calls
from tests.api.clients import valid
from tests.api.test_http import CHAT, COMPLETIONS, MESSAGES, RESPONSES, body, with_schema
from tests.scripted import FAMILIES, Scripted, ScriptedTokens, Stage
from tests.text.test_reader import SCHEMA, replies

ANSWERS = {CHAT: ChatCompletion, COMPLETIONS: Completion, RESPONSES: Response, MESSAGES: Message}
EVENTS = {
    CHAT: ChatCompletionChunk,
    RESPONSES: ResponseStreamEvent,
    MESSAGES: RawMessageStreamEvent,
}
WRONG = [None, True, -1, 0, 10**30, 1e308, float("nan"), "", '\0\n"', "cake1:é", "\ud800", "#"]
WRONG += [[], [[]], [{}], ["a", 1], {}, {"": {}}, {"$ref": "#"}, {"type": "text"}, "tool"]


class Parrot(Scripted):
    """It always says `reply`, whatever the grammar."""

    def generate(self, request):
        return nullcontext(ScriptedTokens(request, [*self.steps(self.reply), None]))


def ask(scripted, name, path, given, reply="Yes."):
    model, events = Parrot(name, scripted[name].prompts), []
    model.reply = [reply]

    async def emit(event):
        events.append(json.loads(json.dumps(event)))

    async def call():
        return await calls.call(Stage({name: model}), path, json.dumps(given), emit=emit)

    return trio.run(call), events


def full_body(path):
    """With a schema wherever one can go, and a call and its result."""
    text = {"anyOf": [{"$ref": "#/$defs/a"}, {"enum": ["b", 1]}, {"type": ["string", "null"]}]}
    schema = {"properties": {"a": text}, "required": ["a"], "$defs": {"a": {"const": "x"}}}
    call, tool = {"name": "f", "arguments": "{}"}, {"name": "f", "parameters": schema}
    user = {"role": "user", "content": [{"type": "text", "text": "hi"}]}
    use = {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": "r"}
    own = {
        CHAT: {
            "messages": [
                user,
                {"role": "assistant", "tool_calls": [{"id": "1", "function": call}]},
                {"role": "tool", "tool_call_id": "1", "content": "r"},
            ],
            "tools": [{"function": tool}],
            "tool_choice": "required",
            "logprobs": True,
            **with_schema(schema),
        },
        RESPONSES: {
            "input": [user, {"type": "function_call"} | call, {"type": "function_call_output"}],
            "tools": [{"type": "function", "strict": True} | tool],
            "text": {"format": {"type": "json_schema", "schema": schema}},
        },
        MESSAGES: {
            "messages": [
                user,
                {"role": "assistant", "content": [{"type": "thinking", "signature": ""}, use]},
                {"role": "user", "content": [result]},
            ],
            "tools": [tool],
            "tool_choice": {"type": "any"},
            "thinking": {"type": "enabled", "budget_tokens": 9},
        },
        COMPLETIONS: {"prompt": [[1], "a"], "stop": ["a"], "logit_bias": {"1": 1}, "seed": 1},
    }
    return json.loads(json.dumps(body(path, **own[path])))


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@pytest.mark.parametrize("path", ANSWERS)
@given(name=st.sampled_from(list(FAMILIES)), data=st.data())
def test_a_body_gets_an_answer_or_its_dialects_refusal(scripted, path, name, data):
    given, shape = full_body(path) | {"model": name}, calls.PATHS[path]
    fields = [(given, key) for key in shape.model_fields if key not in ("model", "stream")]
    spots = st.sampled_from([*places(given), *fields])
    for holder, key in data.draw(st.lists(spots, min_size=1, max_size=2)):
        holder[key] = data.draw(st.sampled_from(WRONG))
    result, _ = ask(scripted, name, path, given)
    assert result.status in (200, 400, 404)
    if result.status == 200:
        assert result.body["id"].endswith(result.id)
    elif path == MESSAGES:
        valid(ErrorResponse, result.body)
    else:
        valid(ErrorObject, result.body["error"])


@pytest.mark.parametrize("path", EVENTS)
@given(reply=replies(), most=st.integers(1, 900))
def test_any_reply_cut_off_anywhere_has_the_sdks_types(scripted, path, reply, most):
    name, text = reply
    tools = [{"name": tool, "parameters": SCHEMA} for tool in ("edit", "now")]
    own = {
        CHAT: {"tools": [{"function": tool} for tool in tools], "logprobs": True},
        RESPONSES: {"tools": [{"type": "function"} | tool for tool in tools]},
        MESSAGES: {"tools": tools, "thinking": {"type": "adaptive"}},
    }[path]
    limit = "max_output_tokens" if path == RESPONSES else "max_tokens"
    given = body(path, model=name, **own) | {limit: most}
    valid(ANSWERS[path], ask(scripted, name, path, given, text)[0].body)
    arguments = {}
    for event in ask(scripted, name, path, given | {"stream": True}, text)[1]:
        valid(EVENTS[path], event)
        if path == MESSAGES and (piece := event.get("delta", {}).get("partial_json")):
            arguments[event["index"]] = so_far = arguments.get(event["index"], "") + piece
            assert isinstance(from_json(so_far, allow_partial=True), dict)  # as its SDK does
