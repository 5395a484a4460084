"""Every other test's workers start with stated speeds. This one's measures its own."""

from tests.daemons import SPEEDS


def test_a_worker_times_what_a_model_needs_and_only_once(site, tiny):
    worker = site.worker("w")
    worker.healthy().stop()
    (worker.state / SPEEDS).unlink()
    worker.start()
    master = site.master(tiny, "--no-local-worker", workers=[worker]).healthy()
    device = master.node("w")["devices"][0]
    assert set(device["rates"]) == {"BF16 bfloat16", "F32 bfloat16", "attention bfloat16"}
    assert min(map(min, device["rates"].values())) > 0
    assert device["backend"].startswith("numba, ")

    worker.stop()
    worker.start()
    assert worker.healthy().status()["nodes"][0]["devices"][0]["rates"] == device["rates"]
