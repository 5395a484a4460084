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
from typing import NamedTuple

import httpx
from tokenizers import Tokenizer

_SUBJECTS = (
    "how rivers shape valleys",
    "why bread rises",
    "the history of the bicycle",
    "how bees find flowers",
    "life in a lighthouse",
)
_FUNCTIONS = (inspect.cleandoc, textwrap.dedent, difflib.get_close_matches)


class Timing(NamedTuple):
    sent: float
    first: float
    last: float
    tokens: int
    text: str

    @property
    def after_first(self) -> float:
        return (self.tokens - 1) / (self.last - self.first)


class Workloads:
    def __init__(self, folder: Path) -> None:
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._prose = self._encode(" ".join(" ".join(topics.values()).split()))
        self._client = httpx.Client(timeout=600)
        self.all: dict[str, Callable[[str, int], float]] = {
            "decode": self.decode,
            "prefill": self.prefill,
            "clients": self.clients,
            "edit": self.edit,
        }

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text).ids)

    def _chat(self, text: str) -> list[int]:
        return self._encode(f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n")

    def excerpt(self, seed: str, tokens: int) -> list[int]:
        """A chat turn of exactly `tokens` tokens, about a passage of prose."""
        frame = self._chat("\n\nExplain this passage at length.")
        length = tokens - len(frame)
        first = random.Random(seed).randrange(len(self._prose) - length)
        return frame[:3] + self._prose[first : first + length] + frame[3:]

    def complete(self, url: str, prompt: list[int], tokens: int) -> Timing:
        body = {"model": "model", "prompt": prompt, "max_tokens": tokens, "temperature": 0}
        body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        sent, events = time.perf_counter(), []
        with self._client.stream("POST", f"{url}/v1/completions", json=body) as response:
            for line in response.raise_for_status().iter_lines():
                if line.startswith("data: {"):
                    events.append((time.perf_counter(), line))
        chunks = [json.loads(line.removeprefix("data: ")) for _, line in events]
        usage, text = chunks[-1]["usage"], "".join(c["text"] for k in chunks for c in k["choices"])
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (len(prompt), tokens)
        return Timing(sent, events[0][0], events[-1][0], tokens, text)

    def warm_up(self, url: str) -> None:
        self.complete(url, self.excerpt("warm-up", 40), 4)

    def decode(self, url: str, run: int) -> float:
        prompt = self._chat(f"Write a long essay about {_SUBJECTS[run % len(_SUBJECTS)]}.")
        return self.complete(url, prompt, 64).after_first

    def prefill(self, url: str, run: int) -> float:
        timing = self.complete(url, self.excerpt(f"prefill {run}", 1024), 1)
        return 1024 / (timing.first - timing.sent)

    def clients(self, url: str, run: int) -> float:
        prompts = [self.excerpt(f"client {run} {index}", 128) for index in range(8)]
        with ThreadPoolExecutor(len(prompts)) as pool:
            timings = list(pool.map(lambda prompt: self.complete(url, prompt, 64), prompts))
        seconds = max(t.last for t in timings) - min(t.sent for t in timings)
        return sum(t.tokens for t in timings) / seconds

    def edit(self, url: str, run: int) -> float:
        function = _FUNCTIONS[run % len(_FUNCTIONS)]
        code = inspect.getsource(function)
        task = f"Rename the function {function.__name__} to convert. Reply with the whole code."
        # Left to itself the model often rewrites the code, so its reply is begun for it.
        prompt = self._chat(f"```python\n{code}```\n{task}") + self._encode(
            "```python\ndef convert("
        )
        timing = self.complete(url, prompt, 128)
        repeated = sum(len(line) + 1 for line in timing.text.splitlines() if line in code)
        if repeated < 0.7 * len(timing.text):
            print(f"the reply to edit {run} does not mostly repeat its prompt", file=sys.stderr)
        return timing.after_first
