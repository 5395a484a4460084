import pytest

from cake.cluster import topology
from cake.cluster.placement import PlanError


def pinned(text, up, count=12):
    workers = topology.parse(text)
    topology.check(workers, count)
    pins = topology.pins(workers, count, {name: name for name in up}, "local")
    return [(pin.layers[0], pin.layers[-1], *sorted(pin.nodes)) for pin in pins]


TEXT = """
no:
  host: 10.0.0.2:10128
  vram_bytes: 8589934592
  layers:
    - model.layers.1
    - "model.layers.4-5"
    - model.layers.6
007: {host: "attic:1", layers: model.layers.11}
"""


def test_listed_layers_are_pinned_and_the_rest_stay_with_the_master():
    expected = [(0, 0, "local"), (1, 1, "no"), (2, 3, "local"), (4, 6, "no"), (7, 10, "local")]
    assert pinned(TEXT, ["no", "007"]) == [*expected, (11, 11, "007")]
    assert pinned(TEXT, ["no"]) == [*expected, (11, 11)]


@pytest.mark.parametrize("layers", ["layers: []", "layers: ", "os: linux"])
def test_a_worker_with_no_layers_shares_the_rest(layers):
    text = f"a:\n  host: a:1\n  {layers}\nb: {{host: 'b:1', layers: [model.layers.0-9]}}"
    assert pinned(text, "ab") == [(0, 9, "b"), (10, 11, "a", "local")]


def test_what_is_written_reads_back():
    text = topology.dump({"é: #x": ("[::1]:5", [range(3), range(5, 12)])})
    assert pinned(text, ["é: #x"]) == [(0, 2, "é: #x"), (3, 4, "local"), (5, 11, "é: #x")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: {host: h, layers: [model.layers.5-2]}", "'model.layers.5-2' is reversed"),
        (
            "a: {host: h, layers: [model.layers.0-99999999999]}",
            "'model.layers.0-99999999999' goes past",
        ),
        (
            "a: {host: h, layers: [model.layers.12]}",
            "'model.layers.12', but the model's last layer is 11",
        ),
        ("a: {host: h, layers: [layer3]}", "'layer3' is not a layer"),
        (
            "a: {host: h, layers: [model.layers.0-3]}\nb: {host: i, layers: [model.layers.3]}",
            "'model.layers.3' of 'b' overlaps 'model.layers.0-3' of 'a'",
        ),
        ("a: {host: h}\na: {host: i}", "repeats 'a', on line 2"),
        ("a: {host: h, layer: []}", "did you mean 'layers'"),
        ("a: {layers: []}", "'a' has no host"),
        ("# nothing", "is empty"),
        ("- a", "must be a map"),
        ("a: &x {host: h, layers: [*x]}", "must be plain text"),
        ("a:\n\thost: h", "not valid YAML"),
    ],
)
def test_mistakes_are_quoted(text, message):
    with pytest.raises(PlanError) as caught:
        pinned(text, "ab")
    assert message in str(caught.value)
