"""The HTTP API of a real master, through the SDKs."""

import json
import socket

import httpx
import openai
import pydantic
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.api.clients import DIALECTS, valid
from tests.daemons import Site, eventually
from tests.models import save, tiny_model

CHAT = {"model": "m", "messages": [{"role": "user", "content": "What is the capital of France?"}]}


@pytest.fixture(scope="module")
def master(smol):
    with Site() as site:
        yield site.master(smol, "--context=2048").healthy()


def post(master, path, **body):
    return httpx.post(f"{master.url}/v1/{path}", json=body, timeout=60)


def test_health_and_models(master):
    assert httpx.get(f"{master.url}/health").json() == {"status": "ok"}
    assert list(master.client.models.list()) == [master.client.models.retrieve("m")]


def test_chat_streamed_and_not(master):
    whole = ChatCompletion.model_validate(
        post(master, "chat/completions", **CHAT, temperature=0).json()
    )
    assert whole.choices[0].message.content == "The capital of France is Paris."
    assert (whole.choices[0].finish_reason, whole.usage.total_tokens) == ("stop", 45)
    options = {"stream": True, "stream_options": {"include_usage": True}, "temperature": 0}
    *events, done = post(master, "chat/completions", **CHAT, **options).text.strip().split("\n\n")
    *chunks, last = [
        ChatCompletionChunk.model_validate_json(e.removeprefix("data: ")) for e in events
    ]
    assert (
        "".join(c.choices[0].delta.content or "" for c in chunks)
        == whole.choices[0].message.content
    )
    assert (done, last.choices, last.usage.total_tokens) == ("data: [DONE]", [], 45)
    assert last.usage.prompt_tokens_details.cached_tokens == 32


def test_content_parts_and_the_developer_role(master):
    def answer(role, content):
        messages = [{"role": role, "content": content}, *CHAT["messages"]]
        reply = master.client.chat.completions.create(
            model="m", messages=messages, temperature=0, max_completion_tokens=5
        )
        return reply.choices[0].message.content, reply.usage.total_tokens

    assert answer("developer", [{"type": "text", "text": "Be brief."}]) == answer(
        "system", "Be brief."
    )


def test_completions_take_text_or_ids(master):
    text, ids = (
        Completion.model_validate(
            post(master, "completions", model="m", prompt=prompt, temperature=0).json()
        )
        for prompt in ("1 2 3", [33, 216, 34, 216, 35])
    )
    assert text.choices == ids.choices
    assert text.choices[0].text.startswith(" 4 5")
    assert (text.usage.completion_tokens, text.choices[0].finish_reason) == (16, "length")


def test_a_stop_string_across_tokens(master):
    assert master.complete("1 2 3", stop=["zzz", "5 6"]) == " 4 "
    chunks = list(master.complete("1 2 3", stop="5 6", stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == " 4 "
    assert chunks[-1].choices[0].finish_reason == "stop"
    assert master.complete("1 2 3", stop="5 X", max_tokens=4) == " 4 5"


def test_sampling(master):
    greedy, seeded = master.complete(), master.complete(temperature=1.5, seed=-1)
    assert seeded == master.complete(temperature=1.5, seed=-1) != greedy
    assert (
        len({seeded, master.complete(temperature=1.5, seed=2), master.complete(temperature=1.5)})
        == 3
    )
    for narrow in ({"top_k": 1}, {"top_p": 0.001}, {"min_p": 1}):
        assert master.complete(temperature=1.5, **narrow) == greedy
    assert master.complete("a a a a a a a") != master.complete(
        "a a a a a a a", repetition_penalty=9
    )


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("stream", [False, True])
def test_each_dialect_answers_calls_and_keeps_to_a_schema(master, dialect, stream):
    def ask(**options):
        client = dialect(master.url, "m").user(CHAT["messages"][0]["content"])
        return client.ask(stream, most=60, extra_body={"temperature": 0}, **options)

    city = {"properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
    city |= {"type": "object", "additionalProperties": False}
    assert ask() == ("", "The capital of France is Paris.", [], "stop")
    assert json.loads(ask(schema=city).text) == {"city": "Paris"}
    said = ask(tools=[{"name": "look_up", "parameters": city}], choice="look_up")
    assert said == ("", "", [("look_up", {"city": "Paris"})], "calls")


def test_the_sdk_parses_several_structured_choices(master):
    class Capital(pydantic.BaseModel):
        city: str = pydantic.Field(pattern="^[A-Z][a-z]{2,9}$")
        large: bool

    options = CHAT | {"n": 3, "seed": 1, "temperature": 1, "max_tokens": 80}
    whole = master.client.chat.completions.parse(response_format=Capital, **options)
    with master.client.chat.completions.stream(response_format=Capital, **options) as stream:
        streamed = stream.get_final_completion()
    for reply in whole, streamed:
        assert [type(choice.message.parsed) for choice in reply.choices] == [Capital] * 3


def test_choices_of_several_prompts_differ_and_come_in_order(master):
    options = {"model": "m", "prompt": ["1 2 3", "a b c"], "n": 2, "echo": True, "seed": 3}
    whole = valid(Completion, master.client.completions.create(**options, temperature=2))
    texts = [choice.text for choice in whole.choices]
    assert ([text[:5] for text in texts], len(set(texts))) == (["1 2 3"] * 2 + ["a b c"] * 2, 4)
    assert (whole.usage.prompt_tokens, [c.index for c in whole.choices]) == (8, [0, 1, 2, 3])


def test_streamed_completions_have_the_sdks_shape(master):
    """The SDK's type wants a finish_reason in each chunk, but OpenAI sends null until the last."""
    options = {"model": "m", "prompt": "1 2 3", "logprobs": 1, "max_tokens": 4, "stream": True}
    usage = {"stream_options": {"include_usage": True}, "temperature": 0}
    chunks = [chunk.to_dict() for chunk in master.client.completions.create(**options, **usage)]
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    assert [c["finish_reason"] for c in choices] == [None] * (len(choices) - 1) + ["length"]
    for choice in choices:
        choice["finish_reason"] = "length"
    assert [valid(Completion, chunk) for chunk in chunks][-1].usage.completion_tokens == 4


def test_echoed_logprobs_are_those_of_the_answer_that_they_repeat(master):
    def scores(prompt, **options):
        options |= {"model": "m", "prompt": prompt, "logprobs": 2, "temperature": 0}
        return master.client.completions.create(**options).choices[0]

    written = scores("1 2 3", max_tokens=4).logprobs
    echoed = scores("1 2 3 4 5", max_tokens=0, echo=True)
    given = echoed.logprobs
    assert echoed.text == "".join(given.tokens) == "1 2 3 4 5"
    assert (given.token_logprobs[0], given.top_logprobs[0]) == (None, None)
    assert given.token_logprobs[5:] == pytest.approx(written.token_logprobs, abs=0.05)
    assert given.text_offset == list(range(9))
    assert [max(top, key=top.get) for top in written.top_logprobs] == written.tokens


def test_logit_bias(master):
    assert master.complete("1 2 3", max_tokens=3, logit_bias={"35": 100}) == "333"


def test_an_answer_is_cut_to_the_room_left(master):
    reply = post(
        master, "completions", model="m", prompt=[50] * 2045, max_tokens=99, ignore_eos=True
    ).json()
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (
        3,
        "length",
    )


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ({"model": "other"}, 404, "serves 'm'"),
        ({"prompt": [5] * 3000}, 400, "has 3000 tokens, but the context holds 2048"),
        ({"prompt": "word " * 1_000_000}, 400, "has at least"),
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": [49152]}, 400, "from 0 to 49151"),
        ({"prompt": [-1]}, 400, "from 0 to 49151"),
        ({"temperature": -1}, 400, "temperature"),
        ({"max_tokens": -1}, 400, "max_tokens"),
    ],
)
def test_bad_requests(master, body, status, message):
    response = post(master, "completions", **({"model": "m", "prompt": "hi"} | body))
    assert response.status_code == status
    assert message in response.json()["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_frees_its_pages(master, stream):
    body = json.dumps(CHAT | {"stream": stream, "ignore_eos": True})
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", master.port)) as connection:
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        eventually(lambda: master.model()["kv_tokens_used"])
    eventually(lambda: master.model()["kv_tokens_used"] == 0, 2)


@pytest.mark.parametrize(
    "headers", [{"Host": "site.example"}, {"Origin": "https://site.example"}, {"Origin": "null"}]
)
def test_a_web_page_cannot_drive_a_server_without_a_key(master, headers):
    assert httpx.get(f"{master.url}/v1/models", headers=headers).status_code == 403


def test_a_request_that_breaks_the_http_parser_harms_nothing_else(master):
    upgrade = b"Connection: upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Protocol: \xff"
    with socket.create_connection(("127.0.0.1", master.port)) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n" + upgrade + b"\r\n\r\n")
        assert connection.recv(100) == b""
    assert master.complete()


def test_the_api_key(site):
    master = site.master(None, "--no-local-worker", CAKE_API_KEY="sesame").healthy()
    eventually(lambda: httpx.get(f"{master.url}/health").status_code == 200)
    with pytest.raises(openai.AuthenticationError):
        master.client.models.list()
    assert list(master.client.with_options(api_key="sesame").models.list()) == []


@pytest.fixture(scope="module")
def cramped(smol, tmp_path_factory):
    """A pool of eight pages, and a model that overflows on the token 777."""
    model = tiny_model()
    model.model.embed_tokens.weight[777] = float("inf")
    folder = save(model, tmp_path_factory.mktemp("cramped"), smol)
    with Site() as site:
        yield site.master(folder, "--kv-tokens=256", "--dtype=float32").healthy()


def test_requests_that_outgrow_the_pool_take_turns_and_get_the_same_answers(cramped):
    options = {"model": "m", "max_tokens": 100, "seed": 0, "logit_bias": {"777": -100}}
    prompts = [[first, 6] for first in range(20, 24)]

    def answers(prompt):
        reply = post(cramped, "completions", prompt=prompt, ignore_eos=True, **options)
        return [choice["text"] for choice in reply.json()["choices"]]

    assert answers(prompts) == [text for prompt in prompts for text in answers(prompt)]
    assert cramped.model()["totals"]["preemptions"]


def test_overflow_fails_only_the_request_that_meets_it(cramped):
    before = cramped.complete([5, 6])
    with pytest.raises(openai.InternalServerError, match="not numbers"):
        cramped.complete([5, 6, 7, 8, 777])
    assert cramped.complete([5, 6]) == before
