"""Python's time for each token of one stream on one node, which must not bound a fast card.

Run as `python -m benchmarks.gpu.overhead`. It needs no card: the model is so small that the time
is all the master's, the worker's and the client's. It exits with 1 if that is over a millisecond.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.gpu.models import Shape, write
from benchmarks.gpu.serving import serving

_TRIVIAL = Shape(layers=1, hidden=64, intermediate=64, heads=1, key_heads=1, vocabulary=512)


def main() -> None:
    with TemporaryDirectory() as work:
        write(model := Path(work, "trivial.gguf"), _TRIVIAL, "BF16")
        with serving(model, _TRIVIAL, "cpu") as served:
            milliseconds = 1000 / served.decode()
    print(f"{milliseconds:.2f} ms a token; the target is under 1")
    sys.exit(milliseconds >= 1)


if __name__ == "__main__":
    main()
