"""A real model that calls a tool. Set TEST_LARGE_MODELS=1 to run it."""

import os

import pytest

from tests.api.clients import Chat
from tests.daemons import eventually

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"name": "get_weather", "description": "The weather in a city now", "parameters": CITY}]


@pytest.mark.skipif(not os.environ.get("TEST_LARGE_MODELS"), reason="downloads 6 GB")
@pytest.mark.timeout(3000)
def test_a_two_turn_tool_call(site):
    master = site.master("HuggingFaceTB/SmolLM3-3B", "--quantize=q4_0", "--context=1024")
    eventually(lambda: not master.status()["problem"], seconds=2000)
    client = Chat(master.url, "m").user("What is the weather in Copenhagen?")
    options = {"most": 50, "temperature": 0, "reasoning_effort": "none"}
    first = client.ask(True, TOOLS, **options)
    assert (first.calls, first.end) == ([("get_weather", {"city": "Copenhagen"})], "calls")
    client.answer_calls('{"celsius": 17, "sky": "fog"}')
    second = client.ask(False, TOOLS, **options)
    assert ("17" in second.text, second.calls) == (True, []), second
