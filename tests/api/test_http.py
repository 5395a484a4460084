"""Refusals, limits, access, and what is recorded of a request."""

import datetime
import json
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import structlog
from anthropic.types import ErrorResponse, ModelInfo
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from openai.types import ErrorObject, Model
from pydantic import ValidationError
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.routing import Route

from cake.api import calls
from cake.api.access import Access
from cake.api.records import Record
from cake.master.http import tls_context
from cake.service.settings import UsageError
from tests.api.clients import sdks, valid
from tests.daemons import eventually
from tests.scripted import serving

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
COMPLETIONS = "/v1/completions"
PAGE = "https://chat.example"


@pytest.fixture(scope="module")
def http():
    with httpx.Client(timeout=60) as client:
        yield client


def body(path, content="hi", **changes):
    messages = [{"role": "user", "content": content}]
    own = {RESPONSES: {"input": messages}, COMPLETIONS: {"prompt": content}}
    return {"model": "hermes"} | own.get(path, {"messages": messages, "max_tokens": 50}) | changes


def refusal(response):
    data = response.json()
    if response.url.path.startswith(MESSAGES):
        assert valid(ErrorResponse, data).request_id == response.headers["request-id"]
    else:
        valid(ErrorObject, data["error"])
    return response.status_code, data["error"]["message"]


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
@pytest.mark.parametrize(
    ("changes", "status", "words"),
    [
        ({"model": "other"}, 404, "'other' is not loaded; this cluster serves 'hermes'"),
        ({"content": "x" * 9000}, 400, "tokens, but the context holds 8192"),
        ({"content": "x" * 900_000}, 400, "has at least"),
        ({"content": [{"type": "image_url"}]}, 400, "takes only text"),
        ({"content": "x" * (16 << 20)}, 413, "16 MiB"),
        ({"metadata": [0] * (1 << 20)}, 413, "1,048,576 values"),
        ({"metadata": [{}] * (1 << 17)}, 413, "131,072 opening braces"),
        ({"chat_template_kwargs": nested(250)}, 400, "recursion limit"),
        ({"typical_p": 0.5}, 400, "typical_p: 0.5 is not supported"),
        ({"logit_bias": {"5000": 1}}, 400, "logit_bias: token ids must be from 0 to"),
        ({"tools": [{"type": "web_search", "name": "web_search"}]}, 400, "tools.0"),
    ],
)
def test_refusals_in_each_dialect(stage, http, path, changes, status, words):
    found, message = refusal(http.post(stage.url + path, json=body(path, **changes)))
    assert (found, words in message) == (status, True), message


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@pytest.mark.parametrize(
    ("path", "changes", "words"),
    [
        (CHAT, {"n": 129}, "n: Input should be less than or equal to 128"),
        (CHAT, with_schema({"enum": ["x" * 300_000]}), "256 KiB"),
        (CHAT, with_schema({"uniqueItems": True}), "uniqueItems"),
        (CHAT, with_schema({}) | {"ignore_eos": True}, "ignore_eos"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "needs a schema"),
        (CHAT, {"tool_choice": "required"}, "there are no tools"),
        (CHAT, {"tools": [{"function": {"name": "a"}}] * 2}, "the same name"),
        (CHAT, {"tools": [{"function": {"name": 'a"'}}]}, "tools.0.function.name"),
        (CHAT, {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"messages": [{"role": "user"}] * 20_001}, "at most 20000"),
        (COMPLETIONS, {"prompt": ["a"] * 3, "n": 100}, "limit of 256"),
        (COMPLETIONS, {"prompt": ["a", 1]}, "prompt: give a string"),
        (COMPLETIONS, {"best_of": 2}, "best_of"),
        (COMPLETIONS, {"suffix": "x"}, "suffix"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"input": [{"type": "item_reference"}]}, "input.0.type"),
        (RESPONSES, {"prompt_cache_options": {"prewarm": True}}, "prompt_cache_options.prewarm"),
        (MESSAGES, {"thread": {"type": "continue"}}, "thread"),
        (MESSAGES, {"max_tokens": None}, "max_tokens"),
        (MESSAGES, {"content": "x" * 9000}, "prompt is too long: 9020 tokens > 8191 maximum"),
    ],
)
def test_a_dialects_own_refusals(stage, http, path, changes, words):
    status, message = refusal(http.post(stage.url + path, json=body(path, **changes)))
    assert (status, words in message) == (400, True), message


@pytest.mark.parametrize(
    ("path", "changes"),
    [
        (CHAT, {"messages": [{"role": "assistant", "tool_calls": [0] * 9}]}),
        (CHAT, {"logit_bias": dict.fromkeys("abc", 1)}),
        (RESPONSES, {"metadata": dict.fromkeys("abc", 1)}),
        (MESSAGES, {"content": [0] * 9}),
    ],
)
def test_checking_stops_at_the_first_wrong_item(path, changes):
    """A million errors would take gigabytes, and hold the GIL for longer than workers wait."""
    with pytest.raises(ValidationError, match=r"^1 validation error"):
        calls.PATHS[path].model_validate_json(json.dumps(body(path, **changes)))


@pytest.mark.parametrize(
    "data", [b"", b"{", b"[]", b"\xff", b"[" * 9999, rb'{"model": "\ud800"}'], ids=range(6)
)
def test_a_body_that_is_not_a_request(stage, http, data):
    assert refusal(http.post(stage.url + CHAT, content=data))[0] == 400


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_a_full_queue(stage, http, path, monkeypatch):
    monkeypatch.setattr(stage["hermes"], "room", 0)
    response = http.post(stage.url + path, json=body(path, stream=True))
    assert (refusal(response)[0], response.headers["retry-after"]) == (429, "2")


def test_choices_that_do_not_all_fit_the_queue_leave_none_behind(stage, http, monkeypatch):
    monkeypatch.setattr(model := stage["hermes"], "room", 1)
    model.say("a")
    assert (http.post(stage.url + CHAT, json=body(CHAT, n=2)).status_code, model.open) == (429, 0)


def test_a_prompt_that_is_slow_to_tokenise_holds_up_nobody(stage, http, monkeypatch):
    slow, entered, released = stage["xml"].prompts, threading.Event(), threading.Event()

    def chat(*arguments):
        entered.set()
        assert released.wait(60)
        return type(slow).chat(slow, *arguments)

    monkeypatch.setattr(slow, "chat", chat)
    stage["xml"].say("")
    stage["hermes"].say("")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(http.post, stage.url + CHAT, json=body(CHAT, model="xml"))
        assert entered.wait(60)
        assert http.post(stage.url + CHAT, json=body(CHAT)).is_success
        released.set()
        assert waiting.result().is_success


def test_parameters_reach_the_model_over_its_own_defaults(stage, http):
    (model := stage["hermes"]).say("a")
    changes = {"top_k": 3, "repeat_penalty": 1.5, "seed": 7, "logit_bias": {"5": -3}}
    http.post(stage.url + CHAT, json=body(CHAT, **changes, max_tokens=10**9)).raise_for_status()
    (request,) = model.requests
    assert request.sampling == {
        "temperature": 0.6,
        "top_k": 3,
        "repetition_penalty": 1.5,
        "seed": 7,
    }
    assert (request.logit_bias, request.max_tokens + len(request.prompt)) == ({5: -3}, 8192)


@pytest.mark.parametrize(
    ("path", "sign"),
    [(COMPLETIONS, ": working"), (MESSAGES, "event: ping"), (RESPONSES, "event: response.in_")],
)
def test_a_long_prefill_keeps_its_connection_alive(stage, http, path, sign, monkeypatch):
    monkeypatch.setattr(calls, "IDLE_SECONDS", 0.01)
    stage["hermes"].say(600.0)
    with http.stream("POST", stage.url + path, json=body(path, stream=True)) as response:
        signs = (line for line in response.iter_lines() if line.startswith(sign))
        assert all(next(signs) for _ in range(3))
    eventually(lambda: stage.records[-1].id == response.headers["x-request-id"])
    assert (stage.records[-1].status, stage["hermes"].open) == (499, 0)


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, RESPONSES, MESSAGES])
@pytest.mark.parametrize("reply", ["a secret", KeyError("a secret")])
def test_a_request_has_one_id_and_its_text_is_never_logged(stage, http, path, reply):
    stage["hermes"].say(reply)
    with structlog.testing.capture_logs() as lines:
        response = http.post(stage.url + path, json=body(path, "a secret"))
        given = response.headers["x-request-id"]
        eventually(lambda: stage.records[-1].id == given)
    record, status = stage.records[-1], 200 if isinstance(reply, str) else 500
    assert (record.route, record.model, record.status) == (path, "hermes", status)
    assert (response.status_code, given in response.text) == (status, True)
    assert any(line["request"] == given for line in lines)
    assert "secret" not in json.dumps(lines)


async def test_a_call_gives_what_http_would(stage):
    events, model = [], stage["hermes"]

    async def emit(event):
        events.append(event)

    model.say("Yes.")
    model.say("Yes.")
    data = json.dumps(body(COMPLETIONS, stream=True))
    whole = await calls.call(stage, COMPLETIONS, data, background=True)
    assert (whole.status, whole.body["choices"][0]["text"]) == (200, "Yes.")
    assert (await calls.call(stage, COMPLETIONS, data, emit=emit)).status == 200
    assert "".join(event["choices"][0]["text"] for event in events) == "Yes."
    assert [request.background for request in model.requests] == [True, False]
    assert (await calls.call(stage, "/v1/embeddings", data)).status == 404
    model.say(KeyError())
    assert (await calls.call(stage, COMPLETIONS, data)).status == 500


async def test_tokens_that_come_together_leave_in_one_write_as_separate_events(stage):
    writes = []

    async def write(items):
        writes.append([item["choices"][0]["text"] for item in items if isinstance(item, dict)])

    stage["hermes"].say("abcdefg")
    data = json.dumps(body(COMPLETIONS, stream=True, max_tokens=6)).encode()
    await calls.respond(stage, data, Record(COMPLETIONS), write)
    assert [*filter(None, writes)] == [["a", "b", "c"], ["d", "e", "f"], [""]]


def test_each_sdk_lists_the_models(stage):
    for sdk, kind in zip(sdks(stage.url), (Model, ModelInfo), strict=True):
        assert [valid(kind, model).id for model in sdk.models.list()] == list(stage)
        assert sdk.models.retrieve("xml").id == "xml"
    assert all(record.route != "/v1/models" for record in stage.records)


@pytest.mark.parametrize(
    ("access", "path", "headers", "status"),
    [
        (Access(), CHAT, {"host": "localhost:8080", "origin": "http://127.0.0.1:3000"}, None),
        (Access(), CHAT, {"host": "site.example"}, 403),
        (Access(), CHAT, {"host": "["}, 403),
        (Access(), CHAT, {"origin": PAGE}, 403),
        (Access(), CHAT, {"origin": "null"}, 403),
        (Access(), "/admin", {"origin": PAGE}, 403),
        (Access(origins=(PAGE,)), CHAT, {"origin": PAGE, "host": "chat.example"}, None),
        (Access(origins=(PAGE,)), CHAT, {"origin": "http://chat.example"}, 403),
        (Access("k"), CHAT, {"authorization": "bearer k", "host": "site.example"}, None),
        (Access("k"), CHAT, {"x-api-key": "k"}, None),
        (Access("k"), CHAT, {"x-api-key": "é", "authorization": "Basic k"}, 401),
        (Access("k"), "/metrics", {}, 401),
        (Access("k"), "/administer", {}, 401),
        (Access("k"), "//v1/models", {}, 401),
        (Access("k"), "/health", {"host": "site.example"}, None),
        (Access("k"), "/", {"host": "site.example"}, 403),
        (Access("k", None), "/admin/api", {"host": "site.example"}, None),
    ],
)
def test_access(access, path, headers, status):

    assert getattr(access.refusal(path, Headers(headers)), "status", None) == status


def test_only_an_allowed_page_may_read_the_api_and_never_the_admin_page(stage, http):
    routes = [Route("/admin", lambda request: Response())]
    with serving(stage, "k", origins=[f"{PAGE.upper()}/"], routes=routes) as address:

        def allowed(method, path, origin):
            headers = {"origin": origin, "access-control-request-method": "POST"}
            response = http.request(method, f"http://{address}{path}", headers=headers)
            return response.status_code, response.headers.get("access-control-allow-origin")

        assert allowed("OPTIONS", CHAT, PAGE) == (200, PAGE)
        assert allowed("POST", CHAT, PAGE) == (401, PAGE)
        assert allowed("OPTIONS", CHAT, "https://other.example") == (400, None)
        assert allowed("GET", "/admin", PAGE) == (200, None)


def certificate(path):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=localhost"), datetime.timedelta(1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    names = x509.SubjectAlternativeName([x509.DNSName("localhost")])
    signed, pem = (
        builder.add_extension(names, False).sign(key, hashes.SHA256()),
        serialization.Encoding.PEM,
    )
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    path.write_bytes(signed.public_bytes(pem) + private)
    return path


def test_https(stage, tmp_path):
    path = certificate(tmp_path / "both.pem")
    with pytest.raises(UsageError, match="not a pair"):
        tls_context(path, certificate(tmp_path / "other.pem"))
    with serving(stage, tls=tls_context(path, None)) as address:
        with pytest.raises(httpx.TransportError):
            httpx.get(f"http://{address}/health")
        stage["hermes"].say("Yes.")
        url = f"https://{address}{CHAT}".replace("127.0.0.1", "localhost")
        trusted = ssl.create_default_context(cafile=path)
        assert httpx.post(url, json=body(CHAT, stream=True), verify=trusted).text.endswith(
            "[DONE]\n\n"
        )
