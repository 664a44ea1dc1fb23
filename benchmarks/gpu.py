"""Find out whether the code works on this GPU, and how fast it is. It needs no network.

    make gpu                                                 # writes runs/gpu/report.md
    python -m benchmarks.gpu --out runs/gpu --device cpu     # a rehearsal, at a tiny size

Each measurement has a process of its own, so the rest go on if one fails. Its output is kept in
logs/. The random models take up to 16 GB of disk in --out while it runs.
"""

import importlib.util
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

import torch

import model
import plan
import ppo
import sample
from benchmarks import sampling, shapes, speed, step, tables, workload
from benchmarks.workload import Figures
from experiments import preflight
from experiments.workflow import stages
from support import cli, metrics
from support.errors import RunError, UserError
from support.fast import fallback
from support.models import hub
from support.outputs import atomic, runs
from support.settings import read_recipe, require, to_flags
from support.training import ranks
from tests.programs import forks

forks.IMPORTS += [speed.__name__, stages.__name__, preflight.__name__]
Part = Literal["tests", "toy", "1.5B", "7B"]
SAMPLERS = {  # by the package that each needs
    "torch": ("ours", sampling.ours),
    "transformers": ("transformers", sampling.generate),
    "vllm": ("vLLM", sampling.vllm),
}
RESERVE = "allocator's reserve"  # a part of a plan
SAMPLER_PARTS = ("sampler's copy", "KV cache", "activations", "logits")  # of a plan's rollout


@dataclass(frozen=True, kw_only=True)
class Settings:
    out: str = ""  # gets report.md and logs/
    device: Literal["cuda", "cpu"] = "cuda"  # cpu rehearses every part at a tiny size
    only: tuple[Part, ...] = ("tests", "toy", "1.5B", "7B")  # the parts to run
    compile: bool = False  # measure speed with torch.compile, which adds some minutes


@dataclass(frozen=True)
class Size:
    shapes: dict[str, dict[str, Any]]
    problems: int  # each gets 4 responses, all decoded together
    prompt: int  # mean tokens
    response: int  # mean tokens, before they are cut at three times as many
    toy: str  # changes to recipes/toy.toml
    machine: dict[str, Any]


SIZES = {
    "cuda": Size(shapes.SHAPES, 32, 150, 256, "ppo.steps=20", {"bytes": 1 << 32}),
    "cpu": Size(
        {name: shapes.shape(32, 64, 2, (4, 2), 512, tied=name == "1.5B") for name in shapes.SHAPES},
        problems=2,
        prompt=10,
        response=6,
        toy="toy.steps=80 toy.width=32 toy.layers=1 toy.lr=1e-2 toy.train_problems=60 toy.test_problems=8 "
        "sft.steps=4 sft.batch_size=4 ppo.steps=2 ppo.rollout_size=4 ppo.max_new_tokens=12 "
        "ppo.micro_tokens=64 evaluate.max_new_tokens=12",
        machine={"bytes": 1 << 24, "sizes": [64]},
    ),
}


# The measurements


def machine(settings: workload.Settings, options: dict[str, Any]) -> Figures:
    """`speed.machine`, and the memory's bandwidth: the better of reading and of copying."""
    source, target = torch.ones(2, options["bytes"] // 8, device=settings.device)
    ways = {source.sum: source.nbytes, lambda: target.copy_(source): 2 * source.nbytes}
    bandwidth = max(moved / workload.timed(way)[1] for way, moved in ways.items() for _ in range(10))
    return speed.machine(settings, options) | {"bandwidth": bandwidth}


def cuda_tests(device: str) -> Figures:
    """Without a GPU, one of them runs on the CPU."""
    import pytest

    os.chdir(stages.ROOT)
    os.environ["NANOSATORI_TEST_DEVICE"] = device
    chosen = ["-m", "cuda"] if device == "cuda" else ["tests/cuda/test_cuda.py", "-k", "preflight and one"]
    sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "--continue-on-collection-errors", *chosen]))


def toy_stages(folder: Path, device: str) -> dict[str, stages.Stage]:
    """The demo's way to PPO in bf16, without the ORM and the restart states."""
    recipe = read_recipe(str(stages.ROOT / "recipes" / "toy.toml"))
    names = ("toy", "synth", "sft", "ppo", "evaluate")
    recipe = stages.read_tables({name: recipe[name] for name in names}, SIZES[device].toy.split(), "toy.toml")
    planned = stages.pipeline_stages(
        recipe, stages.Settings(out=str(folder), device=device, precision="bf16")
    )
    return {stage.name: stage for stage in planned}


def toy(folder: Path, device: str) -> Figures:
    torch.set_num_threads(1)  # its model is too small for more
    planned = toy_stages(folder, device)
    for name in ("toy", "synth", "sft", "ppo", "evaluate/sft", "evaluate/ppo"):
        stages.SCRIPTS[planned[name].table].main(to_flags(planned[name].values))
    return {name: hub.read_json(planned[f"evaluate/{name}"].result())["toy"] for name in ("sft", "ppo")}


def as_ppo(settings: workload.Settings) -> ppo.Settings:
    shared = {setting.name: getattr(settings, setting.name) for setting in fields(sample.Sampling)}
    return ppo.Settings(**shared, rollout_size=settings.limit, recompute=settings.recompute)


def worst_case(settings: ppo.Settings) -> Figures:
    """A plan is for the worst case, so that is what it is held against."""
    tokenizer, starts, _ = ppo.prepare(settings)
    models = ppo.load_models(tokenizer, *ranks.start(settings), settings)
    short = replace(settings, rollout_size=1, max_new_tokens=2)  # it makes Adam's state
    episodes, _ = ppo.iterate(models, tokenizer, starts, 1, 1, short)
    preflight.worst_case(models, tokenizer, episodes[0], plan.describe(settings).prompt, settings)
    return {"memory": metrics.peak_memory_gb(models.policy.device)}


def least_traffic(arch: model.Architecture, lengths: Sequence[int], prompt: float) -> float:
    """Bytes that decoding must read in bf16: the weights once a step, and each row's own keys and values."""
    cached = 4 * arch.layers * arch.kv_heads * arch.head_width
    weights = workload.token_flops(arch)  # 2 FLOP for each, and 2 bytes
    return (max(lengths) - 1) * weights + cached * sum((n - 1) * (prompt + n / 2) for n in lengths)


# Running them


def in_child(result: Path, work: Callable[..., Figures | None], *given: Any) -> None:
    os.environ.update(HF_HUB_OFFLINE="1", VLLM_NO_USAGE_STATS="1")
    figures = (work(*given) or {}) | {"fast paths": fallback.OUTCOMES}
    if torch.cuda.is_initialized():
        figures["reserved"] = torch.cuda.max_memory_reserved() / 1e9
    atomic.write_json(result, figures)


@dataclass
class Bench:
    settings: Settings
    scratch: Path
    seconds: dict[str, float] = field(default_factory=dict)  # of each measurement
    failures: dict[str, str] = field(default_factory=dict)  # the last line of each that failed
    fast_paths: dict[str, str] = field(default_factory=dict)  # as fallback.OUTCOMES, over all of them

    def measure(self, name: str, work: Callable[..., Figures | None], *given: Any) -> Figures | None:
        """What `work` returns, and what it "said". None if it failed."""
        result, began = self.scratch / f"{name}.json", time.monotonic()
        method = "spawn" if self.settings.device == "cuda" else "forkserver"
        try:
            ((status, said),) = forks.launch(in_child, result, work, *given, method=method, deadline=900)
        except TimeoutError as error:
            status, said = 1, f"{error}\nit was stopped after 15 minutes"
        self.seconds[name] = time.monotonic() - began
        atomic.write_text(Path(self.settings.out, "logs", f"{name}.log"), [said])
        metrics.say(f"{'FAILED' if status else 'ok    '} {name} [{self.seconds[name]:.0f} s]")
        if status:
            self.failures[name] = f"status {status}: {last_line(said)}"
            return None
        figures = hub.read_json(result, required=False)
        for path, fault in figures.get("fast paths", {}).items():
            self.fast_paths[path] = self.fast_paths.get(path) or fault
        return figures | {"said": said}

    def failed(self, name: str) -> str:
        return f"**Failed**, {self.failures[name]} ([log](logs/{name}.log))"

    def work_for(self, shape: str) -> workload.Settings:
        size = SIZES[self.settings.device]
        return workload.Settings(
            model=str(self.scratch / "model"),  # one shape at a time
            data=(str(self.scratch / "problems.jsonl"),),
            out=str(self.scratch / shape),
            device=self.settings.device,
            precision="bf16",
            compile=self.settings.compile,
            recompute=True,
            temperature=1.0,
            limit=size.problems,
            samples=4,
            slots=4 * size.problems,
            max_new_tokens=3 * size.response,
            step_prompts=size.problems,
            step_samples=4,
            step_tokens=3 * size.response,
        )


def last_line(said: str) -> str:
    """Libraries print warnings as a process ends, after the line that says how it went."""
    lines = [line for line in said.splitlines() if line.strip() and "warning:" not in line.lower()]
    return lines[-1] if lines else ""


def tests_section(bench: Bench) -> str:
    found = bench.measure("tests", cuda_tests, bench.settings.device)
    return last_line(found["said"]) if found else bench.failed("tests")


def toy_section(bench: Bench) -> str:
    folder, device = bench.scratch / "toy", bench.settings.device
    if not (found := bench.measure("toy", toy, folder, device)):
        return bench.failed("toy")
    values, n = toy_stages(folder, device)["ppo"].values, found["sft"]["n"]
    before, after = found["sft"]["accuracy"], found["ppo"]["accuracy"]
    text = f"{values['steps']} steps of PPO take accuracy on {n} problems from {before:.1%} to {after:.1%}."
    if device == "cuda" and metrics.wilson_interval(after, n)[0] <= metrics.wilson_interval(before, n)[1]:
        bench.failures["toy"] = "PPO gave no gain beyond the 95% intervals"
        text += f" {bench.failed('toy')}"
    checked = bench.measure("preflight", preflight.main, to_flags(values))
    checks = f"```\n{checked['said'].strip()}\n```" if checked else bench.failed("preflight")
    return f"{text}\n\nThe preflight of that run:\n\n{checks}"


def rollouts(bench: Bench, shape: str, job: plan.Job, hardware: Figures) -> tuple[str, Figures | None]:
    """A table of the samplers, and the figures of ours."""
    settings, rows, shares, results = bench.work_for(shape), [], {}, {}
    prompt = metrics.mean(map(len, workload.prompt_ids(settings)))
    options = {"rows": settings.slots, "cache": "dynamic"}  # of transformers
    for package, (name, sampler) in SAMPLERS.items():
        if not importlib.util.find_spec(package):
            rows.append({"": name, "tokens/s": "not installed"})
        elif found := bench.measure(f"{shape}-{name}", speed.seeded, sampler, settings, options):
            traffic = least_traffic(job.arch, found["lengths"], prompt)
            results[name], shares[name] = found, traffic / found["seconds"] / hardware["bandwidth"]
            row = {"": name, "tokens/s": f"{tables.rate(found):.0f}", "tokens": str(found["tokens"])}
            row |= {"longest row": str(max(found["lengths"])), "of the bandwidth": f"{shares[name]:.1%}"}
            if name != "ours" and "ours" in shares:  # by share, since each sampler draws other lengths
                row["our speed / theirs"] = f"{shares['ours'] / shares[name]:.2f}"
            rows.append(row)
        else:
            rows.append({"": name, "tokens/s": bench.failed(f"{shape}-{name}")})
    about = f"{settings.slots} rows decoded together, after prompts of {prompt:.0f} tokens on average."
    return f"{about}\n\n{tables.markdown(rows)}", results.get("ours")


def update(bench: Bench, shape: str, hardware: Figures) -> str:
    name = f"{shape}-step"
    if not (found := bench.measure(name, step.ours, bench.work_for(shape), {"advantage": "gae"})):
        return f"A step of PPO: {bench.failed(name)}"
    flops = found["update_flops"] / found["phases"]["update"]
    phases = ", ".join(f"{phase} {seconds:.1f} s" for phase, seconds in found["phases"].items())
    return (
        f"A step of PPO on {found['tokens']} response tokens: {phases}. The update does {flops / 1e12:.3g} "
        f"TFLOP/s of needed work: an MFU of {flops / hardware['peak']:.1%} of the measured peak."
    )


def memory_row(name: str, parts: dict[str, float], found: Figures) -> dict[str, str]:
    planned = sum(parts.values()) / plan.GB
    return {
        "GB": name,
        "tensors, planned": f"{planned - (parts['overhead'] + parts[RESERVE]) / plan.GB:.1f}",
        "measured": f"{found['memory']:.1f}",
        "with overhead, planned": f"{planned:.1f}",
        "reserved by torch": f"{found['reserved']:.1f}" if "reserved" in found else "",
    }


def shape_section(bench: Bench, shape: str, hardware: Figures | None) -> str:
    size, settings = SIZES[bench.settings.device], bench.work_for(shape)
    if not hardware:
        return "Not run, since the machine could not be measured."
    written = (Path(settings.model), size.shapes[shape], size.response, torch.device(settings.device))
    if not bench.measure(f"{shape}-weights", shapes.write_model, *written):
        return bench.failed(f"{shape}-weights")
    job = plan.describe(as_ppo(settings))
    phases, (table, ours) = plan.memory(job), rollouts(bench, shape, job, hardware)
    sampler = {part: phases["rollout"][part] for part in (*SAMPLER_PARTS, "overhead")}
    sampler[RESERVE] = phases["rollout"][RESERVE] * sum(sampler.values()) / sum(phases["rollout"].values())
    texts, memory = [table], [memory_row("the sampler alone", sampler, ours)] if ours else []
    if shape == "1.5B":  # one GPU cannot train the 7B
        texts.append(update(bench, shape, hardware))
        if found := bench.measure(f"{shape}-memory", worst_case, as_ppo(settings)):
            largest = max(phases.values(), key=lambda parts: sum(parts.values()))
            memory.append(memory_row("PPO, every row at the limit", largest, found))
        else:
            texts.append(f"PPO's memory: {bench.failed(f'{shape}-memory')}")
    return "\n\n".join(filter(None, [*texts, tables.markdown(memory)]))


def report(bench: Bench, sections: dict[str, str], state: str) -> str:
    paths = [
        {"fast path": name, "outcome": f"**fell back**: it {fault}" if fault else "taken"}
        for name, fault in dict(bench.fast_paths).items()
    ]
    times = ", ".join(f"{name} {seconds:.0f}" for name, seconds in dict(bench.seconds).items())
    sections = sections | {"Fast paths": tables.markdown(paths), "Seconds": times}
    if bench.settings.device == "cpu":
        state += " This is a rehearsal on a CPU with tiny models: its figures say nothing of a GPU."
    body = (f"## {title}\n\n{text}\n" for title, text in sections.items() if text)
    return "\n".join([f"# nanosatori on this machine\n\n{state}\n", *body])


def run_parts(bench: Bench, path: Path) -> None:
    settings, sections, began = bench.settings, dict[str, str](), time.monotonic()

    def add(title: str, text: str) -> None:
        sections[title] = text
        atomic.write_text(path, [report(bench, sections, "Not finished.")])

    options, size = SIZES[settings.device].machine, SIZES[settings.device]
    hardware = bench.measure("machine", machine, bench.work_for(""), options)
    if hardware:
        limits = (
            f"{hardware['peak'] / 1e12:.3g} TFLOP/s, and {hardware['bandwidth'] / 1e9:.0f} GB/s of memory"
        )
        add("Machine", f"{hardware['about']}.\n\nMeasured peaks: {limits}.")
    else:
        add("Machine", bench.failed("machine"))
    untimed = {"tests": ("The CUDA tests", tests_section), "toy": ("The toy in bf16", toy_section)}
    with ThreadPoolExecutor(2 if settings.device == "cuda" else 1) as pool:  # side by side
        started = {
            title: pool.submit(work, bench)
            for part, (title, work) in untimed.items()
            if part in settings.only
        }
        for title, future in started.items():
            add(title, future.result())
    shapes.write_problems(bench.scratch / "problems.jsonl", size.problems, size.prompt)
    for shape in size.shapes:
        if shape in settings.only:
            add(f"Random weights of the {shape} shape", shape_section(bench, shape, hardware))
    verdict = f"Failed: {', '.join(bench.failures)}." if bench.failures else "Nothing failed."
    minutes = (time.monotonic() - began) / 60
    atomic.write_text(path, [report(bench, sections, f"Finished in {minutes:.1f} minutes. {verdict}")])


def run(settings: Settings) -> None:
    require(settings, "out")
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise UserError(f"torch {torch.__version__} finds no GPU that it can use; --device cpu rehearses")
    out = Path(settings.out).absolute()
    with runs.lock(out / "logs" / ".lock", out), tempfile.TemporaryDirectory(dir=out) as scratch:
        bench = Bench(settings, Path(scratch))
        run_parts(bench, out / "report.md")
    print((out / "report.md").read_text())
    if bench.failures:
        raise RunError(f"failed: {', '.join(bench.failures)}; see {out / 'report.md'}")


def main(argv: Sequence[str] | None = None) -> None:
    cli.run(run, Settings, "gpu", argv)


if __name__ == "__main__":
    main()
