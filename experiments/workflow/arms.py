"""An arm of an ablation is a few lines laid over a recipe. This file turns each into its stages.

    [no_bonus]
    ppo.bonus = 0

A stage's folder is named after a hash of its settings, among which are the folders of its inputs.
So arms share exactly the stages that they have in common, and a changed stage never meets old work.
"""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from experiments.workflow import folders, stages
from experiments.workflow.stages import Stage, Tables
from support.errors import UserError, nearest
from support.outputs import fingerprints
from support.settings import FREE, INPUT, Positive, convert, former_defaults, from_table, marked, read_recipe

OWN_KEYS = ("result", "against", "skip", "scale", "pipeline")
PIPELINE_KEYS = ("base", "small", "train", "test", "star_rounds", "lora_rank")
_sampled = functools.cache(fingerprints.fingerprint)  # once, though every arm and seed asks


@dataclass(frozen=True)
class Arm:
    name: str
    result: str = "ppo"  # what is measured: base, sft, ppo, round2, star or search
    against: str = "full"  # the arm that it is compared with
    skip: tuple[str, ...] = ()  # tables of the recipe to leave out
    scale: Tables = field(default_factory=dict)  # settings to multiply, whatever the recipe makes them
    pipeline: dict[str, Any] = field(default_factory=dict)  # changes to [pipeline]
    tables: Tables = field(default_factory=dict)  # changes to the other tables, or new ones


def read_arm(name: str, entry: Any, where: str) -> Arm:
    if not isinstance(entry, dict):
        raise UserError(f"{where} must be a table")
    for key in entry:
        if key not in (known := {*OWN_KEYS, *stages.SCRIPTS} - {"preflight"}):
            raise UserError(f"{where}: unknown key {key}{nearest(key, known)}")
    pipeline = from_table(stages.Settings, entry.get("pipeline", {}), f"{where} [pipeline]")
    if fixed := set(pipeline) - set(PIPELINE_KEYS):
        raise UserError(f"{where}: an arm cannot set pipeline.{min(fixed)}, only {', '.join(PIPELINE_KEYS)}")
    scale = entry.get("scale", {})
    if not isinstance(scale, dict) or not all(isinstance(table, dict) for table in scale.values()):
        raise UserError(f"{where}: expected scale.TABLE.KEY = FACTOR")
    own = from_table(Arm, {key: entry[key] for key in ("result", "against", "skip") if key in entry}, where)
    tables = stages.read_tables({key: entry[key] for key in entry if key not in OWN_KEYS}, (), where)
    return Arm(name, **own, scale=scale, pipeline=pipeline, tables=tables)


def read_arms(path: str) -> dict[str, Arm]:
    arms = {name: read_arm(name, entry, f"{path}, arm {name}") for name, entry in read_recipe(path).items()}
    if not arms:
        raise UserError(f"{path} has no arms")
    for arm in arms.values():
        if arm.against and arm.against not in arms:
            raise UserError(
                f"{path}, arm {arm.name}: no arm {arm.against} to be against{nearest(arm.against, arms)}"
            )
    return arms


def overlay(recipe: Tables, arm: Arm, lora_rank: int) -> Tables:
    for name in (*arm.skip, *arm.scale):
        if name not in stages.SCRIPTS:
            raise UserError(f"arm {arm.name}: unknown table {name}{nearest(name, stages.SCRIPTS)}")
    names = [name for name in recipe | arm.tables if name not in arm.skip]
    tables = {name: recipe.get(name, {}) | arm.tables.get(name, {}) for name in names}
    if tables.get("search", {}).get("method", "vote") != "vote":
        tables["search"].pop("final_answer", None)  # the task's, but only a vote takes it
    for name in set(arm.scale) & set(tables):
        kind = stages.SCRIPTS[name].Settings
        given = ({"lora_rank": lora_rank} if hasattr(kind, "lora_rank") else {}) | tables[name]
        for key, factor in arm.scale[name].items():
            where = f"arm {arm.name}: scale.{name}.{key}"
            value = given[key] if key in given else getattr(kind(**given), key, None)
            if type(value) not in (int, float):
                raise UserError(f"{where} is not a setting that holds a number")
            scaled = value * convert(factor, Positive, where)
            tables[name][key] = max(min(1, value), round(scaled)) if type(value) is int else scaled
    return tables


def stage_folder(out: Path, _: str, table: str, values: dict[str, Any]) -> Path:
    """Settings that affect only speed, or repeat a default, do not count. Outside files count by content."""
    kind = stages.SCRIPTS[table].Settings
    free, inputs = marked(kind, FREE), marked(kind, INPUT)

    def named(settings: dict[str, Any], defaults: dict[str, Any], content: Callable[[str], Any]) -> Path:
        def identity(name: str) -> Any:
            return str(Path(name).relative_to(out)) if Path(name).is_relative_to(out) else content(name)

        telling = {
            key: [identity(name) for name in ([value] if isinstance(value, str) else value)]
            if key in inputs
            else value
            for key, value in settings.items()
            if key not in free and value != defaults.get(key, getattr(kind, key))
        }
        digest = hashlib.sha256(json.dumps(telling, sort_keys=True).encode()).hexdigest()
        return out / f"{table}-{digest[:10]}"

    # Older folders are named by the defaults of their day, and by only a sample of each input.
    old = named(values, former_defaults(kind) | {"verifier": "builtin"}, _sampled)
    stored = folders.settings_in(old)
    if stored and "defaults_version" not in stored and not Stage("", table, values | {"out": old}).outdated():
        return old
    changing = dict.fromkeys(former_defaults(kind))  # a default that has changed, or depends on LoRA, counts
    return named(dataclasses.asdict(kind(**values)), changing, fingerprints.content)


def arm_stages(recipe: Tables, arm: Arm, settings: stages.Settings) -> list[Stage]:
    """The arm's evaluations, after the stages that they need and no others."""
    out, where = Path(settings.out, "stages"), f"arm {arm.name} on {settings.config}"
    settings = dataclasses.replace(settings, **arm.pipeline, config=where, preflight=False)
    tables = overlay(recipe, arm, settings.lora_rank)
    every = stages.pipeline_stages(tables, settings, functools.partial(stage_folder, out))
    measured = "search" if arm.result == "search" else f"evaluate/{arm.result}"
    needed: list[Stage] = []
    for stage in reversed(every):
        if stage.name.removesuffix("_greedy") == measured or any(later.reads(stage) for later in needed):
            needed.insert(0, stage)
    if not needed:
        raise UserError(f"{where} has no stage that gives its result, {arm.result}; see --only")
    return needed
