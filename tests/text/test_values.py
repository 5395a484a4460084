import json

from hypothesis import given
from hypothesis import strategies as st
from pydantic_core import from_json

from cake.text.scanner import Scanner
from cake.text.values import INVALID, parsed, read_value

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)
BITS = [*'{}[]",: \\\n0-.e', "1", "true", "NaN", '"a"', '"a":', "\\u00e9", "\\ud83c", "\\udf70"]


def read(pieces):
    """What is passed on, and whether it is whole."""
    scanner, passed, whole = Scanner(), [], []

    def parse():
        whole.append((yield from read_value(scanner, passed.append)))

    parser = parse()
    for piece in pieces:
        scanner.feed(parser, piece, last=False)
    scanner.feed(parser, "", last=True)
    return "".join(passed), *whole


@given(VALUES, st.booleans(), st.sampled_from([None, 1]))
def test_json_is_passed_on_as_it_is(value, in_ascii, indent):
    text = json.dumps(value, ensure_ascii=in_ascii, indent=indent)
    assert read(text + ", more") == read([text]) == (text, True)


@given(st.lists(st.sampled_from(BITS), max_size=12))
def test_only_the_start_of_a_valid_value_is_passed_on(bits):
    text = "[" + "".join(bits)
    passed, whole = read(text)
    assert read([text]) == (passed, whole)
    assert isinstance(from_json(passed, allow_partial=True), list)
    assert whole == (parsed(passed) is not INVALID)
    assert whole or parsed(text) is INVALID
