"""One request, from its path and body to its result, whether or not it came by HTTP."""

import traceback
from collections.abc import Awaitable, Callable, Sequence
from types import ModuleType
from typing import NamedTuple

import structlog
import trio

from cake.api import anthropic, openai
from cake.api.answers import Answer
from cake.api.chat import ChatBody
from cake.api.choices import Choice, Event
from cake.api.completions import CompletionBody
from cake.api.errors import ApiError
from cake.api.messages import CountBody, MessagesBody
from cake.api.questions import Question, count_tokens, find_model, prepare
from cake.api.records import Observer, Record
from cake.api.responses import ResponsesBody
from cake.api.serving import Models
from cake.api.shapes import Body, Writer
from cake.text.chat import Json

PATHS: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
    "/v1/messages/count_tokens": CountBody,
}
MAX_BODY = 16 << 20
MOST_VALUES, MOST_OBJECTS = (
    1 << 20,
    1 << 17,
)  # parsing holds the GIL, for a time that goes by their number
IDLE_SECONDS = 10.0
_SMALL_BODY = 1 << 15

Emit = Callable[[Json], Awaitable[None]]
Stream = Callable[[Sequence[Json | str]], Awaitable[None]]  # the first call may bring nothing


class Result(NamedTuple):
    status: int
    body: Json
    id: str


def dialect(path: str, from_anthropics_sdk: bool = False) -> ModuleType:
    """Whose shapes errors and models take. Only on a path that both have does the client decide."""
    anthropics = path.startswith("/v1/messages") or (from_anthropics_sdk and path not in PATHS)
    return anthropic if anthropics else openai


def _failure(error: ApiError, record: Record) -> Result:
    record.status = error.status
    return Result(error.status, dialect(record.route).error_body(error, record.id), record.id)


def check_size(body: bytes | bytearray) -> None:
    if len(body) > MAX_BODY:
        raise ApiError(413, f"the body is over the limit of {MAX_BODY >> 20} MiB")
    if body.count(b",") + body.count(b"[") > MOST_VALUES:
        raise ApiError(413, f"the body is over the limit of {MOST_VALUES:,} values")
    if body.count(b"{") > MOST_OBJECTS:
        raise ApiError(413, f"the body is over the limit of {MOST_OBJECTS:,} opening braces")


async def call(
    models: Models,
    path: str,
    body: bytes | bytearray | str,
    *,
    background: bool = False,
    emit: Emit | None = None,
    observe: Observer | None = None,
) -> Result:
    """What HTTP would give. Only with `emit` can the body ask for a stream of events."""
    record, turn = Record(path, background=background), trio.Lock()

    async def stream(items: Sequence[Json | str]) -> None:
        async with turn:
            for item in items:
                if emit and isinstance(item, dict):
                    await emit(item)

    data = body.encode(errors="surrogatepass") if isinstance(body, str) else body
    try:
        return await respond(models, data, record, stream if emit else None)
    except Exception as error:
        if emit:  # which may be what failed
            raise
        return _failure(crashed(error, record), record)
    finally:
        record.close(observe)


async def respond(
    models: Models, data: bytes | bytearray, record: Record, stream: Stream | None
) -> Result:
    """The result of a stream has no body, unless that is the error which ended it."""
    try:
        body, record.status = await _answer(models, data, record, stream), 200
    except ApiError as error:
        return _failure(error, record)
    return Result(record.status, body, record.id)


def crashed(error: Exception, record: Record) -> ApiError:
    """Only its type and place are logged, since its text may quote the prompt."""
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    trace = "".join(traceback.format_tb(error.__traceback__))
    structlog.get_logger().error(
        "request crashed", request=record.id, error=type(error).__name__, trace=trace
    )
    return ApiError(500, f"the server failed; see request {record.id} in its log")


def _read(path: str, data: bytes | bytearray) -> tuple[Body, Question]:
    if path not in PATHS:
        raise ApiError(404, f"the path must be one of {', '.join(PATHS)}")
    check_size(data)
    body = PATHS[path].parse(data)
    return body, body.question()


async def _answer(
    models: Models, data: bytes | bytearray, record: Record, stream: Stream | None
) -> Json:
    if len(data) < _SMALL_BODY:
        body, question = _read(record.route, data)
    else:
        body, question = await trio.to_thread.run_sync(_read, record.route, data)
    model = find_model(models, question.model)
    record.model = model.id
    if type(body) is CountBody and question.chat:
        return {"input_tokens": await count_tokens(question.chat, model.card())}
    answer = Answer(model, await prepare(question, model.card()), record)
    writer = body.writer(answer)
    with answer.asked():
        if stream and body.stream:
            await _stream(answer, writer, stream)
            return {}
        await answer.run(_ignore)
    if question.logprobs is None:
        return writer.whole()
    return await trio.to_thread.run_sync(writer.whole)  # scores can be millions of values


async def _ignore(choice: Choice, events: list[Event]) -> None:
    pass


async def _stream(answer: Answer, writer: Writer, stream: Stream) -> None:
    quiet = True

    async def listen(choice: Choice, events: list[Event]) -> None:
        nonlocal quiet
        if items := writer.update(choice, events):
            quiet = False
            await stream(items)

    async def keep_alive() -> None:
        nonlocal quiet
        while True:
            quiet = True
            await trio.sleep(IDLE_SECONDS)
            if quiet:
                await stream([writer.idle()])

    await stream(writer.start())
    try:
        await answer.run(listen, keep_alive)
    except ApiError as error:
        await stream(writer.failed(error))
        raise
    await stream(writer.end())
