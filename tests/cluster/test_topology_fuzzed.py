"""Any topology file gives its workers or a PlanError, in time that follows its size."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cake.cluster import topology
from cake.cluster.placement import PlanError
from cake.service.settings import read_text

TEXT = """# The attic
grenier é:
  host: "10.0.0.2:10128"
  layers:
    - model.layers.0-3
    - model.layers.7
"""
PIECES = [
    *"&*!|>%@`[]{},:#-?\"'\\ \t\n\0\ufeff",
    "\\U99999999",
    "\\ud800",
    "<<: ",
    "!!int ",
    "---\n",
]


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 12)), max_size=4))
def test_ranges_are_taken_exactly_or_refused(ranges):
    text = "".join(
        f"w{n}: {{host: h, layers: model.layers.{a}-{z}}}\n" for n, (a, z) in enumerate(ranges)
    )
    layers = [layer for a, z in ranges for layer in range(a, z + 1)]
    if ranges and all(a <= z for a, z in ranges) and len(set(layers)) == len(layers):
        workers = topology.parse(text)
        pins = topology.pins(workers, 13, {w.name: w.name for w in workers}, "local")
        owners = [node for pin in pins for _ in pin.layers for node in pin.nodes]
        named = {layer: f"w{n}" for n, (a, z) in enumerate(ranges) for layer in range(a, z + 1)}
        assert owners == [named.get(layer, "local") for layer in range(13)]
    else:
        with pytest.raises(PlanError):
            topology.parse(text)


@settings(max_examples=400)
@given(st.lists(st.tuples(st.integers(0, len(TEXT)), st.sampled_from(PIECES)), max_size=4))
def test_a_damaged_file(changes):
    text = TEXT
    for index, piece in changes:
        text = text[:index] + piece + text[index:]
    with suppress(PlanError):
        assert all(f"{worker.name}{worker.host}".encode() for worker in topology.parse(text))


@pytest.mark.parametrize(
    "text",
    [
        'a: {host: "\\U99999999"}',
        'a: {host: "\\U00110000"}',
        '"\\ud800": {host: h}',
        "[" * 50_000,
        "a: " + " " * (1 << 20),
        "%YAML 1." + "1" * 5000 + "\n---\n{}",
    ],
    ids=range(6),
)
def test_what_yaml_itself_stumbles_on(text):
    with pytest.raises(PlanError):
        topology.parse(text)


def test_aliases_cannot_multiply_the_work(monkeypatch):
    layers = ", ".join(f"model.layers.{n}" for n in range(500))
    text = f"a: &a {{host: h, layers: [{layers}]}}\n" + "".join(f"w{n}: *a\n" for n in range(500))
    read, original = [], topology._range
    monkeypatch.setattr(topology, "_range", lambda text: read.append(text) or original(text))
    with pytest.raises(PlanError, match="overlaps"):
        topology.parse(text)
    assert len(read) <= 1000


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("end", ["\n", "\r\n", " \n\n"])
def test_how_it_was_saved_changes_nothing(encoding, end, tmp_path):
    path = tmp_path / "mon réseau.yaml"
    path.write_bytes(TEXT.replace("\n", end).encode(encoding))
    assert topology.parse(read_text(path)) == topology.parse(TEXT)
