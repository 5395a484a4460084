import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cake.ctl.job_file import ARRAY, MOST_LINE, batches, parse_array, pick, read_lines
from cake.service.errors import CommandError

LINES = ['{"a": "é\u2028\x85x"}', '{"b": 2}']


def read(data):
    return list(read_lines(io.BufferedReader(io.BytesIO(data))))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_how_a_file_was_saved_changes_nothing(encoding, end):
    data = end.join(["", LINES[0] + " ", " \t", "\ufeff" + LINES[1]]).encode(encoding)
    assert read(data) == [(2, LINES[0].encode()), (4, LINES[1].encode())]


def test_bad_bytes_reach_the_master_which_names_their_line():
    assert read(b'{}\n{"\xe9": 1}\n')[1] == (2, b'{"\xe9": 1}')


def test_a_line_past_the_limit_is_refused():
    with pytest.raises(CommandError, match="line 2 is over the limit of 16 MiB"):
        read(b"{}\n" + b"x" * (MOST_LINE + 1))


@pytest.mark.parametrize(
    ("array", "numbers"),
    [("2", [2]), ("1-3", [1, 2, 3]), ("9,1-2, 2-3", [1, 2, 3, 9]), ("1-10:4", [1, 5, 9])],
)
def test_an_array_counts_requests_and_not_blank_lines(array, numbers):
    lines = read("".join(f"{n}\n\n" for n in range(1, 10)).encode())
    assert [int(text) for _, text in pick(lines, parse_array(array))] == numbers


@given(st.lists(st.tuples(st.integers(1, 20), st.integers(0, 20), st.integers(1, 5)), min_size=1))
def test_an_array_picks_the_union_of_its_ranges_in_the_files_order(runs):
    array = parse_array(",".join(f"{first}-{first + more}:{step}" for first, more, step in runs))
    union = {first + offset for first, more, step in runs for offset in range(0, more + 1, step)}
    assert [number for number, _ in pick(enumerate([b""] * 40, 1), array)] == sorted(union)


def test_an_array_past_the_end_is_refused():
    with pytest.raises(CommandError, match="up to 3, but the file holds 2"):
        list(pick(read(b"1\n2\n"), parse_array("1-3")))


@given(st.text("0123456789-,: x", max_size=12))
def test_any_text_is_an_array_or_shows_the_grammar(text):
    try:
        assert all(run and run[0] >= 1 for run in parse_array(text))
    except ValueError as error:
        assert str(error) == ARRAY


def test_batches_are_bounded_in_lines_and_in_bytes():
    assert [len(b) for b in batches((n, b"x") for n in range(2500))] == [1000, 1000, 500]
    assert [len(b) for b in batches((n, bytes(600_000)) for n in range(3))] == [2, 1]
