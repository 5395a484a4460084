"""Getting an assignment's tensors onto this machine, checked against their hashes."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace

import trio
import zstandard

from cake.checkpoint import content
from cake.net.link import Link
from cake.service.logs import log
from cake.service.tasks import Changes
from cake.wire.messages import Progress
from cake.wire.stages import Blob, Piece, Want
from cake.worker.cache import BlobWriter, CacheError, WeightCache

Tell = Callable[[Progress], Awaitable[None]]


class Store:
    """With no cache, this is the master's own local worker, which reads the files in place."""

    def __init__(self, cache: WeightCache | None) -> None:
        self._cache = cache
        self._claimed: dict[str, int] = {}  # blobs in progress, and their bytes still to come
        self._changes = Changes()
        self.bytes_received = 0

    @asynccontextmanager
    async def provide(
        self, tensors: dict[str, Blob], link: Link, tell: Tell
    ) -> AsyncIterator[dict[str, Blob]]:
        """Yield the tensors with paths on this machine, which last until the block ends."""
        blobs = list({blob.digest: blob for blob in tensors.values()}.values())
        if (cache := self._cache) is None:
            if changed := await _check(blobs, _is_in_place, tell):
                raise CacheError(f"{changed[0].path} changed while it was being served")
            yield tensors
            return
        with cache.using(blobs):
            async with self._claiming({blob.digest for blob in blobs}):
                missing = await _check(blobs, cache.verify, tell)
                # A resumed blob can be wrong from before, so it gets a second, whole, try.
                for _ in range(2):
                    missing = await self._fetch(cache, missing, link, tell)
            if missing:
                raise CacheError(
                    "the weights do not match their hashes; the master's files changed"
                )
            yield {n: replace(b, path=str(cache.path(b)), offset=0) for n, b in tensors.items()}

    @asynccontextmanager
    async def _claiming(self, digests: set[str]) -> AsyncIterator[None]:
        """Stages that want the same blob take turns, and the others do not wait."""
        await self._changes.until(lambda: digests.isdisjoint(self._claimed))
        self._claimed |= dict.fromkeys(digests, 0)
        try:
            yield
        finally:
            for digest in digests:
                del self._claimed[digest]
            self._changes.announce()

    async def _fetch(
        self, cache: WeightCache, blobs: list[Blob], link: Link, tell: Tell
    ) -> list[Blob]:
        """Return the blobs that arrived wrong."""
        offsets = {blob.digest: cache.received(blob) for blob in blobs}
        total, done, wrong = sum(blob.size - offsets[blob.digest] for blob in blobs), 0, []
        self._claimed |= {blob.digest: blob.size - offsets[blob.digest] for blob in blobs}
        cache.make_room(sum(self._claimed.values()) if blobs else 0)
        if blobs:
            await link.send(Want(offsets))
        for blob in blobs:
            writer = await trio.to_thread.run_sync(cache.writer, blob)
            while writer.missing > 0:
                await tell(Progress("fetching", done, total))
                size = await trio.to_thread.run_sync(_write, writer, await link.receive(Piece))
                done, self.bytes_received = done + size, self.bytes_received + size
                self._claimed[blob.digest] = writer.missing
            if not writer.finish():
                log.warning("weights arrived damaged", digest=blob.digest)
                wrong.append(blob)
        if blobs:
            await tell(Progress("fetched", done, total))
        return wrong


def _is_in_place(blob: Blob) -> bool:
    return (
        blob.path is not None and content.digest(blob.path, blob.offset, blob.size) == blob.digest
    )


async def _check(blobs: list[Blob], is_whole: Callable[[Blob], bool], tell: Tell) -> list[Blob]:
    total, done, failed = sum(blob.size for blob in blobs), 0, []
    for blob in blobs:
        await tell(Progress("checking", done, total))
        if not await trio.to_thread.run_sync(is_whole, blob):
            failed.append(blob)
        done += blob.size
    return failed


def _write(writer: BlobWriter, piece: Piece) -> int:
    data = piece.data
    if piece.compressed:
        data = zstandard.ZstdDecompressor().stream_reader(data).read(content.PIECE)
    writer.write(data)
    return len(data)
