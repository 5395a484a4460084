"""A model spread over many workers, some of which die, must answer as it does on one machine."""

import argparse
import random
import time
from contextlib import redirect_stdout
from io import StringIO
from types import SimpleNamespace

from tests.daemons import Site, eventually
from tests.lan import open_lan
from tests.soak.clients import Clients
from tests.soak.questions import MODELS, answered, make_questions, save_model


def run(site, lan, count):
    rng, home = random.Random(0), lan.host()
    master = site.master(None, "--cpus=1", "--dtype=float32", "--strategy=proportional", host=home)
    model = save_model(MODELS["windowed"], site.folder / "model", layers=2 * count + 2)
    assert master.healthy().ctl("load", model, "--alias=windowed").returncode == 0
    questions = [q for q in make_questions(rng, 60) if q.body["model"] == "windowed"]
    questions = answered(questions, master.url, home, rng)

    def spread_over(stages):
        eventually(lambda: len((m := master.model())["stages"]) == stages and m["state"] == "ready")

    workers = [site.worker(f"w{n}", "--cpus=1", host=lan.host()) for n in range(count)]
    spread_over(count + 1)
    cluster = SimpleNamespace(url=master.url, home=home, restarted_since=lambda moment: False)
    clients = Clients(cluster, questions, rng, 32)
    with clients.asking():
        time.sleep(15)
        for worker in (killed := workers[::4]):
            worker.process.kill()
        spread_over(count + 1 - len(killed))
    assert clients.outcomes.keys() <= {"right", "hung up"}, clients.outcomes
    return f"{count} workers, of which {len(killed)} were killed: {dict(clients.outcomes)}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.soak.large", description=__doc__)
    parser.add_argument("--workers", type=int, default=16, help="of about 400 MiB (default: 16)")
    options = parser.parse_args()
    with open_lan() as lan, redirect_stdout(StringIO()), Site() as site:  # which prints every log
        result = run(site, lan, options.workers)
    print(result)
