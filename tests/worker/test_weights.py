"""Weights on their way to real workers."""

import os
import resource

from tests.daemons import eventually


def cached(worker):
    return sorted((worker.state / "weights/v1").iterdir(), key=lambda path: -path.stat().st_size)


def test_only_what_is_missing_or_damaged_is_sent_again(site, tiny):
    worker = site.worker("w")
    master = site.master(tiny, "--no-local-worker", workers=[worker]).healthy()
    answer = master.complete()

    def received_after_restart():
        worker.stop()
        worker.start()
        eventually(lambda: worker.status()["stages"])
        assert master.healthy().complete() == answer
        return master.node("w")["weight_bytes_received"]

    assert master.node("w")["weight_bytes_received"] == sum(
        p.stat().st_size for p in cached(worker)
    )
    assert received_after_restart() == 0

    largest, second = cached(worker)[:2]
    whole, small = largest.read_bytes(), second.stat().st_size
    second.write_bytes(bytes(small))
    largest.rename(partial := largest.with_suffix(".part"))
    os.truncate(partial, 3_000_000)
    assert received_after_restart() == small + len(whole) - 3_000_000

    largest.unlink()
    partial.write_bytes(bytes(1000))
    assert received_after_restart() == 2 * len(whole) - 1000
    assert largest.read_bytes() == whole


def test_a_full_disk_is_reported_and_service_follows_when_there_is_room(site, tiny):
    worker = site.worker("w").healthy()
    resource.prlimit(worker.process.pid, resource.RLIMIT_FSIZE, (2_500_000, -1))
    master = site.master(tiny, "--no-local-worker", workers=[worker])
    assert "on w: [Errno 27] File too large" in eventually(lambda: master.model()["error"])
    assert master.ctl("health").returncode == 1
    assert cached(worker)[0].suffix == ".part"
    resource.prlimit(worker.process.pid, resource.RLIMIT_FSIZE, (-1, -1))
    assert master.healthy().complete()


def test_a_cache_that_is_too_small_says_so(site, tiny):
    worker = site.worker("w", "--cache-size=1MiB")
    master = site.master(tiny, "--no-local-worker", workers=[worker])
    assert "raise --cache-size" in eventually(lambda: master.model()["error"])
    assert cached(worker) == []
