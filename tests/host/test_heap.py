import psutil

from cake.host.heap import return_freed_memory


def test_memory_that_was_freed_among_kept_blocks_goes_back():
    blocks = [b"x" * (64_000 + number) for number in range(1000)]
    _kept, resident = blocks[::50], psutil.Process().memory_info().rss
    blocks.clear()
    return_freed_memory()
    assert psutil.Process().memory_info().rss < resident - (48 << 20)
