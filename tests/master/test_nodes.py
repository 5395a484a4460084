"""Which worker an advert is from, with no socket."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import trio

from cake.master.nodes import Nodes
from cake.net.address import Address
from cake.wire.messages import Advert

OLD = Advert("old", "attic", 10128, (), "attic", "Linux")
NEW = replace(OLD, worker="new")
FIRST, SECOND = "10.0.0.2", "10.0.1.2"


def connected():
    nodes = Nodes("master", None, {}, SimpleNamespace(start_soon=lambda *task: None))
    nodes.hear(OLD, FIRST)
    nodes.hear(OLD, SECOND)
    nodes.all[0].session, nodes.all[0].address = "session", Address(FIRST, OLD.port)
    return nodes


def listed(nodes):
    return [(node.name, node.worker) for node in nodes.all]


@pytest.mark.parametrize("host", [FIRST, SECOND])
async def test_a_worker_that_is_back_before_its_session_broke_is_the_same(host, autojump_clock):
    nodes = connected()
    await trio.sleep(4)
    nodes.hear(NEW, host)
    assert listed(nodes) == [("attic", "old")]
    nodes.all[0].session = None
    nodes.hear(NEW, host)
    assert listed(nodes) == [("attic", "new")]


async def test_a_namesake_at_an_address_that_a_live_worker_once_had_is_another(autojump_clock):
    nodes = connected()
    nodes.hear(NEW, SECOND)
    assert listed(nodes) == [("attic", "old"), (f"attic@{SECOND}:10128", "new")]
