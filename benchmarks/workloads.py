"""The four workloads, in tokens per second through /v1/completions, greedy.

Prompts are token ids, so both servers get the very same ones. Their text is Python's own
documentation and library code, a different part for each run, so that no prefix cache helps.
"""

import difflib
import inspect
import json
import random
import sys
import textwrap
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import httpx
from tokenizers import Tokenizer

PROSE = " ".join(" ".join(topics.values()).split())

_SUBJECTS = (
    "how rivers shape valleys",
    "why bread rises",
    "the history of the bicycle",
    "how bees find flowers",
    "life in a lighthouse",
    "why the sea is salty",
    "how glass is made",
    "the first maps of the world",
    "a year on a sheep farm",
)
_FORMS = "essay", "article", "speech", "letter", "lecture"
_FUNCTIONS = (inspect.cleandoc, textwrap.dedent, difflib.get_close_matches)


class Timing(NamedTuple):
    sent: float
    arrivals: list[float]
    tokens: int
    early: int  # the tokens of the first event, which drafts can make more than one
    cached: int
    text: str

    @property
    def first(self) -> float:
        return self.arrivals[0]

    @property
    def last(self) -> float:
        return self.arrivals[-1]

    @property
    def wait(self) -> float:
        return self.first - self.sent

    @property
    def after_first(self) -> float:
        return (self.tokens - self.early) / (self.last - self.first)


class Workload(NamedTuple):
    name: str
    rate: Callable[[str, int], float]  # from a server's URL and the number of the run
    streams: int = 1
    whole: bool = False  # whether the figure is of its whole time
    answers: bool = True  # with more than one token, so that drafts could matter


class Workloads:
    def __init__(self, folder: Path) -> None:
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.prose = self._encode(PROSE)
        self._client = httpx.Client(timeout=600, limits=httpx.Limits(max_keepalive_connections=0))
        workloads = [
            Workload("decode", self.decode),
            Workload("prefill", self.prefill, whole=True, answers=False),
            self.crowd("clients", 8),
            Workload("edit", self.edit),
        ]
        self.all = {workload.name: workload for workload in workloads}

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text).ids)

    def chat(self, text: str) -> list[int]:
        return self._encode(f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n")

    def excerpt(self, seed: str, tokens: int) -> list[int]:
        """A chat turn of exactly `tokens` tokens, about a passage of prose."""
        frame = self.chat("\n\nExplain this passage at length.")
        length = tokens - len(frame)
        first = random.Random(seed).randrange(len(self.prose) - length)
        return frame[:3] + self.prose[first : first + length] + frame[3:]

    def passage(self, tokens: int) -> str:
        return f"{self._tokenizer.decode(self.prose[:tokens])}\n\nExplain this passage at length."

    def essay(self, run: int) -> list[int]:
        return self.chat(essay_task(run))

    def ask(self, url: str, body: dict[str, Any], arrivals: list[float] | None = None) -> Timing:
        """Greedy and streamed, unless `body` says otherwise. `arrivals` fills as events come."""
        body = {"model": "model", "temperature": 0, "stream": True} | body
        if body["stream"]:
            body["stream_options"] = {"include_usage": True}
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        sent, lines = time.perf_counter(), []
        arrivals = [] if arrivals is None else arrivals
        with self._client.stream("POST", url + path, json=body) as response:
            for line in response.raise_for_status().iter_lines():
                if not body["stream"] or (line.startswith("data: {") and '"role"' not in line):
                    arrivals.append(time.perf_counter())
                    lines.append(line)
        chunks = [json.loads(line.removeprefix("data: ")) for line in lines]
        texts = [_text(choice) for chunk in chunks for choice in chunk["choices"]]
        usage, early = chunks[-1]["usage"], max(1, len(self._encode(texts[0])))
        if isinstance(prompt := body.get("prompt"), list):
            assert usage["prompt_tokens"] == len(prompt)
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        return Timing(sent, arrivals, usage["completion_tokens"], early, cached, "".join(texts))

    def complete(self, url: str, prompt: list[int], tokens: int, **more: object) -> Timing:
        timing = self.ask(url, {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True} | more)
        assert timing.tokens == tokens
        return timing

    def warm_up(self, url: str) -> None:
        self.complete(url, self.excerpt("warm-up", 40), 4)

    def decode(self, url: str, run: int) -> float:
        return self.complete(url, self.essay(run), 64).after_first

    def prefill(self, url: str, run: int) -> float:
        return 1024 / self._fresh(url, self.excerpt(f"prefill {run}", 1024), 1).wait

    def crowd(self, name: str, count: int) -> Workload:
        def rate(url: str, run: int) -> float:
            prompts = [self.excerpt(f"{name} {run} {index}", 128) for index in range(count)]
            with ThreadPoolExecutor(count) as pool:
                timings = list(pool.map(lambda prompt: self._fresh(url, prompt, 64), prompts))
            seconds = max(t.last for t in timings) - min(t.sent for t in timings)
            return sum(t.tokens for t in timings) / seconds

        return Workload(name, rate, count, whole=True)

    def _fresh(self, url: str, prompt: list[int], tokens: int) -> Timing:
        timing = self.complete(url, prompt, tokens)
        if timing.cached >= 32:
            print(f"a prompt found {timing.cached} of its tokens cached", file=sys.stderr)
        return timing

    def edit(self, url: str, run: int) -> float:
        function = _FUNCTIONS[run % len(_FUNCTIONS)]
        code = inspect.getsource(function)
        task = f"Rename the function {function.__name__} to convert. Reply with the whole code."
        # Left to itself the model often rewrites the code, so its reply is begun for it.
        prompt = self.chat(f"```python\n{code}```\n{task}") + self._encode(
            "```python\ndef convert("
        )
        timing = self.complete(url, prompt, 128)
        repeated = sum(len(line) + 1 for line in timing.text.splitlines() if line in code)
        if repeated < 0.7 * len(timing.text):
            print(f"the reply to edit {run} does not mostly repeat its prompt", file=sys.stderr)
        return timing.after_first


def essay_task(run: int) -> str:
    form, subject = divmod(run, len(_SUBJECTS))
    return f"Write a long {_FORMS[form % len(_FORMS)]} about {_SUBJECTS[subject]}."


def _text(choice: dict[str, Any]) -> str:
    message = choice.get("delta") or choice.get("message") or {}
    return str(choice.get("text") or message.get("content") or "")
