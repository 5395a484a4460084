"""Probes the installed build once. Exits with 0 only if it computed on some card."""

import argparse
import json
import sys

import trio

from cake.host.builds import own_build
from cake.service.builds.findings import Probe, machine_fault
from cake.service.builds.probe import survey, try_card
from cake.service.builds.verdict import describe


async def probe(build: str) -> Probe:
    found = await survey()
    cards = [await try_card(sys.executable, build, found.driver, gpu) for gpu in found.gpus]
    return Probe(found.present, found.driver, tuple(cards), machine_fault(found))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON")
    as_json, build = parser.parse_args().json, own_build()
    found = trio.run(probe, build)
    line = {"build": build, "passed": bool(found.good), "text": describe(found)}
    report = {"cards": found.present, "driver": found.driver, "probes": [line] * found.present}
    print(json.dumps(report) if as_json else f"{build}: {line['text']}")
    sys.exit(0 if found.good else 1)


if __name__ == "__main__":
    main()
