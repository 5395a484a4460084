"""Whatever arrives on a worker's port, the model that it serves keeps answering."""

import socket
import ssl
from contextlib import suppress

import httpx
import pytest

from cake.net.identity import Identity, new_key, stretch
from cake.wire import frames
from cake.wire.messages import Hello
from cake.wire.stages import Assign
from tests.daemons import Site, eventually


@pytest.fixture(scope="module")
def served(tiny):
    with Site() as site:
        worker = site.worker("w")
        yield site, worker, site.master(tiny, "--no-local-worker", workers=[worker]).healthy()


@pytest.fixture
def worker(served):
    _, worker, master = served
    before = master.complete(), worker.status()["stages"][0]["pid"]
    yield worker
    assert (master.complete(), worker.status()["stages"][0]["pid"]) == before


def connect(worker):
    return socket.create_connection(("127.0.0.1", worker.port), timeout=30)


def secured(worker, context):
    connection = connect(worker)
    connection.sendall(frames.preamble(frames.WORKER))
    connection.recv(frames.PREAMBLE.size, socket.MSG_WAITALL)
    return context.wrap_socket(connection)


def logged(worker, text):
    return eventually(lambda: text in worker.errors(), 30)


def test_an_http_client(worker):
    with pytest.raises(httpx.TransportError):
        httpx.get(f"http://{worker.address}/")
    assert logged(worker, "does not speak cake's protocol")


def test_silent_connections_are_dropped_and_keep_nobody_out(served, worker):
    silent = [connect(worker) for _ in range(200)]
    with secured(worker, Identity(stretch(served[0].key)).client) as connection:
        assert connection.version() == "TLSv1.3"
    for connection in silent:
        with connection:
            assert connection.recv(1) == b""


def test_a_client_that_skips_checking_still_needs_the_key(worker):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with secured(worker, context) as connection, suppress(OSError):
        connection.sendall(frames.encode(Hello("stranger", "s")))
        assert connection.recv(1) == b""
    assert logged(worker, "did not complete authentication")


@pytest.mark.parametrize(
    ("data", "error"),
    [
        (b"\xff" * 4, "over the limit"),
        (b"\0\0\1\0abc", "middle of a frame"),
        (b"\0\0\0\1\xc1", "known message"),
    ],
)
def test_a_bad_frame(served, worker, data, error):
    with secured(worker, Identity(stretch(served[0].key)).client) as connection:
        connection.recv(1000)
        connection.sendall(data)
    assert logged(worker, error)


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (Hello("second", "s"), b"already serves the master 'master'"),
        (
            Assign("s", bytes(16), "m", "0" * 64, {}, 0, 0, {}, "cpu", "float32", 1, 1, 1, True),
            b"not from this worker's master",
        ),
    ],
)
def test_a_second_master(served, worker, message, reason):
    with secured(worker, Identity(stretch(served[0].key)).client) as connection:
        assert b"Welcome" in connection.recv(1000)
        connection.sendall(frames.encode(message))
        assert reason in connection.recv(1000)


def test_a_master_with_the_wrong_key(served, worker):
    other = served[0].master(
        None, "--no-local-worker", workers=[worker], name="other", CAKE_CLUSTER_KEY=new_key()
    )
    assert "different cluster key" in eventually(lambda: other.status()["nodes"][0]["error"])
