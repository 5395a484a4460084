"""The commands for batch jobs."""

import io
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from pathlib import Path
from typing import IO, Annotated, Any, cast

import typer
from rich.console import Console

from cake.ctl import display, job_file, views
from cake.ctl.bars import Bars
from cake.ctl.client import Client
from cake.ctl.options import Cpus, Pin, naming
from cake.ctl.watching import AsJson
from cake.service.errors import CommandError

Job = dict[str, Any]
JobId = Annotated[int, typer.Argument(metavar="ID", help="From `submit` or `jobs`.")]

_MOST_NAME = 200


def _array(text: str | None) -> list[range] | None:
    try:
        return None if text is None else job_file.parse_array(text)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--array") from None


def _opened(path: Path, mode: str) -> AbstractContextManager[IO[bytes]]:
    if str(path) == "-":
        return nullcontext((sys.stdin if mode == "rb" else sys.stdout).buffer)
    try:
        return path.open(mode)
    except OSError as error:
        raise CommandError(f"cannot open {path}: {error.strerror}") from None


@contextmanager
def _uploading(client: Client, request: dict[str, Any]) -> Iterator[int]:
    upload = client.ask("job_open", **request)
    try:
        yield upload
    except BaseException:
        with suppress(CommandError):
            client.ask("job_drop", upload=upload)
        raise


def submit(
    context: typer.Context,
    file: Annotated[
        Path, typer.Argument(help="Requests in OpenAI's batch format, or - for standard input.")
    ],
    name: Annotated[str | None, typer.Option(help="What to call it, if not as the file.")] = None,
    array: Annotated[
        str | None, typer.Option(metavar="1-100", help="Only these requests, counted from 1.")
    ] = None,
    cpus: Cpus = None,
    pin: Pin = False,
    as_json: AsJson = False,
) -> None:
    """Queue a file of requests, to run whenever the model has room.

    The job loads its model if it must, and unloads it afterwards.

    Examples:
    cakectl submit night.jsonl
    cakectl submit night.jsonl --array 1-100 --name trial --cpus "4 compact" --pin
    """
    picked = _array(array)
    request = {"cpus": cpus, "pin": pin}
    if name and len(name) > _MOST_NAME:
        raise typer.BadParameter(f"it is over {_MOST_NAME} characters", param_hint="--name")
    name = name or (None if str(file) == "-" else typer.format_filename(file.name))
    client, model, sent = Client(context.obj), None, 0
    with _opened(file, "rb") as source, _uploading(client, request) as upload, Bars(False) as bars:
        lines = job_file.read_lines(cast(io.BufferedReader, source))
        for batch in job_file.batches(job_file.pick(lines, picked) if picked else lines):
            model, sent = client.ask("job_add", upload=upload, lines=batch), sent + len(batch)
            bars.update({f"checked {sent:,} requests": (0, 0)})
        where = model and naming(model)["source"]
        queued = client.ask("submit", upload=upload, name=name, source=where, **request)
    display.report(queued, as_json, _show_job)


def jobs(context: typer.Context, as_json: AsJson = False) -> None:
    """List the jobs.

    Examples:
    cakectl jobs --json | jq '.[] | select(.state == "failed")'
    """
    display.report(Client(context.obj).ask("jobs"), as_json, views.show_jobs)


def job(
    context: typer.Context,
    id: JobId,
    wait: Annotated[bool, typer.Option("--wait", help="Wait until it ends.")] = False,
    output: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write the results so far here, or - to print them."),
    ] = None,
    delete: Annotated[
        bool, typer.Option("--delete", help="Then delete the ended job and its results.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show a job, and get its results in OpenAI's batch format.

    With --wait, it exits with 1 if the job failed or was cancelled.

    Examples:
    cakectl job 1 --wait --output results.jsonl
    cakectl job 1 --delete
    """
    client = Client(context.obj)
    with Bars(False) as bars:
        for reply in client.replies("job", id=id, wait=wait):
            found = reply["result"]
            bars.update({found["waiting_for"] or "requests": (found["done"], found["total"])})
    if delete and not found["finished"]:  # it might end between the output and the deletion
        raise CommandError(f"job {id} has not ended; give --wait, or run `cakectl cancel {id}`")
    if output:
        _write_results(client, found, output)
    if str(output) != "-":
        display.report(found, as_json, _show_job)
    if delete:
        client.ask("job_delete", id=id)
    if wait and found["state"] != "completed":
        cause = f"failed: {found['error']}" if found["error"] else "was cancelled"
        raise CommandError(f"job {id} {cause}")


def _write_results(client: Client, found: Job, path: Path) -> None:
    written = 0
    with _opened(path, "wb") as file, Bars(False) as bars:
        for piece in client.replies("job_results", id=found["id"]):
            file.write(piece)
            written += piece.count(b"\n")
            bars.update({"results": (written, found["done"])})
        file.flush()
    if written < found["total"]:
        print(f"only {written} of {found['total']} requests have a result", file=sys.stderr)


def cancel(context: typer.Context, id: JobId, as_json: AsJson = False) -> None:
    """Stop a job. Its results so far are kept.

    Examples:
    cakectl cancel 1
    """
    display.report(Client(context.obj).ask("cancel", id=id), as_json, _show_job)


def _show_job(console: Console, job: Job) -> None:
    seconds = job["started"] and (job["finished"] or time.time()) - job["started"]
    rows = {
        "job": job["id"],
        "name": job["name"],
        "state": job["state"],
        "model": job["model"],
        "requests": f"{job['done']} of {job['total']} done, {job['failed']} failed",
        "time": seconds and timedelta(seconds=round(seconds)),
        "request": job["cpu_request"],
        "cpus": "; ".join(f"{cpus} on {node}" for node, cpus in job["cpus"].items()) or None,
        "waits for": job["waiting_for"],
        "error": job["error"],
    }
    for label, value in rows.items():
        if value is not None:
            console.print(display.styled(f"{label:11}", "dim") + display.styled(value))


COMMANDS = submit, jobs, job, cancel
