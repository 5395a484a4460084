"""What the soak holds the cluster to. Each check raises AssertionError, with what it saw."""

import json
from collections import Counter
from typing import NamedTuple

# A stage's pipes and links come and go with the plan. Spare and grammar processes start on demand.
_FILES_FOR_A_STAGE, _SPARE_FILES, _SPARE_THREADS, _SPARE_MEMORY = 8, 12, 4, 16 << 20


class Usage(NamedTuple):
    memory: int
    threads: int
    files: int
    stages: int


def _text(choice):
    message = choice.get("delta") or choice.get("message") or {}
    return choice.get("text") or message.get("content") or ""


def texts_of(body):
    return [_text(choice) for choice in body["choices"]]


class Stream:
    """Follows the lines of a stream, whose text must always be the start of the right answer."""

    def __init__(self, answer):
        self._answer, self._texts, self._finished = answer, [""] * len(answer), set()
        self._error, self._done = None, False

    def read(self, line):
        if not line.startswith("data: "):
            return
        assert not (self._done or self._error), f"a stream went on after its end: {line}"
        if line == "data: [DONE]":
            assert len(self._finished) == len(self._answer), "a stream was done with no finish"
            self._done = True
            return
        event = json.loads(line.removeprefix("data: "))
        self._error = event.get("error")
        for choice in event.get("choices", ()):
            self._texts[index := choice["index"]] += _text(choice)
            text, right = self._texts[index], self._answer[index]
            assert right.startswith(text), f"wrong text: {text!r} for {right!r}"
            if choice["finish_reason"]:
                assert text == right, f"a stream finished early: {text!r} for {right!r}"
                self._finished.add(index)

    def end(self):
        """The response has ended in good order, which SDKs take for success. Returns its error."""
        assert self._done or self._error, f"a stream was cut off with no error: {self._texts}"
        return self._error


def check_whole(body, answer):
    assert texts_of(body) == answer, f"wrong text: {texts_of(body)} for {answer}"


def check_job(results, answers):
    """`answers` are by custom_id. Each must be there once, and be right."""
    found = Counter(result["custom_id"] for result in results)
    odd = {name: found[name] for name in {*found, *answers} if found[name] != (name in answers)}
    assert not odd, f"job lines were lost or repeated: {odd}"
    for result in results:
        response = result["response"]
        assert response["status_code"] == 200, f"a job line failed: {result}"
        check_whole(response["body"], answers[result["custom_id"]])


def check_idle(models):
    for model in models:
        held = {name: model[name] for name in ("running", "waiting", "kv_tokens_used")}
        assert not any(held.values()), f"{model['id']} has no client, but has {held}"


def check_flat(before, after):
    """Both give the Usage of each daemon that has lasted."""
    assert before.keys() == after.keys(), f"the daemons were {[*before]}, and are {[*after]}"
    for name, then in before.items():
        now = after[name]
        files = _SPARE_FILES + _FILES_FOR_A_STAGE * max(0, now.stages - then.stages)
        assert (
            now.memory <= then.memory + _SPARE_MEMORY
            and now.threads <= then.threads + _SPARE_THREADS
            and now.files <= then.files + files
        ), f"{name} grew from {then} to {now}"
