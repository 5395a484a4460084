"""Reasoning and tool calls in each family's markup, and the grammars that force them."""

import json
import random
from itertools import groupby

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cake.text.chat import Chat, PromptError, Tool, Turn
from cake.text.constraints import grammar
from cake.text.markup import MARKERS
from cake.text.reader import Reader
from cake.text.scanner import Scanner
from tests.scripted import END, FAMILIES, family_prompts, matcher

SCHEMA = {
    "type": "object",
    "properties": {
        "path": {"type": "string"},
        "lines": {"type": "array", "items": {"$ref": "#/$defs/line"}, "maxItems": 2},
        "mode": {"anyOf": [{"enum": ["r", "w"]}, {"type": "null"}]},
        "force": {"type": "boolean"},
    },
    "required": ["path"],
    "additionalProperties": False,
    "$defs": {"line": {"type": "integer", "minimum": 0, "maximum": 99}},
}
TOOLS = Tool("edit", "", SCHEMA), Tool("now", "", {"additionalProperties": False})
EDIT = "edit", {"path": '12\n"é}🍰\\', "lines": [1, 2], "mode": None, "force": True}
LONG = "edit", {"path": "a line, with <b>tags</b>\n" * 12}
MIXED = "edit", {"lines": [-1.5e-9, {"é": [None, "\t"]}] * 9, "path": "\\🍰" * 9}
NOW = "now", {}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    return {name: family_prompts(folder, name) for name in FAMILIES}


def chat(**changes):
    return Chat([Turn("user", "hi")], **({"tools": TOOLS} | changes))


def seen(prompts, text):
    for marker in MARKERS:
        text = text.replace(marker, prompts.markup.seen(marker))
    return text


def read(prompts, pieces, asked=None, start=None):
    """A list of (kind, text), in which a whole call is ("called", name, arguments)."""
    asked = asked or chat()
    reader = Reader(prompts.markup, asked, start or prompts.chat(asked).start)
    out = [piece for text in pieces for piece in reader.feed(text)] + reader.feed("", last=True)
    parts = []
    for kind, run in groupby(out, lambda piece: piece.kind):
        parts.append((kind, "".join(piece.text for piece in run)))
        if kind == "called":
            parts[-3:] = [("called", parts[-3][1], json.loads(parts[-2][1]))]
    return parts


def however_cut(prompts, reply, asked=None):
    text, start = seen(prompts, reply), prompts.chat(asked or chat()).start
    whole = read(prompts, text, asked, start)
    for at in range(len(text) + 1):
        assert read(prompts, [text[:at], text[at:]], asked, start) == whole, at
    return whole


@pytest.mark.parametrize("name", FAMILIES)
def test_a_template_gives_away_its_style(models, name):
    assert models[name].markup.style == FAMILIES[name].style


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    ("text", "calls"), [("a < b [c] {d}\n", []), ("", [EDIT, NOW]), ("Let me see.", [LONG, EDIT])]
)
def test_replies_split_at_every_offset(models, name, text, calls):
    family = FAMILIES[name]
    expected = [("reasoning", "1 < 2")] * bool(family.thought) + [("text", text)] * bool(text)
    reply = family.write("1 < 2", text, calls)
    assert however_cut(models[name], reply) == expected + [("called", *call) for call in calls]


@pytest.mark.parametrize(
    ("name", "reply", "call"),
    [
        ("hermes", '<tool_call>{"arguments": {"path": "a"}, "name": "edit"}</tool_call>', None),
        ("hermes", '<tool_call>{"name": "edit", "arguments": "{\\"path\\": \\"a\\"}"}', None),
        ("hermes", '<tool_call>{"name": "edit", "arguments": {"path": "a"}</tool_call>', None),
        ("hermes", '<tool_call>{"name": "now"}</tool_call>', NOW),
        (
            "hermes",
            '<tool_call>{"name": "edit", "arguments": {"path": "</tool_call>\n"}}</tool_call>',
            ("edit", {"path": "</tool_call>\n"}),
        ),
        ("xml", "</think><function=edit><parameter=path>a</parameter></function>", None),
        (
            "xml",
            "</think><function=edit><parameter=force>\nTrue\n</parameter>"
            "<parameter=mode>\n5\n</parameter><parameter=lines>\nall\n</parameter></function>",
            ("edit", {"force": True, "mode": "5", "lines": "all"}),
        ),
        ("llama", ' {"type": "function", "name": "edit", "parameters": {"path": "a"}}', None),
        ("mistral", '[TOOL_CALLS]edit[ARGS]{"path": "a"}', None),
        ("mistral-list", '[TOOL_CALLS] [{"name": "now", "arguments": {}, "id": "abc"}]', NOW),
        ("harmony", ' to=functions.edit<|channel|>commentary json<|message|>{"path": "a"}', None),
    ],
)
def test_other_ways_in_which_models_write_calls(models, name, reply, call):
    assert however_cut(models[name], reply) == [("called", *(call or ("edit", {"path": "a"})))]


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("hermes", "Write <tool_call> to call, and <think> to think. "),
        ("hermes", ' <tool_call>\n{"name": "edit", "arguments": {"path": a}}\n</tool_call>'),
        ("hermes", '<tool_call>{"name": "rm", "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "edit", "arguments": {"path": "\\ud800"}}'),
        ("hermes", '<tool_call>{"name": "edit", "arguments": {"path": "cut o'),
        ("hermes", '<tool_call>{"name": "edit", "arguments": [1]}'),
        ("llama", '{"name": "edit", "age": 3}'),
        ("llama", '{"name": "Paris"} is JSON'),
        ("harmony", "no header"),
    ],
)
def test_what_is_not_a_call_stays_text(models, name, reply):
    assert however_cut(models[name], reply) == [("text", reply)]


def test_a_good_call_after_a_bad_one(models):
    bad = '<tool_call>{"name": "now", "arguments": {"a</tool_call>'
    reply = bad + FAMILIES["hermes"].write(calls=[NOW])
    assert however_cut(models["hermes"], reply) == [("text", bad), ("called", *NOW)]


def test_json_may_quote_a_marker(models):
    reply = json.dumps({"code": "<tool_call><function=now></function>"})
    assert however_cut(models["xml"], f"</think>{reply}", chat(schema={})) == [("text", reply)]


def test_a_special_marker_that_is_spelt_out_is_text(models):
    prompts = models["harmony"]
    pieces = [seen(prompts, "<|channel|>final<|message|>"), "a <|end|> b"]
    assert read(prompts, pieces) == [("text", "a <|end|> b")]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_long_call_streams_and_is_not_called_whole_if_cut_off(models, name):
    reply = seen(models[name], FAMILIES[name].write("x", calls=[LONG]))
    *_, call, (kind, arguments) = read(models[name], reply[: reply.rindex("tags")])
    assert (call, kind) == (("call", "edit"), "arguments")
    assert arguments == json.dumps(LONG[1]).rpartition("tags")[0]


BITS = [*MARKERS, *'{}[]",:;> \n\\', '"name": "now"', '"arguments": ', "to=functions.now", "now"]
BITS += ["<function=edit>", "<parameter=path>", "</parameter>", "</function>", "analysis"]


BITS += ["é", "1", "-", "tru", "\\u00e9", "\\ud83c", "\\udf70", " " * 120, "[" * 120, "word " * 60]


@st.composite
def replies(draw):
    """A family's name, and a proper reply in which some stretches are replaced by bits of any."""
    name = draw(st.sampled_from(list(FAMILIES)))
    calls = draw(st.lists(st.sampled_from([EDIT, LONG, NOW, MIXED]), max_size=2))
    text = FAMILIES[name].write("Hm.", draw(st.sampled_from(["", "So."])), calls)
    for _ in range(draw(st.integers(0, 3))):
        at, lost = draw(st.integers(0, len(text))), draw(st.sampled_from([0, 1, 9, 999]))
        bits = draw(st.lists(st.sampled_from(BITS), max_size=8))
        text = text[:at] + "".join(bits) + text[at + lost :]
    return name, text


@given(replies(), st.integers(1, 40))
def test_any_reply_is_read_the_same_however_it_is_cut(models, reply, size):
    prompts = models[reply[0]]
    text = seen(prompts, reply[1])
    parts = read(prompts, [text])
    assert parts == read(prompts, [text[at : at + size] for at in range(0, len(text), size)])
    assert json.dumps(parts, ensure_ascii=False).encode()  # which has no sign in it


def test_white_space_is_not_held_back_for_ever(models):
    reader = Reader(models["hermes"].markup, chat(), "answering")
    assert reader.feed(" " * 150) == [("text", " " * 50)]


def test_a_long_call_that_breaks_gives_way_to_a_good_one(models):
    begun = json.dumps(LONG[1]).removesuffix("}")
    reply = f'<tool_call>{{"name": "edit", "arguments": {begun}<tool_call>{{"name": "now"}}'
    expected = [("call", "edit"), ("arguments", begun), ("called", *NOW)]
    assert however_cut(models["hermes"], reply) == expected


@pytest.mark.parametrize(
    ("name", "start", "repeated"),
    [
        ("hermes", "", '<tool_call>{"a": ['),
        ("hermes", '<tool_call>{"name": "edit", "arguments": {"lines": [', "1, "),
        ("xml", "</think>", "<function=edit><parameter=lines>"),
        ("mistral", "", "[TOOL_CALLS]a"),
    ],
)
def test_a_model_that_loops_costs_the_same_for_each_token(
    models, monkeypatch, name, start, repeated
):
    def work(size):
        """How many characters are looked at."""
        sizes = []

        def take(scanner, count):
            sizes.append(len(scanner.rest))
            return taking(scanner, count)

        monkeypatch.setattr(Scanner, "take", take)
        piece = seen(models[name], repeated)
        read(models[name], [start, *[piece] * (size // len(piece))])
        return sum(sizes)

    taking = Scanner.take
    assert work(20_000) < 15 * work(2_000)


def obeys(prompts, asked, reply):
    lark = grammar(asked, prompts.markup, prompts.chat(asked).start)
    follower = matcher(prompts, lark)
    assert not follower.is_error(), follower.get_error()
    return follower.consume_tokens(prompts.decoder.encode(reply + END).ids)


@pytest.mark.parametrize("name", FAMILIES)
def test_grammars_allow_what_was_asked_for_and_nothing_else(models, name):
    prompts, write = models[name], FAMILIES[name].write
    wrong, several = ("edit", {"lines": [1]}), name not in ("llama", "harmony")
    forced, once = chat(must_call=True), chat(must_call=True, parallel=False)
    strict = chat(tools=[Tool("edit", "", SCHEMA, strict=True)])
    either = chat(schema={"type": "array"})
    for asked, reply, allowed in [
        (forced, write("hm", calls=[EDIT]), True),
        (forced, write("hm", calls=[LONG, NOW]), several),
        (forced, write("hm", calls=[wrong]), False),
        (forced, write("hm", "no"), False),
        (once, write("hm", calls=[NOW]), True),
        (once, write("hm", calls=[NOW, NOW]), False),
        (strict, write("hm", "no"), True),
        (strict, write("hm", "so" * several, [EDIT]), True),
        (strict, write("hm", "so" * several, [wrong]), False),
        (either, write("hm", "[1, 2]"), True),
        (either, write("hm", calls=[NOW]), True),
        (either, write("hm", "{}"), False),
        (either, write("hm", f"[{' ' * 100}]"), False),
    ]:
        assert obeys(prompts, asked, reply) == allowed, reply


@pytest.mark.parametrize("name", FAMILIES)
def test_whatever_a_grammar_forces_is_read_as_calls(models, name):
    prompts, rng = models[name], random.Random(0)
    schema = SCHEMA | {"properties": SCHEMA["properties"] | {"path": {"enum": ["a", "5"]}}}
    asked = chat(tools=[Tool("edit", "", schema), TOOLS[1]], must_call=True, effort="none")
    compiled = matcher(prompts, grammar(asked, prompts.markup, prompts.chat(asked).start))
    for _ in range(20):
        follower, tokens = compiled.deep_copy(), []
        while not follower.is_stopped():
            mask = int.from_bytes(follower.compute_bitmask(), "little")
            tokens.append(rng.choice([t for t in range(mask.bit_length()) if mask >> t & 1]))
            follower.consume_token(tokens[-1])
        text = prompts.decoder.decode(tokens, skip_special_tokens=False).removesuffix(END)
        parts = read(prompts, seen(prompts, text), asked)
        assert {part[0] for part in parts} == {"called"}, text
        assert all(part[1] == "now" or part[2]["path"] in ("a", "5") for part in parts)


def test_a_strict_limit_that_bare_strings_cannot_keep_is_refused(models):
    tool = Tool("f", "", {"properties": {"a": {"type": "string", "pattern": "x"}}}, strict=True)
    with pytest.raises(PromptError, match="pattern"):
        grammar(chat(tools=[tool]), models["xml"].markup, "free")


def test_bare_arguments_repeat_only_the_definitions_they_use_and_up_to_a_limit(models):
    def lark(each):
        own = {str(number): each | {"title": str(number)} for number in range(100)}
        schema = {"properties": own, "$defs": {"a": {"description": "x" * 100_000}}}
        return grammar(chat(tools=[Tool("f", "", schema)]), models["xml"].markup, "free")

    assert len(lark({"type": "integer"})) < 100_000
    with pytest.raises(PromptError, match="8 MiB"):
        lark({"items": {"$ref": "#/$defs/a"}})
