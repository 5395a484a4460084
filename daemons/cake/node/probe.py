"""Probes the installed build once. Exits with 0 only if it computed on some card."""

import sys

import trio

from cake.host.builds import own_build
from cake.service.builds.probe import probe
from cake.service.builds.verdict import describe

if __name__ == "__main__":
    found = trio.run(probe, own_build())
    print(f"{own_build()}: {describe(found)}")
    sys.exit(0 if found.good else 1)
