"""Both pages in Chromium, the admin API and the metrics, on one cluster of two workers."""

import json
import re
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import httpx
import pytest
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

from tests.api.web.one_answer import save_with_answer
from tests.daemons import Site, eventually

KEY = "the-api-key"
HOSTILE = '<img src=x onerror=alert(1)>/"a"?#'
SCRIPT = [
    *("<think>", "Folded away.", "</think>"),
    "**Bold** and `code`\n\n```python\nprint('<b>')\n```\n\n",
    f"<script>alert(2)</script>\n\n{HOSTILE}\n\n\x1b[2J\n\n",
    "[run](javascript:alert(3)) ![leak](http://127.0.0.1:1/x.png) [safe](http://127.0.0.1:1/)",
]


@pytest.fixture(scope="module")
def cluster(smol, tmp_path_factory):
    model = save_with_answer(tmp_path_factory.mktemp("scripted"), smol, SCRIPT)
    with Site() as site:
        workers = [site.worker("attic"), site.worker("other", f"--name={HOSTILE}")]
        options = "--no-local-worker", "--strategy=proportional"
        yield site.master(model, *options, workers=workers, CAKE_API_KEY=KEY), workers


@pytest.fixture
def master(cluster):
    return cluster[0].healthy()


def token(master):
    return (master.state / "admin-token").read_text().strip()


def bearer(secret):
    return {"Authorization": f"Bearer {secret}"}


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def card(page, name):
    return page.get_by_role("article", name=name, exact=True)


def sign_in(page, master):
    page.goto(master.ctl("admin").stdout.strip())
    expect(card(page, "attic")).to_be_visible()


def open_chat(page, master):
    page.goto(master.url)
    page.get_by_label("API key", exact=True).fill(KEY)
    page.keyboard.press("Enter")
    expect(page.get_by_label("Model")).to_have_value("m")


def ask(page, question):
    """The request that the page made."""
    page.get_by_label("Message").fill(question)
    with page.expect_request("**/chat/completions") as request:
        page.keyboard.press("Enter")
    return request.value.post_data_json


def complete(master):
    body = {"model": "m", "prompt": "word " * 80}
    return httpx.post(f"{master.url}/v1/completions", json=body, headers=bearer(KEY), timeout=90)


def fits_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 700})
    return page.evaluate("document.documentElement.scrollWidth") == 360


def test_chatting(page, master):
    page.goto(master.url)
    page.get_by_label("API key", exact=True).fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_text("That is not the API key")).to_be_visible()
    open_chat(page, master)
    button(page, "Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Temperature").fill("0")
    page.keyboard.press("Enter")
    first = ask(page, "<i>Hello</i>")
    assert (first["temperature"], first["messages"][0]["content"]) == (0, "Be brief.")
    reply = card(page, "Answer")
    expect(reply).to_contain_text(re.compile(r"[1-9][\d.]* tokens/s · 7 tokens"))
    expect(reply.locator("strong")).to_have_text("Bold")
    expect(reply.locator("pre code")).to_have_text("print('<b>')")
    expect(reply.get_by_text("Folded away.")).to_be_hidden()
    reply.get_by_text("Reasoning").press("Enter")
    expect(reply.get_by_text("Folded away.")).to_be_visible()
    page.context.grant_permissions(["clipboard-read"])
    button(page, "Copy the code").click()
    assert page.evaluate("navigator.clipboard.readText()") == "print('<b>')"

    second = ask(page, "And then?")
    assert [m["role"] for m in second["messages"]] == ["system", "user", "assistant", "user"]
    with page.expect_request("**/chat/completions") as again:
        button(page, "Regenerate").click()
    assert again.value.post_data_json == second
    expect(reply.last).to_contain_text("tokens/s")
    page.reload()
    expect(card(page, "Question")).to_have_text(["<i>Hello</i>", "And then?"])
    button(page, "New chat").click()
    expect(reply).to_have_count(0)
    button(page, "<i>Hello</i>").click()
    expect(reply).to_have_count(2)
    button(page, "Delete “<i>Hello</i>”").click()
    button(page, "Delete").click()
    page.reload()
    expect(page.get_by_text("What would you like to ask?")).to_be_visible()
    expect(button(page, "<i>Hello</i>")).to_have_count(0)


def test_a_hostile_reply_stays_text(page, master):
    open_chat(page, master)
    ask(page, "Hello")
    reply = card(page, "Answer")
    expect(reply).to_contain_text("tokens/s")
    assert {"<script>alert(2)</script>", HOSTILE} <= set(reply.inner_text().splitlines())
    assert reply.locator("img, script").count() == 0
    assert reply.locator("a[href]").all_inner_texts() == ["leak", "safe"]
    assert fits_a_phone(page)
    policy = httpx.get(master.url).headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    printed = master.ctl("run", "m", "Hello").stdout
    assert printed.strip() == "".join(SCRIPT[3:]).replace("\x1b", "")
    cut = master.ctl("run", "m", "Hello", "--max-tokens=2")
    assert (cut.returncode, cut.stdout, "before the answer began" in cut.stderr) == (1, "", True)


def test_signing_in(page, master):
    page.goto(f"{master.url}/admin")
    page.get_by_label("Admin token").fill(KEY)
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_have_text("That is not the admin token.")
    page.get_by_label("Admin token").fill(token(master))
    page.keyboard.press("Enter")
    expect(card(page, "attic")).to_be_visible()
    page.reload()
    button(page, "Sign out").click()
    expect(page.get_by_label("Admin token")).to_be_visible()
    page.goto(link := master.ctl("admin").stdout.strip())
    button(page, "Sign out").click()
    expect(page.get_by_label("Admin token")).to_be_visible()
    assert page.url == f"{master.url}/admin"
    page.goto(link)
    expect(page.get_by_role("alert")).to_contain_text("That link has been used")
    assert not any(secret in master.log_text() for secret in (token(master), link.split("#")[1]))


def test_a_forged_post_is_refused(page, master, tmp_path):
    """From another port of the same host, to which the browser does give the cookie."""
    sign_in(page, master)
    target = f"{master.url}/admin/api/unload"
    (tmp_path / "index.html").write_text(f"<form method=post action={target}><button>Go</button>")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{other.server_port}")
        other.shutdown()
    forged = {"method": "POST", "mode": "no-cors", "credentials": "include", "body": '{"id":"m"}'}
    page.evaluate("([url, options]) => fetch(url, options).catch(() => {})", [target, forged])
    with page.expect_response(target) as response:
        button(page, "Go").click()
    assert (response.value.status, response.value.json()["error"]["code"]) == (403, "csrf")
    assert page.request.get(f"{master.url}/admin/api/overview").status == 403
    assert master.status()["problem"] is None and master.model()["id"] == "m"


def test_the_admin_api_always_needs_the_admin_token(master):
    def put(node, body, headers):
        url = f"{master.url}/admin/api/nodes/{quote(node, safe='')}/build"
        return httpx.put(url, content=body, headers=headers, timeout=90)

    auto, admin = '{"build": "auto"}', bearer(token(master))
    for headers in ({}, bearer(KEY), {"Authorization": "Bearer"}, bearer(token(master)[:-1])):
        assert put("attic", auto, headers).status_code == 401
    assert put(HOSTILE, auto, admin).json()["node"] == HOSTILE
    assert "the admin API, from 127.0.0.1" in master.log_text()
    for node, body, status, cause in [
        ("cellar", auto, 404, "no node named 'cellar'"),
        ("attic", '{"build": "cu11"}', 400, "one of auto, cu13, cu129, none"),
        ("attic", "cu13", 400, "JSON"),
        ("attic", " " * 70_000, 413, "Too Large"),
    ]:
        refusal = put(node, body, admin)
        assert (refusal.status_code, cause in refusal.text) == (status, True), refusal.text
    assert (master.state / "admin-token").stat().st_mode & 0o777 == 0o600


def test_choosing_a_build_for_a_node_with_a_hostile_name(page, master):
    sign_in(page, master)
    node = card(page, HOSTILE)
    expect(node.get_by_role("heading")).to_have_text(HOSTILE)
    for build, state in [("none", "drained"), ("auto", "up")]:
        node.get_by_label("Build choice").select_option(build)
        with page.expect_response("**/overview"):  # which must leave the choice as it is
            pass
        button(node, "Apply").press("Enter")
        expect(page.get_by_role("status")).to_contain_text(f"{HOSTILE} is set to {build}.")
        expect(node.locator(".state")).to_have_text(state)
        assert master.node(HOSTILE)["build_choice"] == build
    master.ctl("engine-build", "attic", "auto")
    expect(page.get_by_role("region", name="Activity")).to_contain_text("attic is set to auto")
    assert page.locator("main img").count() == 0
    assert fits_a_phone(page)


def test_a_node_dies_and_the_page_shows_it(page, master, cluster):
    sign_in(page, master)
    attic, stages = cluster[1][0], card(page, "m").locator(".stage h4")
    expect(stages).to_have_count(2)
    complete(master)
    expect(card(page, "m").get_by_text("bottleneck")).to_have_count(1)
    expect(page.locator(".chart", has_text="Answers")).to_contain_text("peak")
    for process in attic.family():
        process.kill()
    attic.process.wait()
    try:
        expect(card(page, "attic").locator(".state")).to_have_text("down")
        expect(stages).to_have_text([HOSTILE])
        expect(page.get_by_text("1 of 2 up")).to_be_visible()
        assert "let TCP through to 127.0.0.1" in master.ctl("doctor").stdout
    finally:
        attic.start()
    expect(card(page, "attic").locator(".state")).to_have_text("up")


def test_planning_loading_stopping_an_answer_and_unloading(page, master, tiny):
    sign_in(page, master)
    button(page, "Load a model").click()
    source, name = page.locator("input[name=source]"), f"<u>{HOSTILE}"
    source.fill("/no/such/model")
    source.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("no such file or folder")
    source.fill(str(tiny))
    page.get_by_label("Name in the API").fill(name)
    page.get_by_label("Placement").select_option("auto")
    source.press("Enter")
    expect(page.get_by_role("dialog").get_by_role("table")).to_contain_text("cpu")
    assert len(master.status()["models"]) == 1
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_have_text(f"{name} is loaded, and answers.")

    open_chat(page, master)
    page.get_by_label("Model").select_option(name)
    ask(page, "Go on for ever")
    expect(card(page, "Answer").locator(".block").first).to_be_visible()
    button(page, "Stop").click()
    expect(card(page, "Answer")).to_contain_text("Stopped")
    eventually(lambda: any(line.get("status") == 499 for line in master.logs()))

    page.get_by_role("link", name="Cluster").click()
    button(card(page, name), "Unload").click()
    button(page.get_by_role("dialog"), "Unload").click()
    expect(page.get_by_role("status")).to_have_text(f"{name} is unloaded.")
    expect(card(page, name)).to_have_count(0)


def test_a_job_is_shown(page, master, tmp_path):
    sign_in(page, master)
    line = {"custom_id": "a", "method": "POST", "url": "/v1/completions"}
    (path := tmp_path / "job").write_text(
        json.dumps(line | {"body": {"model": "m", "prompt": "a"}})
    )
    master.ctl("submit", path, "--name", HOSTILE)
    expect(page.get_by_role("region", name="Jobs")).to_contain_text(
        re.compile(f"completed.*{re.escape(HOSTILE)}.*1 of 1")
    )


def test_metrics_count_what_was_answered(master):
    def scrape():
        text = httpx.get(f"{master.url}/metrics", headers=bearer(KEY)).text
        return [s for family in text_string_to_metric_families(text) for s in family.samples]

    def total(samples, name, **labels):
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    assert httpx.get(f"{master.url}/metrics").status_code == 401
    eventually(lambda: len(master.model()["stages"]) == 2 and master.model()["state"] == "ready")
    before, responses, after = scrape(), [complete(master) for _ in range(2)], scrape()
    usages = [response.json()["usage"] for response in responses]
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    expected = {
        "cake_requests_total": 2,
        "cake_time_to_first_token_seconds_count": 2,
        "cake_time_between_tokens_seconds_count": 2 * len(SCRIPT),
        "cake_prompt_tokens_total": sum(usage["prompt_tokens"] for usage in usages),
        "cake_generated_tokens_total": sum(usage["completion_tokens"] for usage in usages),
        "cake_cached_tokens_total": cached,
    }
    assert {
        n: total(after, n, model="m") - total(before, n, model="m") for n in expected
    } == expected
    assert cached and 0 < total(after, "cake_prefix_hit_ratio") < 1
    for name in ("stage_busy_seconds_total", "stage_sent_bytes_total", "device_memory_bytes"):
        assert total(after, f"cake_{name}", node=HOSTILE) > 0
    assert responses[0].headers["x-request-id"] in master.log_text()
