"""Scripted replies through the real server and the real SDKs, in each dialect."""

import json

import pytest

from cake.api import calls
from cake.api.errors import ApiError
from tests.api.clients import DIALECTS, Chat, Messages, Responses, Said, sdks
from tests.scripted import FAMILIES

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"name": name, "parameters": CITY} for name in ("weather", "time")]
WEATHER, TIME = ("weather", {"city": "Zürich"}), ("time", {"city": '東京 "🍰"'})
HERMES = FAMILIES["hermes"]

each_dialect = pytest.mark.parametrize("dialect", DIALECTS)
each_way = pytest.mark.parametrize("stream", [False, True])


def talk(stage, dialect, model="hermes"):
    return dialect(stage.url, model).user("hi")


@each_dialect
@each_way
@pytest.mark.parametrize("name", FAMILIES)
def test_reasoning_text_and_two_calls(stage, dialect, stream, name):
    family, client = FAMILIES[name], talk(stage, dialect, name)
    stage[name].say(family.write("Hm.", "One moment.", [WEATHER, TIME]))
    thought = "Hm." if family.thought else ""
    assert client.ask(stream, TOOLS) == Said(thought, "One moment.", [WEATHER, TIME], "calls")
    assert len(set(client.ids)) == 2


@each_dialect
@each_way
@pytest.mark.parametrize("stop", ["<|im_end|>", "<|endoftext|>"])
def test_a_template_that_ends_inside_a_think_tag_and_two_stop_ids(stage, dialect, stream, stop):
    stage["xml"].say("Hm.\n</think>\n\nYes.", stop, "never")
    assert talk(stage, dialect, "xml").ask(stream) == Said("Hm.", "Yes.", [], "stop")


@each_dialect
@each_way
@pytest.mark.parametrize("name", ["hermes", "mistral", "harmony"])
def test_three_tool_turns_with_rewritten_ids_and_then_a_malformed_call(
    stage, dialect, stream, name
):
    write, model, client = FAMILIES[name].write, stage[name], talk(stage, dialect, name)
    for turn in range(3):
        model.say(write("Hm.", calls=[WEATHER, TIME]))
        assert client.ask(stream, TOOLS).calls == [WEATHER, TIME]
        client.rewrite_ids()
        client.answer_calls(f"rain{turn}", f"noon{turn}")
    model.say(write(calls=[("weather", {"city": "Bern"})]).replace('"Bern"', "Bern"))
    said = client.ask(stream, TOOLS)
    assert (said.calls, said.end, "Bern" in said.text) == ([], "stop", True)
    places = [model.prompt.index(f"{word}{turn}") for turn in range(3) for word in ("rain", "noon")]
    assert places == sorted(places)
    assert model.prompt.count("Zürich") == 3


def test_the_dialects_give_the_same_prompt(stage):
    model, prompts = stage["hermes"], set()
    for dialect in DIALECTS:
        client = talk(stage, dialect)
        model.say(HERMES.write("Hm.", "So.", [WEATHER]))
        client.ask(False, TOOLS)
        client.answer_calls("rain")
        model.say("It rains.")
        assert client.ask(False, TOOLS).text == "It rains."
        prompts.add(model.prompt)
    assert len(prompts) == 1
    assert "<think>Hm.</think>So." in model.prompt


@each_dialect
def test_each_tool_choice(stage, dialect):
    model, reply = stage["hermes"], HERMES.write(calls=[TIME])
    for choice, shown in [(None, 2), ("none", 0), ("required", 2), ("time", 1)]:
        model.say(reply)
        said = talk(stage, dialect).ask(True, TOOLS, choice)
        assert (said.calls, said.text) == (([TIME], "") if shown else ([], reply))
        assert model.prompt.count("'name'") == shown
        assert bool(model.requests[-1].grammar) == (choice in ("required", "time"))
    with pytest.raises(dialect.error, match="'other', which is not in tools"):
        talk(stage, dialect).ask(False, TOOLS, "other")


@pytest.mark.parametrize(
    ("dialect", "options"),
    [
        (Chat, {"parallel_tool_calls": False}),
        (Responses, {"parallel_tool_calls": False}),
        (Messages, {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}),
    ],
)
def test_one_call_at_a_time(stage, dialect, options):
    stage["hermes"].say(HERMES.write(calls=[WEATHER, TIME]))
    assert talk(stage, dialect).ask(True, TOOLS, **options) == Said("", "", [WEATHER], "calls")


def test_allowed_tools(stage):
    time = {"type": "function", "name": "time"}
    nested = {"mode": "required", "tools": [{"type": "function", "function": {"name": "time"}}]}
    for dialect, choice in [
        (Chat, {"type": "allowed_tools", "allowed_tools": nested}),
        (Responses, {"type": "allowed_tools", "mode": "required", "tools": [time]}),
    ]:
        stage["hermes"].say(HERMES.write(calls=[TIME, TIME]))
        assert talk(stage, dialect).ask(False, TOOLS, tool_choice=choice).calls == [TIME, TIME]
        assert "weather" not in stage["hermes"].prompt


def test_a_namespace_of_tools(stage):
    stage["hermes"].say(HERMES.write(calls=[("sky.weather", {})]))
    inner = [{"type": "function"} | TOOLS[0]]
    tools = [{"type": "namespace", "name": "sky", "description": "", "tools": inner}]
    (call,) = sdks(stage.url)[0].responses.create(model="hermes", input="hi", tools=tools).output
    assert (call.namespace, call.name) == ("sky", "weather")


@each_dialect
def test_a_schema_follows_the_reasoning(stage, dialect):
    stage["xml"].say('Hm.\n</think>\n\n{"city": "Bern"}')
    said = talk(stage, dialect, "xml").ask(True, schema=CITY)
    assert said == Said("Hm.", '{"city": "Bern"}', [], "stop")
    assert stage["xml"].requests[0].grammar


@each_dialect
@each_way
def test_an_answer_that_runs_out(stage, dialect, stream):
    stage["hermes"].say("<think>abc🍰")
    assert talk(stage, dialect).ask(stream, most=6) == Said("abc", "", [], "length")


@each_way
def test_a_long_call_that_runs_out_is_not_passed_off_as_whole(stage, stream):
    stage["hermes"].say(HERMES.write(calls=[("time", {"day": 1, "city": "x" * 500})]))
    said = talk(stage, Messages).ask(stream, TOOLS, most=400)
    assert said == Said("", "", [("time", {"day": 1})], "length")


@each_way
def test_a_long_call_that_goes_wrong_is_not_passed_off_as_whole(stage, stream):
    reply = HERMES.write(calls=[("time", {"city": "x" * 300, "day": 1})])
    stage["hermes"].say(reply.replace(" 1}", " today}"))
    said = talk(stage, Messages).ask(stream, TOOLS)
    assert (said.end, "today}}" in said.text) == ("stop", True)


def test_a_client_can_go_on_from_a_call_that_was_cut_off(stage):
    client, call = talk(stage, Chat), {"name": "time", "arguments": '{"city": "Be'}
    client.history.append({"role": "assistant", "tool_calls": [{"id": "a", "function": call}]})
    client.history.append({"role": "tool", "tool_call_id": "a", "content": "bad JSON"})
    stage["hermes"].say("Sorry.")
    assert client.ask(False, TOOLS).text == "Sorry."


@each_way
def test_stop_strings_end_text_but_not_reasoning(stage, stream):
    for dialect, options, end in [(Chat, "stop", "stop"), (Messages, "stop_sequences", "b c")]:
        stage["hermes"].say(HERMES.write("a b c d", "a b c d"))
        said = talk(stage, dialect).ask(stream, **{options: ["zz", "b c"]})
        assert said == Said("a b c d", "a ", [], end)


@each_dialect
def test_a_stream_that_is_cut_off_never_looks_complete(stage, dialect):
    stage["hermes"].say("Half", ApiError(503, "a node is gone"))
    with pytest.raises(dialect.error, match="a node is gone"):
        talk(stage, dialect).ask(True)


@each_dialect
def test_signs_of_life_do_not_disturb_a_stream(stage, dialect, monkeypatch):
    monkeypatch.setattr(calls, "IDLE_SECONDS", 0.01)
    stage["hermes"].say(0.05, "Ye", 0.05, "s.")
    assert talk(stage, dialect).ask(True).text == "Yes."


def test_reasoning_effort(stage):
    stage["harmony"].say("")
    talk(stage, Responses, "harmony").ask(False, reasoning={"effort": "xhigh"})
    assert "system high" in stage["harmony"].prompt
    for dialect, options in [
        (Chat, {"reasoning_effort": "none"}),
        (Chat, {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}),
        (Messages, {"thinking": {"type": "disabled"}}),
    ]:
        stage["xml"].say("Yes.")
        assert talk(stage, dialect, "xml").ask(False, **options) == Said("", "Yes.", [], "stop")


def test_reasoning_is_ended_at_its_budget(stage):
    model = stage["xml"]
    model.say("0123456789</think>{}")
    model.say('{"city": "Bern"}')
    thinking = {"type": "enabled", "budget_tokens": 4}
    said = talk(stage, Messages, "xml").ask(True, thinking=thinking, schema={"type": "object"})
    assert said == Said("0123", '{"city": "Bern"}', [], "stop")
    assert model.prompt.endswith("0123\n</think>\n\n")


@each_way
def test_thinking_that_is_omitted_still_reaches_the_next_turn(stage, stream):
    client, model = talk(stage, Messages), stage["hermes"]
    model.say(HERMES.write("Hm, é.", calls=[TIME]))
    thinking = {"type": "adaptive", "display": "omitted"}
    assert client.ask(stream, TOOLS, thinking=thinking) == Said("", "", [TIME], "calls")
    client.answer_calls("noon")
    model.say("Noon.")
    client.ask(stream, TOOLS)
    assert "<think>Hm, é.</think>" in model.prompt


def test_a_deferred_tool_is_offered_once_a_result_refers_to_it(stage):
    client, model = talk(stage, Messages), stage["hermes"]
    tools = [{"name": name, "input_schema": CITY} for name in ("time", "weather")]
    tools[1]["defer_loading"] = True
    model.say(HERMES.write(calls=[TIME]))
    client.ask(False, extra_body={"tools": tools})
    assert "weather" not in model.prompt
    client.answer_calls([{"type": "tool_reference", "tool_name": "weather"}])
    model.say(HERMES.write(calls=[WEATHER]))
    assert client.ask(False, extra_body={"tools": tools}).calls == [WEATHER]


def test_a_tools_examples_and_a_failed_status_reach_the_model(stage):
    client, model = talk(stage, Messages), stage["hermes"]
    tools = [{"name": "time", "input_schema": CITY, "input_examples": [{"city": "Bern"}]}]
    model.say(HERMES.write(calls=[TIME]))
    client.ask(False, extra_body={"tools": tools})
    assert 'Example input: {"city":"Bern"}' in model.prompt
    client.answer_calls("no clock")
    client.history[-1]["content"][0]["status"] = "failed"
    model.say("Sorry.")
    client.ask(False)
    assert "Error: no clock" in model.prompt


def test_anthropics_prefill_system_blocks_and_count(stage):
    client, model = sdks(stage.url)[1], stage["hermes"]
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "It is"}]
    request = {"model": "hermes", "system": system, "messages": messages}
    model.say(" so.")
    message = client.messages.create(max_tokens=9, **request)
    assert (message.content[0].text, "Be brief." in model.prompt) == (" so.", True)
    assert model.prompt.endswith("</think>It is")
    counted = client.messages.count_tokens(**request).input_tokens
    assert counted == message.usage.input_tokens == len(model.requests[0].prompt)
    messages[0]["content"] = "x" * 9002
    assert client.messages.count_tokens(**request).input_tokens == counted + 9000


def test_logprobs_are_those_of_the_answers_text(stage):
    client, model = sdks(stage.url)[0], stage["hermes"]
    options = {"model": "hermes", "top_logprobs": 2}
    chat = options | {"messages": [{"role": "user", "content": "hi"}], "logprobs": True}
    for _ in range(3):
        model.say(HERMES.write("Hm.", "é <b>"))
    whole = client.chat.completions.create(**chat).choices[0].logprobs.content
    with client.chat.completions.stream(**chat) as stream:
        assert stream.get_final_completion().choices[0].logprobs.content == whole
    output = client.responses.create(input="hi", **options).output[1].content[0].logprobs
    assert json.dumps([s.to_dict() for s in output]) == json.dumps([s.to_dict() for s in whole])
    assert bytes(byte for score in whole for byte in score.bytes) == "é <b>".encode()
    assert (whole[0].token, whole[0].top_logprobs[1].logprob) == ("bytes:\\xc3", -9999)
