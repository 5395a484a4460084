"""A model that says what it is told to, behind the real HTTP server, in each family's markup.

Its tokenizer has a token for each byte and each marker, so a script arrives cut at every offset.
A script must obey the request's grammar.
"""

import json
import socket
import threading
from collections import deque
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import trio
from llguidance import LLMatcher, LLTokenizer
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from cake.api.errors import ApiError
from cake.api.serving import Card, Logprob
from cake.master.http import serve_api
from cake.text.prompts import Prompts

END = "<|im_end|>"
_THINK = ("<think>", "</think>")
_TAGS = ("<tool_call>", "</tool_call>")


def _chatml(call, opening=""):
    return (
        "{% if tools %}<|im_start|>tools\n{{ tools | string }}<|im_end|>{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        "{{ m.content.replace('/quiet', '') }}"
        "{% for c in m.tool_calls | map(attribute='function') %}" + call + "{% endfor %}"
        "<|im_end|>{% endfor %}<|im_start|>assistant\n"
        "{% if enable_thinking is false %}<think></think>{% else %}" + opening + "{% endif %}"
    )


def _mistral(calls):
    return (
        "{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}{% endif %}"
        "{% set spoken = namespace(role='') %}{% for m in messages %}"
        "{% if m.role in ('user', 'assistant') and not m.tool_calls %}"
        "{% if m.role == spoken.role %}{{ raise_exception('roles must alternate') }}{% endif %}"
        "{% set spoken.role = m.role %}{% endif %}"
        "{% if m.role == 'tool' and m.tool_call_id | length != 9 %}"
        "{{ raise_exception('ids have nine characters') }}{% endif %}"
        "[INST]{{ m.content }}{% if m.tool_calls %}" + calls + "{% endif %}{% endfor %}"
    )


_dump = partial(json.dumps, ensure_ascii=False)


def _json_call(name, arguments, key="arguments"):
    return _dump({"name": name, key: arguments})


def _xml_call(name, arguments):
    def value(item):
        return item if isinstance(item, str) else _dump(item)

    parameters = "".join(
        f"<parameter={k}>\n{value(v)}\n</parameter>\n" for k, v in arguments.items()
    )
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def _hermes_call(name, arguments):
    return f"<tool_call>\n{_json_call(name, arguments)}\n</tool_call>"


def _harmony_call(name, arguments):
    header = f"<|channel|>commentary to=functions.{name} <|constrain|>json"
    return f"{header}<|message|>{_dump(arguments)}"


class Family(NamedTuple):
    style: str
    template: str
    special: tuple
    added: tuple
    thought: str | None  # each has a place for its text
    text: str
    call: object
    calls: str = "{}"
    between: str = "\n"

    def write(self, thought="", text="", calls=()):
        """A reply as this family's models write it."""
        written = self.between.join(self.call(*call) for call in calls)
        before_calls = "<|end|><|start|>assistant" if self.style == "harmony" else "\n\n"
        answer = [text and self.text.format(text), written and self.calls.format(written)]
        reasoning = self.thought.format(thought) if thought and self.thought else ""
        return reasoning + before_calls.join(filter(None, answer))


_HERMES = (
    '<tool_call>\n{"name": "{{ c.name }}", "arguments": {{ c.arguments | tojson }}}</tool_call>'
)
_XML = (
    "<tool_call><function={{ c.name }}>{% for key, value in c.arguments.items() %}"
    "<parameter={{ key }}>{{ value }}</parameter><{{ key }}>{% endfor %}</function></tool_call>"
)
FAMILIES = {
    "hermes": Family(
        "hermes",
        _chatml(_HERMES),
        (),
        _THINK + _TAGS,
        "<think>\n{}\n</think>\n\n",
        "{}",
        _hermes_call,
    ),
    # Its template ends inside a think tag.
    "xml": Family(
        "xml", _chatml(_XML, "<think>\n"), (), _THINK + _TAGS, "{}\n</think>\n\n", "{}", _xml_call
    ),
    # Its template knows no tools, and no marker is a token.
    "plain": Family(
        "hermes",
        "{% for m in messages if m.role in ('user', 'assistant') %}"
        "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
        "<|im_start|>assistant\n<think>{# </think> #}",
        (),
        (),
        "{}</think>",
        "{}",
        _hermes_call,
    ),
    "llama": Family(
        "llama",
        "{{ tools | tojson }}{% for m in messages %}{{ m.role }}<|end_header_id|>\n\n"
        "{% if m.tool_calls %}{% if m.tool_calls | length > 1 %}{{ raise_exception('one') }}"
        '{% endif %}{% set c = m.tool_calls[0].function %}{"name": "{{ c.name }}", "parameters": '
        "{{ c.arguments | tojson }}}{% endif %}{{ m.content }}{% endfor %}",
        ("<|end_header_id|>", "<|python_tag|>"),
        (),
        None,
        "{}",
        partial(_json_call, key="parameters"),
        "<|python_tag|>{}",
        "; ",
    ),
    "mistral-list": Family(
        "mistral-list",
        _mistral("[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}"),
        ("[INST]", "[AVAILABLE_TOOLS]", "[TOOL_CALLS]"),
        (),
        None,
        "{}",
        _json_call,
        "[TOOL_CALLS][{}]",
        ", ",
    ),
    "mistral": Family(
        "mistral",
        _mistral(
            "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}"
            "[ARGS]{{ c.function.arguments | tojson }}{% endfor %}"
        ),
        (
            "[INST]",
            "[AVAILABLE_TOOLS]",
            "[TOOL_CALLS]",
            "[CALL_ID]",
            "[ARGS]",
            "[THINK]",
            "[/THINK]",
        ),
        (),
        "[THINK]{}[/THINK]",
        "{}",
        lambda name, given: f"[TOOL_CALLS]{name}[CALL_ID]a1B2c3D4e[ARGS]{_dump(given)}",
        between="",
    ),
    "harmony": Family(
        "harmony",
        "<|start|>system {{ reasoning_effort }}<|message|>{{ tools | tojson }}<|end|>"
        "{% for m in messages %}<|start|>{{ m.role }}{% if m.tool_calls %}"
        "{% set c = m.tool_calls[0].function %} to=functions.{{ c.name }}<|message|>"
        "{{ m.thinking }}{{ c.arguments | tojson }}{% else %}<|message|>{{ m.content }}{% endif %}"
        "<|end|>{% endfor %}<|start|>assistant",
        ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
        (),
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        "<|channel|>final<|message|>{}",
        _harmony_call,
        between="<|end|><|start|>assistant",
    ),
}


def byte_prompts(folder, template, special=(), added=()):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([END, "<|endoftext|>", "<|im_start|>", *special])
    tokenizer.add_tokens([AddedToken(text, normalized=True) for text in added])
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template)
    return Prompts(folder)


def family_prompts(folder, name):
    family = FAMILIES[name]
    return byte_prompts(folder / name, family.template, family.special, family.added)


def matcher(prompts, lark):
    tokenizer = prompts.decoder
    tokens = LLTokenizer(tokenizer.to_str(), eos_token=tokenizer.token_to_id(END))
    return LLMatcher(tokens, LLMatcher.grammar_from_lark(lark), log_level=0)


class ScriptedTokens:
    cached_tokens = 0

    def __init__(self, request, steps):
        self._steps, self._left = deque(steps), request.max_tokens
        self.logprobs, self.prompt_logprobs = [], []

    @property
    def ready(self):
        """Tokens come three at a time, as from drafts."""
        return bool(self._left % 3 and self._steps) and isinstance(self._steps[0], int)

    async def next(self):
        step = self._steps.popleft() if self._left else None
        if isinstance(step, float):
            await trio.sleep(step)
            return await self.next()
        if isinstance(step, Exception):
            raise step
        self._left -= 1
        self.logprobs.append(Logprob(-0.5, [(step, -0.5), (0, float("-inf"))]))
        return step


class Scripted:
    """`say` queues a script: texts, pauses in seconds, and errors to raise."""

    created, room = 0, 1024

    def __init__(self, name, prompts):
        self.id, self.prompts, self.requests, self.open = name, prompts, [], 0
        self._scripts, self._tokenizer = [], prompts.decoder

    def say(self, *script):
        self._scripts.append(script)

    def reset(self):
        self._scripts.clear()
        self.requests.clear()

    @property
    def prompt(self):
        return self._tokenizer.decode(self.requests[-1].prompt, skip_special_tokens=False)

    def card(self):
        stops = frozenset(map(self._tokenizer.token_to_id, (END, "<|endoftext|>")))
        size = self._tokenizer.get_vocab_size()
        return Card(self.prompts, size, 8192, stops, {"temperature": 0.6}, self)

    async def compile(self, lark):
        if (grammar := matcher(self.prompts, lark)).is_error():
            raise ApiError(400, grammar.get_error())
        return grammar

    def steps(self, script):
        return [
            step
            for part in (*script, END)
            for step in (self._tokenizer.encode(part).ids if isinstance(part, str) else [part])
        ]

    @contextmanager
    def generate(self, request):
        if self.open >= self.room:
            raise ApiError(429, "the queue is full")
        self.requests.append(request)
        steps = self.steps(self._scripts.pop(0))
        if request.grammar:
            assert request.grammar.deep_copy().consume_tokens(steps), "against the grammar"
        self.open += 1
        try:
            yield ScriptedTokens(request, steps)
        finally:
            self.open -= 1


class Stage(dict):
    """Scripted models by their ids."""

    def models(self):
        return list(self.values())

    def problem(self):
        return None


@contextmanager
def serving(stage, key=None, **options):
    """Gives the server's address."""
    scope, tokens, started = trio.CancelScope(), [], threading.Event()

    async def run():
        tokens.append(trio.lowlevel.current_trio_token())
        with scope:
            started.set()
            await serve_api(listener, stage, key, **options)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, thread = listener.getsockname()[1], threading.Thread(target=trio.run, args=[run])
        thread.start()
        started.wait()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            tokens[0].run_sync_soon(scope.cancel)
            thread.join()
