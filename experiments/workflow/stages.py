"""A recipe as a list of commands: which stages run, and which files pass between them.

A stage runs if the recipe has its table. The table holds that script's settings, and may replace
the `model` or `data` that the stage would otherwise get from the stages before it. There, "@synth"
means what that stage made; "@base", "@small", "@train", "@validation" and "@value" are known too.
"""

import os
import shlex
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import distill
import evaluate
import ppo
import rae
import reward
import sample
import sft
import synth
from experiments import habits, preflight, riddles, search, split, toy
from experiments.workflow import folders
from support.data.sources import local_file
from support.errors import UserError
from support.outputs import fingerprints
from support.settings import FREE, INPUT, SHARED, Count, Precision, Whole, build, from_table, marked, to_flags
from support.training import ranking

ROOT = Path(__file__).resolve().parents[2]
SCRIPTS = {
    "toy": toy,
    "small_toy": toy,  # a smaller base, made only if a stage asks for "@small"
    "riddles": riddles,  # problems for a pretrained base, and "@lessons" for its generator
    "split": split,  # holds problems out of the training data, as "@validation"
    "preflight": preflight,  # has no table: it takes the settings of [ppo], until that has begun
    "generator": sft,  # teaches a weak base to box its answers, so that it can serve synthesis
    "synth": synth,
    "sft": sft,
    "habits": habits,  # only for the toy: its model takes the place of the format-tuned one
    "orm_habits": habits,  # if given, the ORM starts from this model, and learns from its attempts
    "sample": sample,  # the format-tuned model's attempts, which the ORM and the restart states share
    "reward": reward,
    "rae": rae,
    "ppo": ppo,
    "distill": distill,
    "round2_sft": sft,
    "round2_ppo": ppo,
    "evaluate": evaluate,
    "search": search,  # of the format-tuned model
}
Tables = dict[str, dict[str, Any]]
Place = Callable[[str, str, dict[str, Any]], Path]  # a stage's (name, table, settings) -> its folder


@dataclass(frozen=True, kw_only=True)
class Settings:
    config: str = ""  # the recipe; its [pipeline] table may hold any setting below
    out: str = ""  # gets a folder for each stage, results.json and report.html
    base: str = ""  # the base model, unless the recipe has a [toy] table
    small: str = ""  # a weaker base, for a table that names "@small"
    train: tuple[str, ...] = ()  # problems to learn from
    test: tuple[str, ...] = ()  # problems on which each model is evaluated
    toy_split: Literal["test", "validation"] = "test"  # which of [toy] or [riddles] to evaluate on
    star_rounds: Whole = 0  # rounds of STaR, a baseline, with the settings of [distill] and [round2_sft]
    seed: Whole = 0  # of every stage
    ranks: Annotated[Count, FREE] = 1  # processes for each stage; above 1, torchrun launches them
    torchrun: Annotated[bool, FREE] = False  # launch ppo.py with torchrun on one rank too
    device: Literal["auto", "cpu", "cuda"] = "auto"  # of every stage
    precision: Precision = "auto"  # of every stage
    template: str = ""  # the prompt of every stage: paper, chat, or a text that holds {problem}
    system: str = ""  # a system turn for every stage, with --template chat
    stop: tuple[str, ...] = ()  # texts that end a response, in every stage that samples
    verifier: str = ""  # module:name of the function that grades answers in every stage
    lora_rank: Whole = 0  # above 0, every training stage trains adapters of this rank in place of all weights
    evaluate_base: bool = True  # false saves the time on a base that never boxes an answer
    set: tuple[str, ...] = ()  # changes to the recipe, such as ppo.lr=1e-6 ppo.bonus=0
    preflight: bool = False  # before the first long stage, try PPO's settings on the base model
    stop_after: str = ""  # the last stage to run now, such as rae or evaluate/sft
    check: bool = False  # check every setting, file and model that the stages name, and run none
    dry_run: bool = False  # print the commands, and run none


@dataclass(frozen=True)
class Stage:
    name: str  # and, in a pipeline, its folder
    table: str
    values: dict[str, Any]
    torchrun: bool = False  # on one rank too

    def settings(self) -> Any:
        """As its script will read them."""
        return build(SCRIPTS[self.table].Settings, self.values)

    def check_orm(self) -> None:
        """Called just before the stage starts: PPO must not be rewarded by an ORM that has learnt nothing."""
        if self.table.endswith("ppo") and (chosen := self.settings()).orm and chosen.orm_weight:
            ranking.check(chosen.orm, strict=True)

    def torchrun_flags(self, ranks: int) -> list[str]:
        """None if it runs as one plain process, as does any script that takes no --device."""
        launched = (ranks > 1 or self.torchrun) and hasattr(SCRIPTS[self.table].Settings, "device")
        return ["--standalone", f"--nproc_per_node={ranks}"] if launched else []

    def argv(self, ranks: int) -> list[str]:
        launcher = ["-m", "torch.distributed.run", *flags] if (flags := self.torchrun_flags(ranks)) else []
        return [sys.executable, *launcher, "-m", SCRIPTS[self.table].__name__, *to_flags(self.values)]

    def command(self, ranks: int = 1) -> str:
        """As a user would type it: in the checkout, or to the launcher if that started us."""
        module, flags = SCRIPTS[self.table].__name__, self.torchrun_flags(ranks)
        if "nanosatori" in sys.modules:
            start = [*(["torchrun", *flags, "-m"] if flags else []), "nanosatori", module.rpartition(".")[2]]
        else:
            script = ["-m", module] if "." in module else [f"{module}.py"]
            start = ["torchrun" if flags else "python", *flags, *script]
        return shlex.join([*start, *to_flags(self.values)])

    def result(self) -> Path:
        """What exists once the stage has finished."""
        out = Path(self.values["out"])
        measures = self.table in ("evaluate", "search")
        return out if out.suffix == ".jsonl" else out / ("results.json" if measures else "model")

    def folder(self) -> Path:
        return self.result().parent

    def inputs(self) -> dict[str, list[str]]:
        """The files and models that it reads, by setting."""
        named = {
            key: self.values.get(key) or () for key in sorted(marked(SCRIPTS[self.table].Settings, INPUT))
        }
        return {key: [value] if isinstance(value, str) else list(value) for key, value in named.items()}

    def outdated(self) -> bool:
        """Has a file or a model that it read been replaced since? Its own record says what it read."""
        read = folders.settings_in(self.folder()).get("inputs", {})
        return not all(
            fingerprints.same(read[key], fingerprints.content(self.values[key]), self.values[key])
            for key, names in self.inputs().items()
            if key in read and key != "start_from" and names
            if all(local_file(name) or os.path.exists(os.path.expanduser(name)) for name in names)
        )

    def reads(self, other: "Stage") -> bool:
        return any(
            Path(name).is_relative_to(other.folder()) for names in self.inputs().values() for name in names
        )


def outdated(planned: Sequence[Stage]) -> list[Stage]:
    """The stages with a replaced input, and those that depend on them."""
    found: list[Stage] = []
    for stage in planned:
        if any(map(stage.reads, found)) or (stage.result().exists() and stage.outdated()):
            found.append(stage)
    return found


def read_tables(recipe: dict[str, Any], changes: Sequence[str], where: str) -> Tables:
    """Check the whole recipe now, so that a typo in the last table does not wait for the first to run."""
    tables = {}
    for name in (name for name in recipe if name != "pipeline"):
        tables[name] = from_table(SCRIPTS[name].Settings, recipe[name], f"{where} [{name}]")
    for change in changes:
        target, equals, value = change.partition("=")
        name, _, key = target.partition(".")
        if not equals or name not in (*tables, "evaluate", "search"):  # the last two need no table
            raise UserError(f"--set {target}: expected TABLE.KEY=VALUE, with a table of {', '.join(tables)}")
        given = from_table(SCRIPTS[name].Settings, {key: value}, f"--set {name}")
        tables[name] = tables.get(name, {}) | given
    if fixed := {"model", "responses"} & set(tables.get("evaluate", {})):
        raise UserError(f"{where} [evaluate]: {min(fixed)} does not apply: each stage's model is evaluated")
    if named := [name for name, table in tables.items() if "out" in table]:
        raise UserError(f"{where} [{named[0]}]: the pipeline chooses each stage's out")
    return tables


@dataclass
class Planner:
    tables: Tables
    settings: Settings
    place: Place
    stages: list[Stage] = field(default_factory=list)
    made: dict[str, tuple[str, ...]] = field(default_factory=dict)  # what "@name" stands for

    def resolve(self, name: str, where: str) -> tuple[str, ...]:
        if not name.startswith("@"):
            return (name,) if name else ()
        if name == "@small" and "small" not in self.made:
            self.made["small"] = self.resolve(self.settings.small or self.add("small_toy"), where)
            if not self.made["small"]:
                raise UserError(f"{where}: nothing before it makes @small; name a weaker base with --small")
        if not self.made.get(name[1:]):
            known = ", ".join(f"@{key}" for key, outputs in self.made.items() if outputs)
            raise UserError(f"{where}: nothing before it makes {name}; there are {known or 'none'}")
        return self.made[name[1:]]

    def add(self, table: str, file: str = "", name: str = "", **inputs: Any) -> str:
        """Add the stage if the recipe has it. Returns its output, or "" if it does not run.

        The table overrules `inputs`, unless the stage is one of several with a `name` of its own.
        """
        if table not in self.tables:
            return ""
        values = inputs | self.tables[table] | (inputs if name else {})
        where = f"{self.settings.config} [{table}]"
        for key in marked(SCRIPTS[table].Settings, INPUT) & set(values):
            given = [values[key]] if isinstance(values[key], str) else values[key]
            found = tuple(path for each in given for path in self.resolve(each, where))
            if not found and key in ("model", "data"):
                raise UserError(f"{where} has no {key}: set it there, or add the stage that makes it")
            values[key] = found if key.endswith("data") else "".join(found[:1])
        if self.settings.verifier and values.get("verifier") == "":
            values["verifier"] = "builtin"
        values.setdefault("seed", self.settings.seed)
        for key in ("device", "precision", *SHARED):
            chosen = getattr(self.settings, key)
            if chosen != getattr(Settings, key) and hasattr(SCRIPTS[table].Settings, key):
                values[key] = chosen if key == "device" else values.get(key, chosen)
        values = {key: value for key, value in values.items() if value != ""}
        out = values["out"] = str(self.place(name or table, table, values) / file)
        self.stages.append(Stage(name or table, table, values, self.settings.torchrun and table == "ppo"))
        self.made[name or table] = (out,)
        return out


def pipeline_stages(tables: Tables, settings: Settings, place: Place | None = None) -> list[Stage]:
    tables = {"evaluate": {}} | tables
    planner = Planner(tables, settings, place or (lambda name, _, __: Path(settings.out, name)))
    add = planner.add

    def measure(name: str, model: str) -> None:
        if model:
            add("evaluate", name=f"evaluate/{name}", model=model, data=test)
            if tables["evaluate"].get("temperature"):
                greedy: dict[str, Any] = {"temperature": 0.0, "samples": 1}
                add("evaluate", name=f"evaluate/{name}_greedy", model=model, data=test, **greedy)

    base, train, test = settings.base, settings.train, tables["evaluate"].get("data", settings.test)
    if base and "toy" in tables:
        raise UserError(f"--base {base}: {settings.config} makes its own base in [toy]; use another recipe")
    if made := add("toy"):
        base, train = made, train or (f"{made}/train.jsonl",)
        beyond = "beyond" if settings.toy_split == "test" else "beyond_validation"
        splits = [settings.toy_split, beyond] if tables["toy"].get("beyond") else [settings.toy_split]
        test = test or tuple(f"{made}/{name}.jsonl" for name in splits)
    if made := add("riddles", "train.jsonl"):
        folder = Path(made).parent
        train, test = train or (made,), test or (f"{folder}/{settings.toy_split}.jsonl",)
        planner.made |= {name: (f"{folder}/{name}.jsonl",) for name in ("lessons", "validation")}
    validated: dict[str, Any] = {}
    if kept := add("split", "train.jsonl", data=train):
        train, planner.made["validation"] = (kept,), (str(split.validation_file(kept)),)
        validated = {"eval_data": "@validation"}
    planner.made |= {"base": planner.resolve(base, "--base"), "train": train}
    if settings.preflight and "ppo" in tables and not Path(settings.out, "ppo").exists():
        # Memory and collectives depend only on shapes, so the base stands in for the models to come.
        tables["preflight"] = {k: v for k, v in tables["ppo"].items() if k not in marked(ppo.Settings, INPUT)}
        with_orm = "reward" in tables or tables["ppo"].get("orm")
        add("preflight", model=base, data=train, orm=base if with_orm else "")
    measure("base", base if settings.evaluate_base else "")

    # Round 1
    generator = add("generator", model=base, data=train) or base
    demonstrations = add("synth", "demonstrations.jsonl", model=generator, data=train)
    if demonstrations and "rae" in tables and planner.stages[-1].settings().continuation == "fresh":
        # A model that learns from fresh retries reflects only after a whole attempt.
        tables["rae"] = {"after_solution": True} | tables["rae"]
    tuned = add("sft", model=base, data=demonstrations or train)
    teacher = add("orm_habits", model=tuned or base)
    tuned = add("habits", model=tuned or base) or tuned
    measure("sft", tuned)
    tuned = tuned or base
    attempts = add("sample", "responses.jsonl", model=tuned, data=train) or train
    judged = attempts
    if teacher:
        judged = add("sample", "responses.jsonl", "orm_sample", model=teacher, data=train) or train
    orm = add("reward", model=teacher or tuned, data=judged) or tables.get("ppo", {}).get("orm", "")
    plain: dict[str, Any] = {}
    if tables.get("sft", {}).get("continue_only") and "rae" in tables:
        # Plain chain of thought has no <|reflect|> to restart with. It gets the full method's problems.
        plain, taught = {"restarts": False}, demonstrations or train
        theirs = add("sft", name="with_actions/sft", model=base, data=taught, continue_only=False)
        tries = add("sample", "responses.jsonl", "with_actions/sample", model=theirs, data=train) or train
        starts = add("rae", "restarts.jsonl", "with_actions/rae", model=theirs, data=tries)
    else:
        starts = add("rae", "restarts.jsonl", model=tuned, data=attempts)
    if policy := add("ppo", model=tuned, orm=orm, data=starts or train, **plain, **validated):
        planner.made["value"] = (f"{policy}/value",)
    measure("ppo", policy)

    # Round 2
    distilled = add("distill", "demonstrations.jsonl", model=policy, data=train)
    student = add("round2_sft", model=base, data=distilled)
    measure("round2", add("round2_ppo", model=student, orm=orm, data=train, **validated) or student)

    # Baselines
    if settings.star_rounds and not {"distill", "round2_sft"} <= set(tables):
        raise UserError(f"{settings.config}: star_rounds needs the tables [distill] and [round2_sft]")
    star = generator
    for number in range(1, settings.star_rounds + 1):
        asked = {"model": star, "data": train, "keep": 1.0, "rationalise": True}
        rationales = add("distill", "demonstrations.jsonl", f"star/{number}/distill", **asked)
        star = add("round2_sft", name=f"star/{number}/sft", model=base, data=rationales)
    measure("star", star if settings.star_rounds else "")
    as_evaluated = {key: value for key, value in tables["evaluate"].items() if key != "samples"}
    if not as_evaluated.get("temperature"):  # a search must sample
        as_evaluated.pop("temperature", None)
    add("search", **as_evaluated | {"model": tuned, "data": test})
    return planner.stages
