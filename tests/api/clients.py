"""The three chat dialects through their own SDKs, with every response and event validated."""

import json
from functools import cache
from typing import NamedTuple

import anthropic
import openai
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

_adapter = cache(TypeAdapter)


@cache
def sdks(url):
    options = {"api_key": "unused", "max_retries": 0}
    return openai.OpenAI(base_url=f"{url}/v1", **options), anthropic.Anthropic(
        base_url=url, **options
    )


def valid(kind, value):
    """The SDKs build their objects unchecked, so check what they were built from."""
    data = value if isinstance(value, dict) else value.to_dict(mode="json", warnings=False)
    return _adapter(kind).validate_json(json.dumps(data), strict=True)


class Said(NamedTuple):
    reasoning: str
    text: str
    calls: list  # of (name, arguments)
    end: str  # "stop", "length" or "calls"


class Dialect:
    """`ask` adds the answer to `history`, as a client would, and `answer_calls` its results."""

    def __init__(self, url, model):
        self.model, self.history, self.ids = model, [], []
        self.openai, self.anthropic = sdks(url)

    def user(self, text):
        self.history.append({"role": "user", "content": text})
        return self

    def rewrite_ids(self):
        text = json.dumps(self.history)
        for index, old in enumerate(self.ids):
            self.ids[index] = f"mine:{len(self.history)}:{index}"
            text = text.replace(old, self.ids[index])
        self.history = json.loads(text)


class Chat(Dialect):
    error = openai.APIError

    def ask(self, stream, tools=(), choice=None, schema=None, most=900, **options):
        options |= {"model": self.model, "messages": self.history, "max_completion_tokens": most}
        if tools:
            options["tools"] = [{"type": "function", "function": tool} for tool in tools]
        if choice:
            named = {"type": "function", "function": {"name": choice}}
            options["tool_choice"] = choice if choice in ("none", "required") else named
        if schema:
            described = {"name": "answer", "schema": schema}
            options["response_format"] = {"type": "json_schema", "json_schema": described}
        if stream:
            with self.openai.chat.completions.stream(**options) as events:
                for event in events:
                    if event.type == "chunk":
                        valid(ChatCompletionChunk, event.chunk)
                (choice,) = events.current_completion_snapshot.choices
        else:
            (choice,) = valid(
                ChatCompletion, self.openai.chat.completions.create(**options)
            ).choices
        message, calls = choice.message, choice.message.tool_calls or []
        self.history.append(message.model_dump(exclude_none=True))
        self.ids = [call.id for call in calls]
        return Said(
            getattr(message, "reasoning_content", ""),
            message.content or "",
            [(call.function.name, json.loads(call.function.arguments)) for call in calls],
            {"tool_calls": "calls"}.get(choice.finish_reason, choice.finish_reason),
        )

    def answer_calls(self, *results):
        for call, result in zip(self.ids, results, strict=True):
            self.history.append({"role": "tool", "tool_call_id": call, "content": result})


class Responses(Dialect):
    error = openai.APIError

    def ask(self, stream, tools=(), choice=None, schema=None, most=900, **options):
        options |= {"model": self.model, "input": self.history, "max_output_tokens": most}
        options["tools"] = [{"type": "function"} | tool for tool in tools]
        if choice:
            named = {"type": "function", "name": choice}
            options["tool_choice"] = choice if choice in ("none", "required") else named
        if schema:
            options["text"] = {"format": {"type": "json_schema", "name": "a", "schema": schema}}
        response = self._streamed(options) if stream else self.openai.responses.create(**options)
        output = valid(Response, response).output
        self.history += [item.model_dump(exclude_none=True) for item in output]
        calls = [item for item in output if item.type == "function_call"]
        self.ids = [call.call_id for call in calls]
        return Said(
            "".join(item.content[0].text for item in output if item.type == "reasoning"),
            response.output_text,
            [(call.name, json.loads(call.arguments)) for call in calls],
            "length" if response.status == "incomplete" else "calls" if calls else "stop",
        )

    def _streamed(self, options):
        with self.openai.responses.stream(**options) as stream:
            events = [valid(ResponseStreamEvent, event) for event in stream]
        assert [event.sequence_number for event in events] == list(range(len(events)))
        response = events[-1].response
        for index, item in enumerate(response.output):
            own = [event for event in events if getattr(event, "output_index", None) == index]
            whole = item.arguments if item.type == "function_call" else item.content[0].text
            assert "".join(getattr(event, "delta", "") for event in own) == whole
            assert own[0].item.id == own[-1].item.id == item.id
        return response

    def answer_calls(self, *results):
        for call, result in zip(self.ids, results, strict=True):
            self.history.append({"type": "function_call_output", "call_id": call, "output": result})


class Messages(Dialect):
    error = anthropic.APIError

    def ask(self, stream, tools=(), choice=None, schema=None, most=900, **options):
        options = {"thinking": {"type": "adaptive"}} | options
        options |= {"model": self.model, "messages": self.history, "max_tokens": most}
        options["tools"] = [{"name": t["name"], "input_schema": t["parameters"]} for t in tools]
        if choice:
            forms = {"none": {"type": "none"}, "required": {"type": "any"}}
            options["tool_choice"] = forms.get(choice, {"type": "tool", "name": choice})
        if schema:
            options["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        if stream:
            for_helper = ("text", "thinking", "signature", "input_json")
            with self.anthropic.messages.stream(**options) as events:
                for event in events:
                    if event.type not in for_helper:
                        valid(RawMessageStreamEvent, event)
                message = events.get_final_message()
        else:
            message = self.anthropic.messages.create(**options)
        blocks = valid(Message, message).content
        content = [block.model_dump(exclude_none=True) for block in blocks]
        self.history.append({"role": "assistant", "content": content})
        self.ids = [block.id for block in blocks if block.type == "tool_use"]
        ends = {"end_turn": "stop", "max_tokens": "length", "tool_use": "calls"}
        return Said(
            "".join(block.thinking for block in blocks if block.type == "thinking"),
            "".join(block.text for block in blocks if block.type == "text"),
            [(block.name, block.input) for block in blocks if block.type == "tool_use"],
            ends.get(message.stop_reason, message.stop_sequence),
        )

    def answer_calls(self, *results):
        blocks = [
            {"type": "tool_result", "tool_use_id": call, "content": result}
            for call, result in zip(self.ids, results, strict=True)
        ]
        self.history.append({"role": "user", "content": blocks})


DIALECTS = [Chat, Responses, Messages]
