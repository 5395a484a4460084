"""Each option is declared once, here, and comes from a flag, else the environment, else TOML."""

import argparse
import difflib
import os
import re
import socket as sockets
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NoReturn, Self

import tomli
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    ValidationError,
)

from cake.host.requests import checked_request
from cake.net.address import Address

_MOST_FILE = 16 << 20
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


class UsageError(Exception):
    """The daemon was started wrongly. The message says how to put it right."""


def _address(value: Any) -> Any:
    return value if isinstance(value, Address) else Address.parse(str(value))


def _items(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def bare(text: str) -> str:
    """Without the mark, spaces and quotes that an editor or `docker run --env-file` leaves."""
    text = text.lstrip("\ufeff").strip()
    return text[1:-1] if text[1:] and text[0] == text[-1] and text[0] in "\"'" else text


def user_path(path: str | Path) -> Path:
    """Path.expanduser would raise for an unknown user."""
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111


HostPort = Annotated[Address, BeforeValidator(_address)]
UserPath = Annotated[Path, AfterValidator(user_path)]
CpuText = Annotated[str, AfterValidator(checked_request)]
Strategy = Literal["auto", "proportional"]
Dtype = Literal["auto", "bfloat16", "float16", "float32"]
Quantize = Literal["q8_0", "q4_0"]


def option(default: Any, metavar: str, help: str, **limits: Any) -> Any:
    return Field(default, title=metavar, description=help, **limits)


class Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False
    )
    role: ClassVar[str]

    state_dir: UserPath | None = option(None, "DIR", "saved state and the weight cache")
    cache_size: ByteSize | None = option(None, "SIZE", "the weight cache's cap, such as 200GiB")
    socket: UserPath | None = option(None, "PATH", "the control socket")
    name: str = Field(
        default_factory=sockets.gethostname,
        title="NAME",
        description="the node's name",
        min_length=1,
        max_length=100,
    )
    no_discovery: bool = option(False, "", "neither send nor answer UDP discovery")
    interfaces: Annotated[tuple[str, ...], BeforeValidator(_items)] = option(
        (), "NAME,...", "use only these network interfaces for discovery, such as eth*"
    )
    memory: ByteSize | None = option(None, "SIZE", "the most that models may take on each device")
    cpus: CpuText | None = option(
        None, "REQUEST", "the CPUs to offer: all, or N [compact|compact!|scatter]"
    )
    pin: bool = option(False, "", "bind every stage's threads and memory to its CPUs")
    torch_index: str = option(
        "https://download.pytorch.org/whl", "URL", "where cake-node fetches another build of torch"
    )
    device: str = option(
        "auto",
        "auto|cpu|cuda[:N,...]",
        "what to compute on",
        pattern=r"^(auto|cpu|cuda(:\d+(,\d+)*)?)$",
    )

    @property
    def port(self) -> int:
        """The one that tells it from other daemons of its kind on this host."""
        raise NotImplementedError

    @classmethod
    def load(cls, arguments: Sequence[str], environment: Mapping[str, str]) -> Self:
        flags = _read_flags(cls, arguments)
        config = flags.pop("config", None) or bare(environment.get("CAKE_CONFIG", ""))
        found = _read_toml(user_path(config), cls.model_fields) if config else {}
        for name in cls.model_fields:
            if value := bare(environment.get(variable := f"CAKE_{name.upper()}", "")):
                found[name] = value, variable
        found |= {name: (value, _flag(name)) for name, value in flags.items()}
        for value, source in found.values():
            if any(_NOT_TEXT.search(str(v)) for v in (value if type(value) is list else [value])):
                raise UsageError(f"{source} cannot be {value!r}: it is not UTF-8 text")
        try:
            return cls(**{name: value for name, (value, _) in found.items()})
        except OverflowError:  # which ByteSize lets through
            raise UsageError("--memory and --cache-size must be finite sizes") from None
        except ValidationError as error:
            problem = error.errors()[0]
            value, source = found[str(problem["loc"][0])]
            reason = problem["msg"].removeprefix("Value error, ")
            raise UsageError(f"{source} cannot be {value!r}: {reason}") from None


class WorkerSettings(Settings):
    """Holds some of a model's layers for a cake-master."""

    role = "worker"
    listen: HostPort = option(Address("0.0.0.0", 10128), "HOST:PORT", "where the master connects")

    @property
    def port(self) -> int:
        return self.listen.port


class ModelOptions(BaseModel):
    """How to place and run a model. `cakectl load` and `plan` take these too."""

    strategy: Strategy = option("auto", "auto|proportional", "how to place layers")
    context: int | None = option(None, "N", "the longest request, in tokens", ge=2)
    kv_tokens: int | None = option(None, "N", "the KV pool that requests share", ge=2, le=1 << 26)
    dtype: Dtype = option(
        "auto", "auto|bfloat16|float16|float32", "the precision of products and KV"
    )
    draft: str = option(
        "ngram",
        "off|ngram|MODEL",
        "guess tokens from the text, or with a small model",
        min_length=1,
    )
    quantize: Quantize | None = option(None, "q8_0|q4_0", "quantise a full-precision model")


class CpuOptions(BaseModel):
    """What a model's stage takes on each node. `cakectl load`, `plan` and `submit` take these."""

    cpus: CpuText | None = option(
        None, "REQUEST", "CPUs of its own on each node: all, or N [compact|compact!|scatter]"
    )
    pin: bool = option(False, "", "bind its threads and memory to its CPUs")


class MasterSettings(ModelOptions, Settings):
    """Splits a model across cake-workers and serves an OpenAI-compatible API."""

    role = "master"
    listen: HostPort = option(Address("0.0.0.0", 10129), "HOST:PORT", "the local worker's address")
    api: HostPort = option(Address("127.0.0.1", 8080), "HOST:PORT", "where to serve HTTP")
    allow_origins: Annotated[tuple[str, ...], BeforeValidator(_items)] = option(
        (), "URL,...", "web pages that may call the API, such as https://chat.example"
    )
    tls_cert: UserPath | None = option(None, "FILE", "serve HTTPS with this PEM certificate chain")
    tls_key: UserPath | None = option(None, "FILE", "its private key, if that is in another file")
    model: str | None = option(None, "MODEL", "a hub id, REPO:Q4_K_M, a folder or a GGUF file")
    alias: str | None = option(None, "NAME", "the model's id in the API")
    workers: Annotated[tuple[HostPort, ...], BeforeValidator(_items)] = option(
        (), "HOST:PORT,...", "workers to dial"
    )
    worker_wait: float = option(60, "SECONDS", "how long the first plan waits for workers", ge=0)
    no_local_worker: bool = option(False, "", "hold no layers on this machine")
    topology: UserPath | None = option(None, "FILE", "a YAML file that says who holds which layers")

    @property
    def port(self) -> int:
        return self.api.port


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _unknown(what: str, name: str, known: Iterable[str]) -> UsageError:
    if name.strip("-").replace("-", "_").lower() in ("cluster_key", "api_key", "admin_token"):
        variable = "CAKE_" + name.strip("-").replace("-", "_").upper()
        return UsageError(f"{what} {name!r}: give secrets as {variable} or {variable}_FILE")
    nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)
    return UsageError(f"{what} {name!r}; did you mean {nearest[0]!r}?")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def _read_flags(settings: type[Settings], arguments: Sequence[str]) -> dict[str, Any]:
    parser = _Parser(
        f"cake-{settings.role}",
        description=settings.__doc__,
        epilog="--some-option is also CAKE_SOME_OPTION, or some_option in the --config file.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("--config", metavar="FILE", help="a TOML file of options")
    for name, field in settings.model_fields.items():
        if field.annotation is bool:
            parser.add_argument(_flag(name), action="store_true", help=field.description)
        else:
            parser.add_argument(_flag(name), metavar=field.title, help=field.description)
    flags, unknown = parser.parse_known_args(arguments)
    if unknown:
        known = map(_flag, ["config", *settings.model_fields])
        raise _unknown("unknown option", unknown[0].partition("=")[0], known)
    return vars(flags)


def _read_toml(path: Path, known: Iterable[str]) -> dict[str, tuple[Any, str]]:
    try:
        table = tomli.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None
    for key in table:
        if key not in known:
            raise _unknown(f"{path} has an unknown key", key, known)
    return {key: (value, f"{key} in {path}") for key, value in table.items()}


def read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            if len(text := file.read(_MOST_FILE + 1)) > _MOST_FILE:
                raise UsageError(f"{path} is over the limit of {_MOST_FILE >> 20} MiB")
        return text
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except ValueError:
        raise UsageError(f"{str(path)!r} is not a path") from None
