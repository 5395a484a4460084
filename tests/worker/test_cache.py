import os
import random

import pytest
from blake3 import blake3

from cake.wire.stages import Blob
from cake.worker.cache import CacheError, WeightCache


def blob_of(data):
    return Blob(blake3(data).hexdigest(), len(data), "F32", (len(data) // 4,))


def store(cache, data):
    cache.make_room(len(data))
    writer = cache.writer(blob := blob_of(data))
    writer.write(data)
    assert writer.finish()
    return blob


def test_partial_or_wrong_data_never_gets_its_name(tmp_path):
    cache, blob = WeightCache(tmp_path, None), blob_of(b"abcdefgh")
    cache.writer(blob).write(b"abcd")
    assert (cache.verify(blob), cache.received(blob)) == (False, 4)
    writer = cache.writer(blob)
    writer.write(b"XXXX")
    assert (writer.finish(), cache.verify(blob), cache.received(blob)) == (False, False, 0)


def test_eviction_takes_the_least_recently_used_and_never_what_is_in_use(tmp_path):
    cache = WeightCache(tmp_path, 30)
    blobs = [store(cache, bytes([n]) * 10) for n in range(3)]
    for age, blob in enumerate(blobs):
        os.utime(cache.path(blob), (age, age))
    with cache.using(blobs[:1]):
        store(cache, b"x" * 10)
        assert [cache.path(blob).exists() for blob in blobs] == [True, False, True]
        with pytest.raises(CacheError, match=r"needs 31 bytes .* only 30; raise --cache-size"):
            cache.make_room(21)
    assert cache.verify(blobs[2])


def test_two_workers_cannot_share_a_cache(tmp_path):
    first = WeightCache(tmp_path, None)
    with pytest.raises(CacheError, match="another worker"):
        WeightCache(tmp_path, None)
    assert first.verify(store(first, b"fine"))


def test_twenty_splits_of_three_models_stay_under_the_cap(tmp_path):
    cache, rng = WeightCache(tmp_path, 1000), random.Random(0)
    for _ in range(20):
        model, first = rng.randrange(3), rng.randrange(20)
        layers = [bytes([model, layer]) * 50 for layer in range(first, first + rng.randint(1, 10))]
        with cache.using(map(blob_of, layers)):
            for data in layers:
                if not cache.verify(blob_of(data)):
                    store(cache, data)
            assert all(cache.verify(blob_of(data)) for data in layers)
        assert sum(path.stat().st_size for path in (tmp_path / "v1").iterdir()) <= 1000
