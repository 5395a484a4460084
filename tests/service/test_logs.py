import json
import socket
import subprocess
import sys

PROGRAM = r"""
import logging, warnings
from cake.service.logs import log, start_logging
start_logging("test")
from huggingface_hub import logging as hub
log.info("ours", name="a\n\x1b[2J")
warnings.warn("a warning")
logging.getLogger("other").warning("a record")
hub.get_logger("huggingface_hub.x").warning("a handler of its own")
print("a print")
raise ValueError("a crash")
"""


def test_whatever_is_written_becomes_one_json_line():
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    entries = [json.loads(line) for line in result.stderr.splitlines()]
    expected = ["ours", "a warning", "a record", "a handler of its own", "a print", "a crash"]
    assert all(text in str(entry) for text, entry in zip(expected, entries, strict=True))
    assert not result.stdout
    assert "\x1b" not in result.stderr


def test_a_line_is_one_write_so_that_another_daemons_cannot_split_it():
    reader, writer = socket.socketpair(type=socket.SOCK_SEQPACKET)  # which keeps writes apart
    with reader, writer:
        subprocess.run([sys.executable, "-u", "-c", PROGRAM], stderr=writer)
        assert reader.recv(4096).endswith(b"}\n")
