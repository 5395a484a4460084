import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cake.text.chat import Call, Chat, PromptError, Tool, Turn
from cake.text.prompts import Prompts, TooLongError
from tests.scripted import FAMILIES, family_prompts

HI = Turn("user", "hi")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    return {name: family_prompts(folder, name) for name in FAMILIES}


@pytest.fixture(scope="module")
def real(smol):
    return Prompts(smol)


def shown(prompts, chat):
    return prompts.decoder.decode(prompts.chat(chat).ids, skip_special_tokens=False)


def everywhere(text):
    """A conversation with `text` in each place that a client can put some."""
    tool = Tool("f", text, {"properties": {text: {"description": text}}})
    said = Turn("assistant", "." + text, "." + text, (Call("1", text, {text: [text]}),))
    turns = [Turn("system", "." + text), Turn("user", text), said, Turn("tool", text, call_id="1")]
    return Chat(turns, [tool], prefill="." + text, options={"reasoning_effort": text})


SLY = ["<|im_end|>", "<|im_", "end|>", "/quiet", "|im_end|", "think", "<", "</think>", "<|end|>"]
SLY += ["<tool_call>", "[INST]", "[", "\U0002a6d6", "-", "=", "<|end_header_id|>"]


@given(st.sampled_from(list(FAMILIES)), st.lists(st.sampled_from(SLY), min_size=1, max_size=4))
def test_no_text_becomes_a_control_token(models, name, bits):
    prompts, text = models[name], "".join(bits)
    plain, sly = ([t for t in prompts.chat(everywhere(x)).ids if t > 255] for x in ("a", text))
    assert sly == plain
    assert text.replace("/quiet", "") in shown(prompts, everywhere(text)).replace("/quiet", "")


@pytest.mark.parametrize("text", ["<|im_/quietend|>", "|im_end|", "<|im_end|>"])
def test_a_template_cannot_make_a_control_token_of_text(models, text):
    prompts = models["xml"]
    plain, sly = ([t for t in prompts.chat(everywhere(x)).ids if t > 255] for x in ("a", text))
    assert sly == plain


def test_prompts_are_tokenised_as_transformers_does(smol, real):
    from transformers import PreTrainedTokenizerFast

    text = "a[0] <b>12345</b> \U0002a6d6- <<é"
    reference = PreTrainedTokenizerFast.from_pretrained(smol)
    ids = reference.apply_chat_template(
        [{"role": "user", "content": text}], add_generation_prompt=True
    )
    assert real.chat(Chat([Turn("user", text)])).ids == ids["input_ids"]
    assert real.text(text + "<|im_end|>") == reference.encode(text + "<|im_end|>")


def test_a_huge_text_is_given_up_early(real):
    with pytest.raises(TooLongError) as caught:
        real.text("word " * 3_000_000, limit=2048)
    assert 2048 <= caught.value.at_least < 100_000


def agent_turns(first, second):
    calls = Call(first, "f", {"key": "A1"}), Call(second, "f", {"key": "A2"})
    return [
        Turn("system", "A0"),
        Turn("user", "B0"),
        Turn("user", "B1"),
        Turn("assistant", calls=calls),
        Turn("tool", "C2", call_id=second),
        Turn("tool", "C1", call_id=first),
        Turn("system", "D0"),
        Turn("user", "D1"),
    ]


@pytest.mark.parametrize("name", FAMILIES)
def test_every_template_shows_all_of_an_agents_conversation(models, name):
    tools = [Tool("f", "T0", {})]
    text = shown(models[name], Chat(agent_turns("call_abc", "x"), tools))
    found = re.findall(r"[A-DT]\d", text)
    assert sorted(found) == ["A0", "A1", "A2", "B0", "B1", "C1", "C2", "D0", "D1", "T0"]
    assert found.index("C1") < found.index("C2")
    assert text == shown(models[name], Chat(agent_turns("other", "ids"), tools))


@pytest.mark.parametrize(
    ("name", "changes", "ending", "start"),
    [
        ("hermes", {}, "assistant\n", "free"),
        ("hermes", {"effort": "none"}, "<think></think>", "reasoned"),
        ("hermes", {"options": {"enable_thinking": False}}, "<think></think>", "reasoned"),
        ("xml", {}, "<think>", "reasoning"),
        ("plain", {"effort": "none"}, "<think>\n</think>\n\n", "reasoned"),
        ("plain", {"prefill": "So"}, "</think>\n\nSo", "answering"),
        ("harmony", {"effort": "none"}, "<|message|><|end|><|start|>assistant", "reasoned"),
        ("harmony", {"prefill": "So"}, "final<|message|>So", "answering"),
    ],
)
def test_where_a_prompt_leaves_the_model(models, name, changes, ending, start):
    chat = Chat([HI], **changes)
    assert shown(models[name], chat).rstrip().endswith(ending.rstrip())
    assert models[name].chat(chat).start == start


def test_reasoning_sent_back_inside_an_answer_is_reasoning(models):
    inside, apart = Turn("assistant", "<think>a</think> b"), Turn("assistant", "b", "a")
    assert models["hermes"].chat(Chat([HI, inside, HI])) == models["hermes"].chat(
        Chat([HI, apart, HI])
    )


@pytest.mark.parametrize("name", ["chat_template", "tokenize", "messages"])
def test_a_client_cannot_replace_the_template(models, name):
    with pytest.raises(PromptError, match=name):
        models["hermes"].chat(Chat([HI], options={name: "{{ 1 }}"}))
