"""Sampling and one RL step, against the peers, on the same weights, prompts, precision and threads.

    pip install -r benchmarks/requirements.txt
    python -m benchmarks.speed --threads 2 --rounds 1 --only ours generate ours-group trl

Sampling: ours, generate (transformers) and vllm. One step: ours-group (GRPO), ours-gae (PPO) and trl
(GRPO), in which no group has equal rewards; ours-skipping is ours-group with some that do.
The contenders take turns, each in a process of its own. Loading and warm-up are not timed.
"""

import importlib.metadata
import importlib.util
import multiprocessing
import os
import random
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import torch
import torch.nn.functional as F

from benchmarks import sampling, shapes, step, workload
from benchmarks.workload import Figures, Settings
from support import cli
from support.errors import RunError, UserError
from support.metrics import peak_memory_gb, say, table
from support.models import hub
from support.training import ranks

Measure = Callable[[Settings], Figures]
SAMPLERS: dict[str, Measure] = {"ours": sampling.ours, "generate": sampling.generate, "vllm": sampling.vllm}
STEPS: dict[str, Measure] = {
    "ours-group": partial(step.ours, advantage="group"),
    "ours-skipping": partial(step.ours, advantage="group", skipping=True),
    "ours-gae": partial(step.ours, advantage="gae"),
    "trl": step.trl,
}
PEERS = {"generate": "transformers", "vllm": "vllm", "trl": "trl"}  # and the package that each needs
SIDES = {"cuda": (4096, 8192), "cpu": (512, 1024, 2048)}  # of the matrices that `machine` multiplies


def is_installed(contender: str) -> bool:
    return bool(importlib.util.find_spec(PEERS.get(contender, "torch")))


def machine(settings: Settings) -> Figures:
    """The fastest matrix multiply of the ways that torch offers."""
    (device, dtype), rates = ranks.start(settings), []
    for size in SIDES[device.type]:
        x, weight = torch.randn(2, size, size, device=device, dtype=dtype)
        ways = [partial(torch.mm, x, weight), partial(F.linear, x, weight)]
        if x.is_cpu and dtype == torch.float32 and torch.backends.mkldnn.is_available():
            packed = torch.ops.mkldnn._reorder_linear_weight(weight, size)
            ways.append(partial(torch.ops.mkldnn._linear_pointwise, x, packed, None, "none", [], ""))
        rates += [2 * size**3 / workload.timed(way)[1] for way in ways for _ in range(5)]
    name = torch.cuda.get_device_name(device) if x.is_cuda else torch.backends.cpu.get_cpu_capability()
    return {"about": f"{name}, {torch.get_num_threads()} threads, {dtype}", "FLOP/s": max(rates)}


def seeded(measure: Measure, settings: Settings) -> Figures:
    torch.manual_seed(settings.seed)
    random.seed(settings.seed)
    figures = measure(settings)
    return {"peak GB": peak_memory_gb(ranks.start(settings)[0])} | figures


def alone(measure: Measure, settings: Settings) -> Figures:
    """Measure in a new process, so that its peak memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(seeded, measure, settings).result()


def spread(values: Sequence[float]) -> str:
    return f"{median(values):.1f}" + (f" ({min(values):.1f} to {max(values):.1f})" if values[1:] else "")


def rows_of(rounds: dict[str, list[Figures]], peak: float) -> list[dict[str, str]]:
    """Medians. Samplers draw different lengths, so they are compared by their rates, and steps by time."""
    rows, costs = [], {}
    for name, its in rounds.items():
        typical = {key: median(each[key] for each in its) for key in its[0] if its[0][key] is not None}
        row = {"": name, "tokens": f"{typical['tokens']:.0f}"}
        if name in SAMPLERS:
            row["tokens/s"] = spread(rates := [each["tokens"] / each["seconds"] for each in its])
            costs[name] = 1 / median(rates)
        else:
            row["seconds"], costs[name] = spread([each["seconds"] for each in its]), typical["seconds"]
            row |= {phase: f"{typical[phase]:.1f}" for phase in ("rollout", "update")}
            row["mixed groups"] = f"{typical['mixed groups']:.0f}"
        row["MFU"] = f"{typical['FLOP/s'] / peak:.1%}" if "FLOP/s" in typical else "-"  # of a step's update
        row["peak GB"] = f"{typical['peak GB']:.2f}" if "peak GB" in typical else "-"
        rows.append(row | {"time / first row's": f"{costs[name] / next(iter(costs.values())):.2f}"})
    return rows


def write_random(settings: Settings) -> Figures:
    """Responses end at random, on average after a third of --max-new-tokens at temperature 1."""
    shapes.write_model(Path(settings.model), shapes.SHAPES[settings.shape], settings.max_new_tokens // 3)
    shapes.write_problems(Path(*settings.data), max(settings.limit, settings.step_prompts), 75, 225)
    return {}


def compare(settings: Settings) -> None:
    contenders, failed = SAMPLERS | STEPS, []
    rounds: dict[str, list[Figures]] = {
        name: [] for name in settings.only or filter(is_installed, contenders)
    }
    if "trl" in rounds and settings.step_prompts * settings.step_samples % settings.trl_micro_batch:
        raise UserError("--trl-micro-batch must divide the step's responses")
    workload.prompt_ids(settings)  # a mistake in --data is no contender's failure
    threads = str(settings.threads or torch.get_num_threads())
    os.environ.update(OMP_NUM_THREADS=threads, MKL_NUM_THREADS=threads)
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_PROGRESS_BARS="1", VLLM_NO_USAGE_STATS="1")
    before = alone(machine, settings)
    for seed in range(settings.seed, settings.seed + settings.rounds):
        for name in (name for name in rounds if name not in failed):
            try:
                rounds[name].append(found := alone(contenders[name], replace(settings, seed=seed)))
                say(f"{name}: {found['tokens']} tokens in {found['seconds']:.1f} s")
            except Exception as error:  # a peer may be absent, or fail in any way
                say(f"{error.__cause__ or ''}{name} failed: {error}")  # the cause is its traceback
                failed.append(name)
    peak = max(before["FLOP/s"], alone(machine, settings)["FLOP/s"])  # one may have met a busy moment
    packages = ["torch", *(PEERS[name] for name in rounds if name in PEERS and rounds[name])]
    print(before["about"], *(f"{name} {importlib.metadata.version(name)}" for name in packages), sep=", ")
    print(f"MFU is against the fastest multiply here, {peak / 1e9:.0f} GFLOP/s.")
    for kind in (SAMPLERS, STEPS):
        if rows := rows_of({name: rounds[name] for name in kind if rounds.get(name)}, peak):
            print(f"\n{table(rows)}", flush=True)
    if failed:
        raise RunError(f"failed: {', '.join(failed)}")


def run(settings: Settings) -> None:
    if settings.top_p != 1 or settings.stop or settings.verifier or (settings.out and not settings.shape):
        raise UserError("--top-p, --stop and --verifier do not apply here, nor does --out without --shape")
    with tempfile.TemporaryDirectory(dir=settings.out or None) as scratch:
        if settings.shape:
            settings = replace(settings, model=f"{scratch}/model", data=(f"{scratch}/problems.jsonl",))
            alone(write_random, settings)
        compare(replace(settings, model=str(hub.model_folder(settings.model)), verifier="builtin"))


if __name__ == "__main__":
    cli.run(run, Settings, "speed", None)
