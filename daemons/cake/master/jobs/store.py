"""Jobs, their requests and their results, in SQLite.

A result and its job's counts change in one transaction, and a line can hold only one result, so a
crash at any moment leaves each line either done once or still to do. Every query runs in a thread
and moves a bounded amount, so neither memory nor the event loop feels the size of a job.
"""

import sqlite3
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

import trio
from pydantic import BaseModel, Field, ValidationError

from cake.master.jobs.lines import Line, LineError, Output, parse_line
from cake.master.state import Wanted
from cake.service.daemon import FatalError

FORMAT = 1

_PAGE_ROWS, _PAGE_BYTES = 1000, 1 << 20
_MOST_FAULTS = 10
_SCHEMA = f"""
    PRAGMA auto_vacuum = INCREMENTAL;
    BEGIN;
    CREATE TABLE jobs (
        id INTEGER PRIMARY KEY AUTOINCREMENT, detail TEXT,
        done INTEGER NOT NULL DEFAULT 0, failed INTEGER NOT NULL DEFAULT 0
    );
    CREATE TABLE requests (
        job INTEGER, line INTEGER, custom_id TEXT, url TEXT, body BLOB,
        PRIMARY KEY (job, line), UNIQUE (job, custom_id)
    );
    CREATE TABLE results (job INTEGER, line INTEGER, output BLOB, PRIMARY KEY (job, line));
    PRAGMA user_version = {FORMAT};
    COMMIT;
"""

T = TypeVar("T")


class Job(BaseModel):
    id: int
    name: str | None
    wanted: Wanted
    total: int
    done: int = 0
    failed: int = 0  # of those done
    outcome: Literal["completed", "failed", "cancelled"] | None = None
    error: str | None = None
    cpus: dict[str, str] = {}  # by node
    created: float = Field(default_factory=time.time)
    started: float | None = None
    finished: float | None = None


class Upload(BaseModel):
    """A job that is still arriving. Its row has no detail, so a restart discards it."""

    id: int
    model: str | None = None
    total: int = 0
    touched: float = Field(default_factory=time.monotonic)


class Store:
    def __init__(self, path: Path) -> None:
        """A file that cannot be read is left as it is."""
        self._one_at_a_time = trio.CapacityLimiter(1)
        try:
            path.touch(0o600)  # it holds prompts and answers, and SQLite's own files copy its mode
            self._db = sqlite3.connect(path, check_same_thread=False)
            if (found := self._db.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
                raise FatalError(f"{path} was written by a newer cake; upgrade this one")
            if not found:
                self._db.executescript(_SCHEMA)
            # A power cut may lose the latest results, whose lines then run again.
            self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
            rows = self._db.execute("SELECT * FROM jobs WHERE detail IS NOT NULL ORDER BY id")
            self.jobs = {
                id: Job.model_validate_json(detail).model_copy(update={"done": d, "failed": f})
                for id, detail, d, f in rows
            }
        except (OSError, sqlite3.Error, ValidationError) as error:
            raise FatalError(f"cannot read {path}; repair or remove it: {error}") from None

    async def _do(self, work: Callable[[], T]) -> T:
        """As one transaction. Once begun it is not cancelled, and its result is returned."""

        def transact() -> T:
            with self._db:
                return work()

        return await trio.to_thread.run_sync(transact, limiter=self._one_at_a_time)

    async def _run(self, query: str, *values: object) -> sqlite3.Cursor:
        return await self._do(lambda: self._db.execute(query, values))

    async def _sync(self) -> None:
        await self._do(lambda: self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall())

    async def begin(self) -> Upload:
        return Upload(id=(await self._run("INSERT INTO jobs DEFAULT VALUES")).lastrowid or 0)

    async def add(self, upload: Upload, lines: Sequence[tuple[int, bytes]]) -> None:
        """Raises LineError, which names the first few bad lines."""

        def add_all() -> None:
            faults = []
            for number, text in lines:
                try:
                    self._add(upload, *parse_line(number, text))
                except LineError as error:
                    faults.append(f"line {number}: {error}")
                    if len(faults) == _MOST_FAULTS:
                        break
            if faults:
                raise LineError("\n".join(faults))

        await self._do(add_all)
        upload.total, upload.touched = upload.total + len(lines), time.monotonic()

    def _add(self, upload: Upload, line: Line, model: str) -> None:
        upload.model = upload.model or model
        if model != upload.model:
            raise LineError(f"its model is {model!r}, not {upload.model!r}; a job has one model")
        try:
            self._db.execute("INSERT INTO requests VALUES (?, ?, ?, ?, ?)", (upload.id, *line))
        except sqlite3.IntegrityError:
            query = "SELECT line FROM requests WHERE job = ? AND custom_id = ?"
            (first,) = self._db.execute(query, (upload.id, line.custom_id)).fetchone()
            raise LineError(f"custom_id {line.custom_id!r} repeats line {first}") from None

    async def save(self, job: Job) -> None:
        """On the disk when this returns."""
        detail = job.model_dump_json(exclude={"done", "failed"})
        await self._run("UPDATE jobs SET detail = ? WHERE id = ?", detail, job.id)
        await self._sync()

    async def pending(self, job: Job) -> AsyncGenerator[Line, None]:
        query = """
            SELECT line, custom_id, url, body FROM requests WHERE job = ?1 AND line > ?2
            AND NOT EXISTS (SELECT 1 FROM results WHERE job = ?1 AND line = requests.line)
            ORDER BY line
        """
        after = 0
        while page := await self._page(query, job, after):
            for row in page:
                yield Line(*row)
            after = page[-1][0]

    async def record(self, job: Job, outputs: Sequence[Output]) -> None:
        def insert(failed: bool) -> int:
            rows = [(job.id, one.number, one.text) for one in outputs if one.failed == failed]
            query = "INSERT OR IGNORE INTO results VALUES (?, ?, ?)"
            return self._db.executemany(query, rows).rowcount if rows else 0

        def write() -> Any:
            query = "UPDATE jobs SET done = done + ?1 + ?2, failed = failed + ?2 WHERE id = ?3"
            self._db.execute(query, (insert(failed=False), insert(failed=True), job.id))
            query = "SELECT done, failed FROM jobs WHERE id = ?"
            return self._db.execute(query, [job.id]).fetchone()

        job.done, job.failed = await self._do(write)

    async def results(self, job: Job) -> AsyncGenerator[bytes, None]:
        """Whole lines, in the order of their requests."""
        query = "SELECT line, output FROM results WHERE job = ?1 AND line > ?2 ORDER BY line"
        after = 0
        while page := await self._page(query, job, after):
            yield b"".join(output for _, output in page)
            after = page[-1][0]

    async def _page(self, query: str, job: Job, after: int) -> list[Any]:
        """Rows that begin with their line's number and end with their bulk."""

        def read() -> list[Any]:
            rows, size = [], 0
            cursor = self._db.execute(f"{query} LIMIT {_PAGE_ROWS}", (job.id, after))
            while size < _PAGE_BYTES and (row := cursor.fetchone()):
                rows.append(row)
                size += len(row[-1])
            cursor.close()
            return rows

        return await self._do(read)

    async def forget(self, job: Job) -> None:
        """`purge` then frees its space."""
        await self._run("UPDATE jobs SET detail = NULL WHERE id = ?", job.id)

    async def purge(self, uploads: Iterable[int]) -> None:
        """Remove forgotten jobs and all uploads but these, a page at a time."""
        query = "SELECT id FROM jobs WHERE detail IS NULL"
        found = {id for (id,) in await self._do(lambda: self._db.execute(query).fetchall())}
        for id in found.difference(uploads, self.jobs):
            for table in ("requests", "results"):
                some = f"SELECT rowid FROM {table} WHERE job = ? LIMIT {_PAGE_ROWS}"
                while (
                    await self._run(f"DELETE FROM {table} WHERE rowid IN ({some})", id)
                ).rowcount:
                    await self._do(lambda: self._db.executescript("PRAGMA incremental_vacuum"))
            await self._run("DELETE FROM jobs WHERE id = ?", id)
            await self._sync()
