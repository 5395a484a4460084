"""The weight cache: one file per tensor, named by its hash, in a folder named by the format.

A file gets its name only once its content has matched. Until then it is NAME.part, from which a
later transfer resumes. Nothing is synced to disk, because every load checks the hashes again.
"""

import fcntl
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from blake3 import blake3

from cake.checkpoint import content
from cake.wire.stages import Blob

FORMAT = 1


class CacheError(Exception):
    pass


class WeightCache:
    def __init__(self, root: Path, cap: int | None) -> None:
        self._folder, self._cap = root / f"v{FORMAT}", cap
        self._folder.mkdir(parents=True, exist_ok=True)
        self._in_use: Counter[str] = Counter()
        self._lock = (root / "lock").open("w")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CacheError(
                f"another worker is using {root}; choose another --state-dir"
            ) from None

    def path(self, blob: Blob) -> Path:
        return self._folder / blob.digest

    def _partial(self, blob: Blob) -> Path:
        return self.path(blob).with_suffix(".part")

    @contextmanager
    def using(self, blobs: Iterable[Blob]) -> Iterator[None]:
        """Protect `blobs` from eviction."""
        digests = Counter(blob.digest for blob in blobs)
        self._in_use += digests
        try:
            yield
        finally:
            self._in_use -= digests

    def verify(self, blob: Blob) -> bool:
        """Whether the blob is here and whole. A damaged one is removed."""
        path = self.path(blob)
        if path.exists() and content.digest(path, 0, blob.size + 1) == blob.digest:
            path.touch()  # eviction goes by this time
            return True
        path.unlink(missing_ok=True)
        return False

    def received(self, blob: Blob) -> int:
        """How much of the blob an earlier transfer left."""
        partial = self._partial(blob)
        if partial.exists() and partial.stat().st_size > blob.size:
            partial.unlink()
        return partial.stat().st_size if partial.exists() else 0

    def make_room(self, incoming: int) -> None:
        """Evict what was used longest ago, until `incoming` more bytes fit."""
        stats = {path: path.stat() for path in self._folder.iterdir()}
        used = sum(stat.st_size for stat in stats.values())
        disk = used + shutil.disk_usage(self._folder).free
        cap = disk // 2 if self._cap is None else min(self._cap, disk)
        spare = sorted(
            (p for p in stats if p.stem not in self._in_use), key=lambda p: stats[p].st_mtime_ns
        )
        needed = used + incoming - sum(stats[path].st_size for path in spare)
        if incoming and needed > cap:
            raise CacheError(
                f"the weight cache needs {needed:,} bytes but may take only {cap:,}; "
                f"raise --cache-size or free space in {self._folder}"
            )
        for path in spare:
            if used + incoming <= cap:
                break
            path.unlink()
            used -= stats[path].st_size

    def writer(self, blob: Blob) -> "BlobWriter":
        return BlobWriter(self._partial(blob), self.path(blob), blob)


class BlobWriter:
    def __init__(self, partial: Path, final: Path, blob: Blob) -> None:
        self._partial, self._final, self._blob = partial, final, blob
        self._hash, self.missing = blake3(), blob.size
        partial.touch()
        for piece in content.pieces(partial, 0, partial.stat().st_size):
            self._count(piece)

    def _count(self, data: bytes) -> None:
        self._hash.update(data)
        self.missing -= len(data)

    def write(self, data: bytes) -> None:
        with self._partial.open("ab") as file:
            file.write(data)
        self._count(data)

    def finish(self) -> bool:
        """Keep the blob if it is right, and otherwise drop it."""
        if right := self._hash.hexdigest() == self._blob.digest:
            self._partial.replace(self._final)
        else:
            self._partial.unlink()
        return right
