"""A suite's TOML file: which models and engines to run, on which shapes and links, and how to check the KPIs."""

import difflib
import re
import shlex
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from paceline.bench.results import MAX_PART_BYTES, escape
from paceline.codecs import COMPRESSIONS
from paceline.errors import InputError
from paceline.launch.hosts import MAX_WORKERS
from paceline.text import read_small_text

SOLO = "solo"
"""The engine that is one worker alone. Every model also runs under it, as the reference for speed-up and scaling."""

_CODECS = {"paceline": COMPRESSIONS[1:], "ddp": ("fp16", "bf16", "powersgd"), SOLO: ()}
_OPTIONS = {"paceline": ("factors", "update_in_backward"), "ddp": (), SOLO: ()}
FILE_NAME = "suite.toml"
"""The name of the suite's copy in the folder of a run or a baseline."""
REAL_LINKS = "real"
MAX_EMULATED_HOSTS = 64
MAX_DELAYED_MBIT = 200
MAX_ROWS = 10_000

_RATE = re.compile(r"(\d{1,6}(?:\.\d{1,3})?) ?([kmg])(?:bit|bit/s|b/s|bps)")
_LATENCY = re.compile(r"(\d{1,4}(?:\.\d{1,2})?) ?ms")


class Engine(NamedTuple):
    """A library and its options, which a suite writes as in `paceline+int8+factors`."""

    library: str
    compression: str = "none"
    options: tuple[str, ...] = ()

    @classmethod
    def parse(cls, name: str) -> Self:
        library, *modes = (part.strip() for part in name.lower().split("+"))
        if library not in _CODECS:
            raise ValueError(f"unknown engine {name!r}. An engine must start with ddp or paceline")
        codecs = [mode for mode in modes if mode in _CODECS[library]]
        options = tuple(option for option in _OPTIONS[library] if option in modes)
        if len(codecs[:1]) + len(options) < len(modes):
            choices = f"one of {', '.join(_CODECS[library])}" if _CODECS[library] else "nothing"
            choices += "".join(f", and {option}" for option in _OPTIONS[library])
            raise ValueError(f"unknown engine {name!r}. After a +, {library} takes {choices}")
        return cls(library, codecs[0] if codecs else "none", options)

    def __str__(self) -> str:
        return "+".join(part for part in (self.library, self.compression, *self.options) if part != "none")


def bits_per_second(rate: str) -> float:
    if not (match := _RATE.fullmatch(rate.strip().lower())) or re.search(r"B(/s|ps)", rate) or not float(match[1]):
        raise ValueError(f"a rate must be in bits per second, such as 400mbit or 10gbit, but got {rate!r}")
    return float(match[1]) * 1000.0 ** (1 + "kmg".index(match[2]))


class Link(NamedTuple):
    """A rate, and optionally the round trip between two hosts, which a suite writes as in `40mbit+30ms`."""

    bits_per_second: float
    round_trip_ms: float = 0.0

    @classmethod
    def parse(cls, text: str) -> Self:
        rate, has_latency, latency = text.partition("+")
        if not has_latency:
            return cls(bits_per_second(rate))
        if not (match := _LATENCY.fullmatch(latency.strip().lower())):
            raise ValueError(f"a link's round trip must be under 10 s and in ms, as in 40mbit+30ms, but got {text!r}")
        return cls(bits_per_second(rate), float(match[1]))

    def __str__(self) -> str:
        """A link becomes part of a KPI's name, so it must have only one spelling."""
        mbit = self.bits_per_second / 1e6
        rate = f"{mbit / 1000:g}gbit" if mbit >= 1000 else f"{mbit:g}mbit"
        return f"{rate}+{self.round_trip_ms:g}ms" if self.round_trip_ms else rate


def _check_name(name: str) -> str:
    if not 0 < len(escape(name).encode()) <= MAX_PART_BYTES:
        raise ValueError(f"a name must have 1 to {MAX_PART_BYTES} bytes, because it becomes part of a file name")
    return name


def _split(arguments: object) -> object:
    return shlex.split(arguments) if isinstance(arguments, str) else arguments


def _as_list(items: object) -> object:
    return [items] if isinstance(items, str) else items


def _lower(text: object) -> object:
    return text.strip().lower() if isinstance(text, str) else text


def _unique(items: list[str]) -> list[str]:
    return list(dict.fromkeys(items))


_Name = Annotated[str, AfterValidator(_check_name)]
_LinkName = Annotated[str, AfterValidator(lambda text: str(Link.parse(text)))]
_EngineName = Annotated[str, AfterValidator(lambda name: str(Engine.parse(name)))]
_Arguments = Annotated[list[str], BeforeValidator(_split)]
_ONE_OR_MORE = BeforeValidator(_as_list), AfterValidator(_unique)


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        known = {}
        for key, value in table.items():
            if (field := key.lower().replace("-", "_")) not in cls.model_fields:
                choices = difflib.get_close_matches(field, cls.model_fields) or cls.model_fields
                raise ValueError(f"unknown key {key!r}. Use {', '.join(choices)}")
            if field in known:
                raise ValueError(f"{field} is given twice. Keep one")
            known[field] = value
        return known


class Model(_Table):
    network: str | None = None
    batch: int = Field(32, ge=1, le=65_536)
    size: int = Field(224, ge=1, le=4096)
    optimizer: Annotated[Literal["sgd", "adamw"], BeforeValidator(_lower)] = "sgd"
    max_grad_norm: float | None = Field(None, gt=0)
    replay_ms: float | None = Field(None, gt=0, le=600_000)
    accuracy_steps: int = Field(0, ge=0, le=1_000_000)
    command: _Arguments = []

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if "command" in self.model_fields_set and (not self.command or len(self.model_fields_set) > 1):
            raise ValueError("a script must have a command and no other key. Put its settings in the command")
        if self.replay_ms and self.accuracy_steps:
            raise ValueError("a replayed model cannot learn. Remove replay_ms or accuracy_steps")
        return self

    @property
    def arithmetic(self) -> Literal["real", "replayed", "script"]:
        return "script" if self.command else "replayed" if self.replay_ms else "real"


class Shape(_Table):
    """The size of a cluster."""

    workers: int = Field(ge=1, le=MAX_WORKERS)
    servers: int = Field(0, ge=0, le=MAX_WORKERS)
    launch: _Arguments = []


class Rule(_Table):
    """How to check the KPIs that match a pattern. An unset value comes from a later pattern, or from the name."""

    better: Annotated[Literal["higher", "lower"] | None, BeforeValidator(_lower)] = None
    threshold: float | None = Field(None, ge=0, lt=1)
    gate: bool = True
    skip_head: int = Field(0, ge=0)


class Suite(_Table):
    models: dict[_Name, Model] = {}
    shapes: dict[_Name, Shape] = {}
    engines: Annotated[list[_EngineName], *_ONE_OR_MORE] = ["ddp", "paceline"]
    links: Annotated[list[_LinkName], *_ONE_OR_MORE] = []
    link_rate: _LinkName | None = None
    launch: _Arguments = []
    at_once: int = Field(1, ge=1, le=64)
    repeats: int = Field(5, ge=1, le=1000)
    warmup: int = Field(5, ge=1, le=10_000)
    steps: int = Field(10, ge=1, le=10_000)
    kpis: dict[str, Rule] = {}

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if len(self.models) * len(self.shapes) * len(self.links or [REAL_LINKS]) * len(self.all_engines) > MAX_ROWS:
            raise ValueError(f"the matrix has more than {MAX_ROWS:,} rows. Split the suite")
        for name, model in self.models.items():
            if model.replay_ms and any("factors" in engine for engine in self.engines):
                raise ValueError(f"factors need a real model, but {name} is replayed. Put them in separate suites")
        for name, shape in self.shapes.items():
            if self.links and shape.workers + shape.servers > MAX_EMULATED_HOSTS:
                raise ValueError(f"shape {name} has too many hosts to emulate. The limit is {MAX_EMULATED_HOSTS}")
        for link in map(Link.parse, self.links):
            if link.round_trip_ms and link.bits_per_second > MAX_DELAYED_MBIT * 1e6:
                raise ValueError(
                    f"latency can be emulated only up to {MAX_DELAYED_MBIT}mbit, but a link is {link}. "
                    "Divide its rate by some factor, and multiply its round trip and replay_ms by the same"
                )
        if self.links and self.link_rate:
            raise ValueError("links emulates a network, but link_rate describes a real one. Remove one of them")
        return self

    @property
    def all_engines(self) -> list[str]:
        return _unique([SOLO, *self.engines])


def read_suite(path: Path) -> Suite:
    return parse_suite(read_small_text(path, "the command"), path)


def parse_suite(text: str, path: Path) -> Suite:
    try:
        return Suite.model_validate(tomllib.loads(text))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}. Note that strings need straight quotes.") from error
    except ValidationError as error:
        raise InputError(f"{path}: {_explain(error.errors()[0])}.") from error


def _explain(error: Mapping[str, Any]) -> str:
    where = ".".join(str(key) for key in error["loc"] if key != "[key]" and not isinstance(key, int))
    if error["type"] == "value_error":
        return (f"in {where}, " if where else "") + str(error["ctx"]["error"])
    if error["type"] == "missing":
        return f"{where} is missing. Add it"
    wanted = error["msg"].removeprefix("Input should be ")
    if error["type"] in ("model_type", "dict_type"):
        wanted = "a table, such as { key = value }"
    return f"{where} must be {wanted}, but got {error['input']!r:.80}"
