import json
import sqlite3
import stat
import tracemalloc
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cake.master.jobs.lines import LineError, Output, parse_line
from cake.master.jobs.store import Job, Store
from cake.master.state import Wanted
from cake.service.daemon import FatalError

SPLICES = [
    b"\\ud800",
    b"\\u0000",
    b"e999",
    b"9" * 5000,
    b"\xef\xbb\xbf",
    b'", "body": "',
    b"[" * 300,
]


def line(name, **changes):
    body = {"model": "m", "prompt": "word " * 100}
    request = {"custom_id": str(name), "method": "POST", "url": "/v1/completions", "body": body}
    return json.dumps(request | changes).encode()


async def submit(store, count):
    upload = await store.begin()
    for first in range(1, count + 1, 1000):
        await store.add(upload, [(n, line(n)) for n in range(first, min(first + 1000, count + 1))])
    job = Job(id=upload.id, name=None, wanted=Wanted(id="m", source="m"), total=upload.total)
    await store.save(job)
    return job


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b'{"custom_id": "a",', "not JSON"),
        (b'{"a":' * 100_000, "not JSON"),
        (b'{"a": NaN}', "not JSON"),
        (b'{"\xe9": 1}', "not UTF-8"),
        (b" " * (17 << 20), "over the limit"),
        (b"[", "JSON array"),
        (b"null", "one JSON object"),
        (line(1, custom_id=1), "custom_id"),
        (line(1, method="GET"), "method"),
        (line(1, url="/v1/embeddings"), "url must be one of"),
        (line(1, body="text"), "body: must be an object"),
        (line(1, body={}), "body.model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_line_names_its_fault(text, cause):
    with pytest.raises(LineError, match=cause):
        parse_line(1, text)


@given(st.integers(0, 110), st.integers(0, 5), st.binary(max_size=4) | st.sampled_from(SPLICES))
def test_a_damaged_line_is_read_as_json_reads_it_or_is_refused(place, cut, splice):
    whole = line("a", body={"model": "m", "n": 1})
    text = whole[:place] + splice + whole[place + cut :]
    with suppress(LineError):
        found, model = parse_line(1, text)
        meant = json.loads(text)
        assert (found.custom_id, model) == (meant["custom_id"], meant["body"]["model"])
        assert json.loads(found.body) == meant["body"]


SCALARS = st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()


@given(st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner)))
def test_a_body_reaches_the_api_unchanged(value):
    body = {"model": "m", "value": value}
    assert json.loads(parse_line(1, line(1, body=body))[0].body) == body


async def test_each_bad_line_is_named_even_across_batches(tmp_path):
    store = Store(tmp_path / "jobs")
    await store.add(upload := await store.begin(), [(1, line("a"))])
    with pytest.raises(LineError) as caught:
        await store.add(
            upload, [(3, line("a")), (4, line("b")), (5, line("c", body={"model": "n"}))]
        )
    repeated, other = str(caught.value).splitlines()
    assert repeated == "line 3: custom_id 'a' repeats line 1"
    assert other.startswith("line 5: its model is 'n'")


async def test_a_line_has_one_result_and_the_rest_are_pending_after_a_restart(tmp_path):
    store = Store(tmp_path / "jobs")
    job = await submit(store, 4)
    await store.record(job, [Output(3, b"third\n", False), Output(1, b"first\n", True)])
    await store.record(job, [Output(3, b"again\n", True)])
    await store.add(await store.begin(), [(1, line("never submitted"))])
    store = Store(tmp_path / "jobs")
    assert store.jobs == {job.id: job}
    assert (job.done, job.failed) == (2, 1)
    assert [line.number async for line in store.pending(job)] == [2, 4]
    assert [page async for page in store.results(job)] == [b"first\nthird\n"]
    await store.purge([])
    assert (
        sqlite3.connect(tmp_path / "jobs").execute("SELECT job FROM requests").fetchall()
        == [(job.id,)] * 4
    )
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {0o600}


async def test_memory_does_not_grow_with_a_job_and_deleting_it_frees_the_disk(tmp_path):
    store, peaks = Store(tmp_path / "jobs"), []
    for count in (2000, 12_000):
        tracemalloc.start()
        job = await submit(store, count)
        assert sum([1 async for _ in store.pending(job)]) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        await store.forget(job)
    assert peaks[1] < 1.3 * peaks[0]
    await store.purge([])
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 100_000
    assert (await store.begin()).id == 3


def test_a_store_that_cannot_be_read_is_left_alone(tmp_path):
    (tmp_path / "damaged").write_bytes(b"not a database" * 100)
    with pytest.raises(FatalError, match="repair or remove"):
        Store(tmp_path / "damaged")
    assert (tmp_path / "damaged").read_bytes() == b"not a database" * 100
    sqlite3.connect(tmp_path / "newer").execute("PRAGMA user_version = 2")
    with pytest.raises(FatalError, match="newer cake"):
        Store(tmp_path / "newer")
