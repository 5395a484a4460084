"""Each of the soak's checks passes what is right, and fails each way of being wrong."""

import json

import pytest

from tests.soak.checks import Stream, Usage, check_flat, check_idle, check_job

DONE, ERROR = "data: [DONE]", 'data: {"error": {"message": "short by 1 MiB"}}'


def piece(text, finish=None, index=0):
    choice = {"index": index, "delta": {"content": text}, "finish_reason": finish}
    return f"data: {json.dumps({'choices': [choice]})}"


def follow(lines, answer=("abc",)):
    stream = Stream(answer)
    for line in lines:
        stream.read(line)
    return stream.end()


def test_a_stream_may_end_whole_or_with_an_error():
    assert follow([piece("a"), ": working", "", piece("bc", "length"), DONE]) is None
    assert follow([piece("ab"), ERROR]) == {"message": "short by 1 MiB"}


@pytest.mark.parametrize(
    ("lines", "complaint"),
    [
        ([piece("ab"), piece("b")], "wrong text"),
        ([piece("x"), ERROR], "wrong text"),
        ([piece("ab", "length"), DONE], "finished early"),
        ([piece("ab"), DONE], "no finish"),
        ([piece("ab")], "cut off"),
        ([piece("ab"), ERROR, DONE], "after its end"),
    ],
)
def test_a_bad_stream(lines, complaint):
    with pytest.raises(AssertionError, match=complaint):
        follow(lines)


def result(name, text="abc", status=200):
    response = {"status_code": status, "body": {"choices": [{"text": text}]}}
    return {"custom_id": name, "response": response}


@pytest.mark.parametrize(
    ("rest", "complaint"),
    [
        ([], "lost"),
        ([result("2"), result("2")], "repeated"),
        ([result("2", status=503)], "failed"),
        ([result("2", "ab")], "wrong text"),
    ],
)
def test_a_bad_job(rest, complaint):
    answers = {"1": ["abc"], "2": ["abc"]}
    check_job([result("1"), result("2")], answers)
    with pytest.raises(AssertionError, match=complaint):
        check_job([result("1"), *rest], answers)


@pytest.mark.parametrize("held", ["running", "waiting", "kv_tokens_used"])
def test_something_held_at_rest(held):
    model = {"id": "m", "running": 0, "waiting": 0, "kv_tokens_used": 0}
    check_idle([model])
    with pytest.raises(AssertionError, match="no client"):
        check_idle([model | {held: 1}])


@pytest.mark.parametrize("growth", [{"memory": 120 << 20}, {"threads": 10}, {"files": 55}])
def test_growth(growth):
    usage = Usage(100 << 20, 5, 40, 4)
    check_flat({"m": usage}, {"m": usage._replace(files=55, stages=6)})
    with pytest.raises(AssertionError, match="grew"):
        check_flat({"m": usage}, {"m": usage._replace(**growth)})
