"""Topology files: YAML that maps each worker's name to its `host` and `layers`."""

import difflib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import yaml

from cake.cluster.placement import Pin, PlanError

# Accepted as notes. cake measures a worker for itself.
_NOTES = ("description", "vram_bytes", "tflops", "backend", "hostname", "os")
_MOST_LAYERS = 10_000
_MOST_TEXT = 1 << 20
_SURROGATE = re.compile("[\ud800-\udfff]")
_LAYERS = re.compile(r"model\.(?:language_model\.)?layers\.([0-9]{1,99})(?:-([0-9]{1,99}))?")


@dataclass(frozen=True)
class Worker:
    name: str
    host: str
    layers: tuple[tuple[str, range], ...]  # as written, and as meant


def _mapping(node: yaml.Node, what: str) -> dict[str, yaml.Node]:
    """From YAML's nodes, where a repeated key still shows and every value is its own text."""
    if not isinstance(node, yaml.MappingNode):
        raise PlanError(f"{what} must be a map, on line {node.start_mark.line + 1}")
    found: dict[str, yaml.Node] = {}
    for key, value in node.value:
        if (name := _text(key, "a key")) in found:
            raise PlanError(f"{what} repeats {name!r}, on line {key.start_mark.line + 1}")
        found[name] = value
    return found


def _text(node: yaml.Node, what: str) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise PlanError(f"{what} must be plain text, on line {node.start_mark.line + 1}")
    if _SURROGATE.search(node.value):
        raise PlanError(f"{what} has a bad escape, on line {node.start_mark.line + 1}")
    return "" if node.tag.endswith(":null") else str(node.value).strip()


def _range(text: str) -> range:
    if not (match := _LAYERS.fullmatch(text)):
        raise PlanError(
            f"{text!r} is not a layer, such as model.layers.3, or a range, such as model.layers.0-5"
        )
    first, last = int(match[1]), int(match[2] or match[1])
    if last < first:
        raise PlanError(f"the range {text!r} is reversed")
    if last >= _MOST_LAYERS:
        raise PlanError(f"{text!r} goes past layer {_MOST_LAYERS}, which no model has")
    return range(first, last + 1)


def _worker(name: str, node: yaml.Node) -> Worker:
    fields, known = _mapping(node, f"the worker {name!r}"), ("host", "layers", *_NOTES)
    for key in fields.keys() - known:
        nearest = difflib.get_close_matches(key, known, n=1, cutoff=0)[0]
        raise PlanError(
            f"the worker {name!r} has an unknown key {key!r}; did you mean {nearest!r}?"
        )
    if "host" not in fields:
        raise PlanError(f"the worker {name!r} has no host")
    listed = fields.get("layers")
    items = listed.value if isinstance(listed, yaml.SequenceNode) else [listed] if listed else []
    texts = filter(None, (_text(item, "a layer") for item in items))
    return Worker(name, _text(fields["host"], "a host"), tuple((t, _range(t)) for t in texts))


def parse(text: str) -> list[Worker]:
    if len(text) > _MOST_TEXT:
        raise PlanError("the topology is over the limit of 1 MiB")
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        raise PlanError(f"the topology is not valid YAML: {' '.join(str(error).split())}") from None
    if root is None:
        raise PlanError("the topology is empty; one that names no worker is written {}")
    workers, owners = [], dict[int, str]()
    for entry in _mapping(root, "the topology").items():
        workers.append(worker := _worker(*entry))
        # Checked at once, since YAML's aliases can repeat a long list any number of times.
        for written, run in worker.layers:
            claim = f"{written!r} of {worker.name!r}"
            if earlier := next((owners[layer] for layer in run if layer in owners), None):
                raise PlanError(f"{claim} overlaps {earlier}")
            owners |= dict.fromkeys(run, claim)
    return workers


def check(workers: Sequence[Worker], count: int) -> None:
    for worker in workers:
        for text, run in worker.layers:
            if run.stop > count:
                raise PlanError(
                    f"{worker.name!r} lists {text!r}, but the model's last layer is {count - 1}"
                )


def pins(
    workers: Sequence[Worker], count: int, nodes: Mapping[str, str], local: str | None
) -> tuple[Pin, ...]:
    """`nodes` gives the node of each worker that is up. An absent one's layers may go anywhere.

    Layers that nobody lists are shared by the master's machine and the workers that list none.
    """
    takers = {nodes.get(worker.name) for worker in workers if not worker.layers} | {local}
    owners = [frozenset(filter(None, takers))] * count
    for worker in workers:
        for _, run in worker.layers:
            owners[run.start : run.stop] = [
                frozenset(filter(None, [nodes.get(worker.name)]))
            ] * len(run)
    runs = [(list(layers), owner) for owner, layers in groupby(range(count), owners.__getitem__)]
    return tuple(Pin(range(layers[0], layers[-1] + 1), owner) for layers, owner in runs)


def dump(workers: Mapping[str, tuple[str, Sequence[range]]]) -> str:
    """From each worker's name to its host and layers."""
    document: dict[str, Any] = {
        name: {"host": host, "layers": [f"model.layers.{run[0]}-{run[-1]}" for run in runs]}
        for name, (host, runs) in workers.items()
    }
    return yaml.safe_dump(document, sort_keys=False, allow_unicode=True)
