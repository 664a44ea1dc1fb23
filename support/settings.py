"""One dataclass gives a script its flags, its table in a recipe, its checks and its --help.

A field's type says which values are allowed, and the comment on its line is its help text.
"""

import argparse
import contextlib
import dataclasses
import difflib
import functools
import importlib.util
import inspect
import json
import math
import os
import re
import reprlib
import tomllib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn, TypeVar, get_args, get_origin, get_type_hints

from support.errors import UserError, nearest

S = TypeVar("S")


@dataclass(frozen=True)
class Range:
    wording: str
    holds: Callable[[float], bool]


@dataclass(frozen=True)
class Was:
    """Marks a field whose default has changed. A run that began under the old one continues under it."""

    default: Any


class Rate(float):
    """A default learning rate, which knows the one that LoRA takes in its place."""

    with_lora: float

    def __new__(cls, rate: float, with_lora: float = 0.0) -> "Rate":
        self = super().__new__(cls, rate)
        self.with_lora = with_lora
        return self


DEFAULTS = 2  # a run's record holds this as `defaults_version`; those from before the `Was` marks have none
INT64 = Range("below 2**63", lambda x: x < 2**63)
FLOAT32 = Range("from 1e-30 to 1e30, for fp32 to hold it", lambda x: x == 0 or 1e-30 <= x <= 1e30)
Seed = Annotated[int, Range("0 or more", lambda x: x >= 0)]
Count = Annotated[int, Range("1 or more", lambda x: x >= 1), INT64]
Whole = Annotated[Seed, INT64]
Positive = Annotated[float, Range("above 0", lambda x: x > 0), FLOAT32]
NonNegative = Annotated[float, Range("0 or more", lambda x: x >= 0), FLOAT32]
Share = Annotated[float, Range("from 0 to 1", lambda x: 0 <= x <= 1)]
Precision = Literal["auto", "native", "fp32", "bf16"]
Dashboards = tuple[Literal["tensorboard", "wandb"], ...]

FREE = "free"  # affects only memory, speed or logging, so it may change when a run continues
INPUT = "input"  # names a file or a model: a run compares its content, not its path
Input = Annotated[str, INPUT]
Inputs = Annotated[tuple[str, ...], INPUT]
SHARED = ("template", "system", "stop", "verifier", "lora_rank")  # a lone script reads these in [pipeline]
# The tables that a recipe may have. A lone script reads only one, but must notice if that is misspelt.
TABLES = ["pipeline", "toy", "small_toy", "riddles", "split", "generator", "synth", "sft", "habits", "sample"]
TABLES += ["orm_habits", "reward", "rae", "ppo", "distill", "round2_sft", "round2_ppo", "evaluate", "search"]
_ESCAPED_LATEX = re.compile(r"[\0\b\f]|\r(ight|angle|floor)|\t(imes|ext|heta)")  # what TOML makes of "\boxed"
_LONG_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:\\.|[^"\\\n])*+"|'[^'\n]*+')[ \t]*+){50}""")


@dataclass(frozen=True, kw_only=True)
class Common:
    """The settings that every stage has."""

    model: Input = ""  # a Hugging Face folder, a hub name, a run folder or one of its checkpoints
    data: Inputs = ()  # files, hf://datasets/... paths or benchmark names
    out: Annotated[str, FREE] = ""  # where the result goes
    limit: Whole = 0  # use the first N rows; 0 uses all
    seed: Seed = 0  # with the step and the row, decides everything that is random
    problem_field: str = ""  # the column that holds the problem; detected when empty
    answer_field: str = ""  # the column that holds the answer; detected when empty
    response_field: str = ""  # the column that holds the response; detected when empty
    template: str = ""  # the prompt: paper, chat (the model's own), or a text that holds {problem}
    system: str = ""  # a system turn, with --template chat
    verifier: str = ""  # module:name of a function (response, answer[, row]) that grades, or builtin
    device: Annotated[Literal["auto", "cpu", "cuda"], FREE] = "auto"  # auto: CUDA where present
    precision: Precision = "auto"  # of compute; auto: bf16 on CUDA only; native: also on a CPU that has it
    micro_tokens: Annotated[Whole, FREE] = 0  # in one pass, padding included; 0: 8192 on CUDA, else 768
    compile: Annotated[bool, FREE] = False  # use torch.compile, which takes a minute or so to start

    def __post_init__(self) -> None:
        if not self.micro_tokens:
            object.__setattr__(self, "micro_tokens", 8192 if self.on_cuda() else 768)

    def on_cuda(self) -> bool:
        import torch  # here, so that a recipe or a data file can be read without it

        return self.device == "cuda" or (self.device == "auto" and torch.cuda.is_available())


@dataclass(frozen=True, kw_only=True)
class Training(Common):
    """The settings that every training stage has."""

    start_from: Input = ""  # a run or a checkpoint, whose weights, optimiser and step begin a new --out
    lora_rank: Whole = 0  # train LoRA adapters of this rank, and freeze the weights; 0 trains all weights
    shard_ranks: Annotated[Whole, FREE] = 0  # ranks that share one copy of a model; 0: those of one node
    warmup: Share = 0.03  # share of the updates over which the learning rate rises (official code)
    lr_floor: Share = 0.1  # the cosine ends at this share of the peak (official code)
    max_grad_norm: Positive = 1.0  # gradients are scaled down to this norm (official code)
    save_every: Annotated[Count, FREE] = 50  # steps between checkpoints
    keep_checkpoints: Annotated[Count, FREE] = 2  # until the run ends; a damaged one costs only an interval
    snapshot_every: Annotated[Whole, FREE] = 0  # steps between models kept in snapshots/; 0 keeps none
    recompute: Annotated[bool | None, FREE] = None  # activations, to save memory; unset: on CUDA only
    log_to: Annotated[Dashboards, FREE] = ()  # also send metrics to tensorboard, wandb or both

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, rate in vars(self).items():
            if isinstance(rate, Rate):  # none was given
                object.__setattr__(self, name, rate.with_lora if self.lora_rank else float(rate))
        for name in self.log_to:
            if not importlib.util.find_spec(name):
                raise UserError(f"--log-to {name} needs its client: pip install {name}")

    def for_loading(self, device: Any, dtype: Any) -> dict[str, Any]:
        """The keyword arguments of `model.load`."""
        own = {name: getattr(self, name) for name in ("recompute", "compile", "lora_rank", "seed")}
        return own | {"device": device, "dtype": dtype}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def marked(kind: type, mark: str) -> set[str]:
    """The names of the fields that carry FREE or INPUT."""
    hints = get_type_hints(kind, include_extras=True)
    return {name for name, hint in hints.items() if mark in getattr(hint, "__metadata__", ())}


def former_defaults(kind: type) -> dict[str, Any]:
    hints = get_type_hints(kind, include_extras=True)
    marks = ((name, mark) for name, hint in hints.items() for mark in getattr(hint, "__metadata__", ()))
    rates = {name: float(rate) for name in hints if isinstance(rate := getattr(kind, name, None), Rate)}
    return rates | {name: mark.default for name, mark in marks if isinstance(mark, Was)}


def build(kind: type[S], values: dict[str, Any]) -> S:
    """Settings from the values given. The rest take their defaults, as they were when `out` was begun."""
    out, stored = values.get("out", ""), None
    if os.path.exists(out) or os.path.exists(out + ".partial"):
        record = Path(out, "settings.json") if os.path.isdir(out) else Path(out + ".settings.json")
        with contextlib.suppress(OSError, ValueError, TypeError):  # `runs.check` refuses a damaged record
            stored = dict(json.loads(record.read_bytes()))
    if stored and "defaults_version" not in stored:
        values = {k: old for k, old in former_defaults(kind).items() if stored.get(k, old) == old} | values
    return kind(**values)


def require(settings: Any, *names: str) -> None:
    if missing := [flag(name) for name in names if not getattr(settings, name)]:
        raise UserError(f"missing {', '.join(missing)}; see --help")


@functools.cache
def explanations(kind: type) -> dict[str, str]:
    """Each field's comment, read from the source of the dataclass and of its parents."""
    found: dict[str, str] = {}
    for parent in reversed(kind.__mro__[:-1]):
        with contextlib.suppress(OSError, TypeError):  # a profiler or a notebook may hide the source
            found |= re.findall(r"^    (\w+): .*?  # (.*)$", inspect.getsource(parent), re.MULTILINE)
    return found


def convert(value: Any, hint: Any, where: str) -> Any:
    """Check a flag's text, or a recipe's value, against a field's type."""
    kind, *marks = get_args(hint) if get_origin(hint) is Annotated else (hint,)
    if kind == bool | None:
        kind = bool
    if get_origin(kind) is tuple:
        if isinstance(value, str) and value.startswith("["):  # from --set; a flag's values come as a list
            value = read_toml(f"list = {value}", where)["list"]
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(convert(item, get_args(kind)[0], where) for item in items)
    if get_origin(kind) is Literal:
        if value not in get_args(kind):
            raise UserError(f"{where} must be one of {', '.join(get_args(kind))}, not {reprlib.repr(value)}")
        return value
    converted = value
    try:
        if isinstance(value, str) and kind is not str:
            converted = {"true": True, "false": False}[value.lower()] if kind is bool else kind(value)
        elif type(value) is int and kind is float:
            converted = float(value)
    except (KeyError, ValueError, OverflowError):
        pass
    if type(converted) is not kind or (kind is float and not math.isfinite(converted)):
        wording = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
        raise UserError(f"{where} must be {wording[kind]}, not {reprlib.repr(value)}")
    if kind is str and _ESCAPED_LATEX.search(value):
        raise UserError(f"{where} holds a control character: double a backslash in TOML")
    for mark in marks:
        if isinstance(mark, Range) and not mark.holds(converted):
            raise UserError(f"{where} must be {mark.wording}, not {value}")
    return converted


def read_toml(text: str, where: str) -> dict[str, Any]:
    if len(text) > 1_000_000 or _LONG_KEY.search(text):  # tomllib's cost is quadratic in a key's parts
        raise UserError(f"{where}: a recipe may have a million characters, and a key 50 dotted parts")
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{where}: not valid TOML: {error}") from None


def read_recipe(path: str) -> dict[str, Any]:
    try:
        with open(path, encoding="utf-8-sig") as file:
            return read_toml(file.read(1_000_001), path)
    except (OSError, UnicodeError) as error:
        raise UserError(f"{path}: {getattr(error, 'strerror', 'TOML must be saved as UTF-8')}") from None


def from_table(kind: type, table: Any, where: str) -> dict[str, Any]:
    """The checked values of a recipe's table."""
    if not isinstance(table, dict):
        raise UserError(f"{where} must be a table")
    hints = get_type_hints(kind, include_extras=True)
    values = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name not in hints:
            raise UserError(f"{where}: unknown key {key}{nearest(name, hints)}")
        values[name] = convert(value, hints[name], f"{where}: {key}")
    return values


def to_flags(values: dict[str, Any]) -> list[str]:
    """The command line that gives these values."""
    words = []
    for name, value in values.items():
        texts = list(map(str, value if isinstance(value, tuple) else [value]))
        if isinstance(value, bool):
            words.append(flag(name if value else "no_" + name))
        elif any(text.startswith("-") for text in texts):  # on its own, it would be taken for a flag
            words += [f"{flag(name)}={text}" for text in texts]
        else:
            words += [flag(name), *texts]
    return words


def from_recipe(kind: type, table: str, path: str) -> dict[str, Any]:
    """The shared keys of [pipeline], overridden by `table`. What is misspelt is refused."""
    recipe = read_recipe(path)
    for name, entries in recipe.items():
        if not isinstance(entries, dict):
            raise UserError(f"{path}: {name} must be a table, or stand in one, such as [{table}]")
        if name not in (table, *TABLES):
            raise UserError(f"{path}: unknown table [{name}]{nearest(name, (table, *TABLES))}")
    ours, common = [key for key in SHARED if hasattr(kind, key)], recipe.get("pipeline", {})
    shared = {key: common[key] for key in common if difflib.get_close_matches(key.lower(), ours, cutoff=0.75)}
    if table not in (*recipe, "pipeline") and not shared:
        raise UserError(f"{path} has no [{table}] table")
    own = from_table(kind, recipe.get(table, {}), f"{path} [{table}]")
    return from_table(kind, shared, f"{path} [pipeline]") | own


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(message)


def parse(kind: type[S], table: str, argv: Sequence[str] | None, about: str = "") -> S:
    """The defaults, overridden by the --config recipe's shared keys, then by its `table`, then by flags."""
    hints, helps = get_type_hints(kind, include_extras=True), explanations(kind)  # type: ignore[arg-type]
    parser = Parser(
        description=about,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    if "config" not in hints:
        parser.add_argument("--config", metavar="RECIPE", help=f"a TOML file with a [{table}] table")
    for field in dataclasses.fields(kind):  # type: ignore[arg-type]
        text = helps.get(field.name, "").replace("%", "%%")
        if field.default not in ("", (), None):
            text += f" [{field.default}]"
        if isinstance(field.default, bool | None):
            parser.add_argument(flag(field.name), nargs="?", const=True, metavar="BOOL", help=text)
            parser.add_argument(flag("no_" + field.name), dest=field.name, action="store_false")
        elif isinstance(field.default, tuple):
            parser.add_argument(flag(field.name), nargs="*", action="extend", metavar="X", help=text)
        else:
            parser.add_argument(flag(field.name), metavar="X", help=text)
    given, unknown = parser.parse_known_args(argv)
    if unknown:
        word = unknown[0].split("=")[0]
        raise UserError(f"unknown argument {word}{nearest(word, map(flag, hints))}")
    flags = vars(given)
    path = flags.get("config") if "config" in hints else flags.pop("config", None)
    values = from_recipe(kind, table, path) if path else {}
    values |= {name: convert(value, hints[name], flag(name)) for name, value in flags.items()}
    return build(kind, values)
