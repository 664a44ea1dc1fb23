"""The GPU recipes and commands against their memory plans, and evening.toml on tiny models."""

import json
import re

import pytest
import torch

import coat
import model
import ppo
from benchmarks.shapes import SHAPES, shape
from experiments import pipeline, plan, split
from experiments.workflow import arms, stages
from support import settings
from support.synthesis import client
from tests.fixtures import tiny
from tests.fixtures.helpers import flags, refusal
from tests.fixtures.tiny import ROOT, read_jsonl, write_jsonl

RECIPES = [path for path in sorted((ROOT / "recipes").glob("*.toml")) if "80 GB" in path.read_text()]
EVENING = ROOT / "recipes" / "evening.toml"
ARMS = arms.read_arms(str(ROOT / "recipes" / "ablations" / "arms.toml"))
LONG = {"max_position_embeddings": 32768}
MODELS = {  # by a pattern in the name: the config, and the billions of parameters on the model's card
    "Math-1.5B": (SHAPES["1.5B"], 1.54),
    "Math-7B|Satori-": (SHAPES["7B"], 7.61),
    "2.5-0.5B": (shape(896, 4864, 24, (14, 2), 151936, True) | LONG, 0.49),
    "2.5-1.5B": (SHAPES["1.5B"] | LONG, 1.54),
    "2.5-3B": (shape(2048, 11008, 36, (16, 2), 151936, True) | LONG, 3.09),
    "2.5-7B": (SHAPES["7B"] | LONG, 7.61),
    "2.5-14B": (shape(5120, 13824, 48, (40, 8), 152064, False) | LONG, 14.7),
    "2.5-32B": (shape(5120, 27648, 64, (40, 8), 152064, False) | LONG, 32.5),
    "Llama-3.1-8B": (shape(4096, 14336, 32, (32, 8), 128256, False) | LONG | {"model_type": "llama"}, 8.03),
}
ARCHITECTURES = {name: model.read_architecture(config, name) for name, (config, _) in MODELS.items()}
SIZES = {name: plan.count_parameters(arch) for name, arch in ARCHITECTURES.items()}
PROMPT = ppo.Settings.max_prompt_tokens  # the longest that a problem is taken to be


def test_the_shapes_have_their_models_sizes():
    for name, (_, billions) in MODELS.items():
        assert SIZES[name][0] / 1e9 == pytest.approx(billions, rel=0.01)


def read(recipe, *words):
    chosen = settings.parse(stages.Settings, "pipeline", ["--config", str(recipe), "--out", "o", *words])
    return stages.read_tables(settings.read_recipe(chosen.config), chosen.set, chosen.config), chosen


def needs(stage, planned, ranks, gb):
    """Bytes on a GPU. Any stage's sampling is PPO's rollout alone, and any stage's training its update."""
    given = stages.SCRIPTS[stage.table].Settings(**stage.values)

    def kind(name):
        if maker := next((other for other in planned if name.startswith(str(other.folder()))), None):
            return kind(maker.values["model"])
        return next(pattern for pattern in MODELS if re.search(pattern, name))

    def phases(name, like, prompt=PROMPT):
        return plan.memory(
            plan.Job(ARCHITECTURES[kind(name)], like, ranks, "cuda", prompt, SIZES[kind(name)], card=gb * 1e9)
        )

    def like_ppo(**values):
        shared = {name: getattr(given, name, 0) for name in ("micro_tokens", "precision", "lora_rank")}
        return ppo.Settings(device="cuda", advantage="group", **shared, **values)

    def sampler(name, slots, tokens, prompt=PROMPT):
        """Its weights, and what it takes while it works."""
        parts = phases(name, like_ppo(slots=slots, max_new_tokens=tokens, samples=slots + 1), prompt)[
            "rollout"
        ]
        weights, *working = (parts[part] for part in ("sampler's copy", "KV cache", "activations", "logits"))
        return weights, sum(working)

    if stage.table.endswith(("ppo", "preflight")):
        return max(sum(parts.values()) for parts in phases(given.model, given).values())
    if stage.table.endswith(("generator", "sft", "reward")):
        like = like_ppo(
            samples=2, minibatch_size=2 * given.batch_size, max_new_tokens=given.max_length - PROMPT
        )
        return sum(phases(given.model, like)["update"].values())
    if stage.table == "split" or given.data[0].endswith("responses.jsonl"):  # it loads no model
        return 0
    scorers = [getattr(given, role, "") for role in ("ranker", "scorer", "orm")]
    held = [sampler(name, 1, 1) for name in scorers if name]
    if stage.table == "synth":  # its agents also read up to two drafts
        drafts = PROMPT + 2 * given.max_new_tokens
        held.append(sampler(given.model, given.slots or 16, given.max_new_tokens, drafts))
        if not client.is_url(given.critic) and given.critic != "verifier":
            slots = given.critic_slots or given.slots
            held.append(sampler(given.critic, slots, given.critic_max_new_tokens, drafts))
    else:
        held.append(sampler(given.model, given.slots or 16, given.max_new_tokens))  # 0 takes what fits
    weights, working = zip(*held, strict=True)
    most = max(map(sum, held)) if getattr(given, "in_turn", False) else sum(weights) + max(working)
    return plan.slots.overhead(1) + 1.06 * most  # with the allocator's reserve


def too_large(recipe, *words, gb=80):
    """The stages that do not fit, in the recipe and in the ablations of it, with their GB."""
    tables, chosen = read(recipe, "--device", "cuda", *words)
    plans = [stages.pipeline_stages(tables, chosen)]
    if chosen.small:
        plans += [arms.arm_stages(tables, arm, chosen) for arm in ARMS.values()]
    found = [(s.name, needs(s, planned, chosen.ranks, gb) / 1e9) for planned in plans for s in planned]
    return {name: round(size) for name, size in found if size > gb}


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_every_stage_fits_its_gpu_and_ppo_is_validated_on_held_out_problems(recipe):
    assert len(RECIPES) >= 4 and too_large(recipe) == {}
    for changes in re.findall(r"^# +(--set .*)", recipe.read_text(), re.M):  # those that a comment offers
        assert too_large(recipe, *changes.split()) == {}
    first, *rest = stages.pipeline_stages(*read(recipe))
    assert first.table == "split" and not any(set(first.values["data"]) & set(s.values["data"]) for s in rest)
    assert rest[0].name == "preflight"
    for values in (stage.values for stage in rest if stage.table.endswith("ppo")):
        assert values["eval_data"] == (str(split.validation_file(first.values["out"])),)
        assert values["snapshot_every"]
    assert "@" not in str(settings.parse(ppo.Settings, "ppo", ["--config", str(recipe)]))  # so it runs alone


def manual(page):
    return (ROOT / "docs" / page).read_text(encoding="utf-8").replace("\\\n", "")


@pytest.mark.parametrize(("card", "gb"), [("24gb", 24), ("t4", 15)])
def test_the_evening_has_a_recipe_for_each_smaller_card(card, gb):
    recipe = EVENING.with_stem(f"evening-{card}")
    assert too_large(EVENING, gb=gb) and too_large(recipe, gb=gb) == {}
    assert read(recipe)[0].keys() == read(EVENING)[0].keys()
    assert card != "t4" or read(recipe)[1].precision == "fp32"


def planned_job(name, words, ranks=1, gb=80):
    given, name = settings.parse(ppo.Settings, "ppo", ["--device", "cuda", *words]), f"2.5-{name}"
    return plan.Job(ARCHITECTURES[name], given, ranks, "cuda", PROMPT, SIZES[name], card=gb * 1e9)


def test_the_table_of_models_and_cards_is_what_the_plan_says():
    def cell(name, gb, ranks, precision):
        for way, rank in (("all weights", 0), ("LoRA", 16)):
            words = f"--orm R --max-new-tokens 1024 --precision {precision} --lora-rank {rank}".split()
            if not plan.too_large(job := planned_job(name, words, ranks, gb)):
                update = sum(plan.memory(job)["update"].values()) / 1e9
                return f"{way}: {update:.0f} GB, {plan.slots_of(job)} slots"
        return "no"

    cards = [(15, 1, "fp32"), (24, 1, "bf16"), (80, 1, "bf16"), (80, 8, "bf16")]
    expected = [
        (name, " | ".join(cell(name, *card) for card in cards)) for name in ("0.5B", "1.5B", "3B", "7B")
    ]
    assert re.findall(r"^\| ([\d.]+B) \| (.*) \|$", manual("scale.md"), re.M) == expected


def test_countdown_fits_one_gpu_with_a_larger_base():
    assert too_large(EVENING.with_stem("countdown"), "--base", "Qwen/Qwen2.5-1.5B-Instruct") == {}


def write_parrot(folder, phrases):
    """A tiny Qwen2 whose every token is one of `phrases` or, a little more often, the end."""
    tiny.write_model(folder, "qwen2", spare_rows=8, max_position_embeddings=4096, num_hidden_layers=1)
    tokenizer = coat.load_tokenizer(folder)
    net = model.load(folder)
    tokenizer.backend.add_tokens(phrases)
    net.model.embed_tokens.weight.data[:, 0] = 100  # after the last norm, this channel is all there is
    net.model.norm.weight.data.fill_(1)
    net.lm_head.weight.data.zero_()[[*map(tokenizer.backend.token_to_id, phrases), tokenizer.eos_id], 0] = 3
    net.lm_head.weight.data[tokenizer.eos_id, 0] += 0.02
    tokenizer.prompt = coat.PLACE
    model.save(net, tokenizer, folder)
    return folder


def write_tiny_qwens(folder):
    """In place of the evening's four models."""
    solver = write_parrot(folder / "solver", ["\n\nSo it is \\boxed{10}.", "\n\nSo it is \\boxed{5}."])
    critic = write_parrot(
        folder / "critic", ["CHECK: It holds.\nSTEP: 1\nERROR: I slipped.\nHINT: Redo it.\n"]
    )
    tokenizer = coat.load_tokenizer(solver)
    ranker = model.load(solver, head="scalar", new_head=True)
    ranker.score.weight.data.normal_(generator=torch.Generator().manual_seed(0))
    model.save(ranker, tokenizer, folder / "ranker")
    return solver, [f"synth.model={solver}", f"synth.critic={critic}", f"synth.ranker={folder / 'ranker'}"]


def test_every_stage_of_the_evening_runs_on_tiny_models(tmp_path, monkeypatch, capsys):
    def launch(stage, _):
        stages.SCRIPTS[stage.table].main(settings.to_flags(stage.values))

    monkeypatch.setattr(pipeline, "launch", launch)
    rows = [{"question": f"Half of 20, {n}?", "answer": "20/2=<<20/2=10>>10\n#### 10"} for n in range(14)]
    train, test = (
        write_jsonl(tmp_path / "train.jsonl", rows[2:]),
        write_jsonl(tmp_path / "gsm.jsonl", rows[:2]),
    )
    base, changes = write_tiny_qwens(tmp_path)
    changes += [
        "split.held_out=3",
        "synth.limit=3",
        "reward.steps=5",
        "reward.lr=0.1",
        "ppo.steps=2",
        "ppo.rollout_size=8",
        "ppo.snapshot_every=1",
    ]
    out = tmp_path / "out"
    pipeline.main(
        flags(config=EVENING, out=out, base=base, train=train, test=test, set=changes, preflight=False)
    )

    assert list(json.loads((out / "results.json").read_text())) == ["base", "sft", "ppo"]
    assert coat.EXPLORE in (out / "synth" / "demonstrations.jsonl").read_text()
    steps = read_jsonl(out / "ppo" / "metrics.jsonl")
    assert "val_accuracy" in steps[-1] and all(row["reward_orm"] and row["count_plain"] < 8 for row in steps)
    assert (out / "ppo" / "snapshots" / "step-1").is_dir() and (out / "ppo" / "best").is_dir()
    held_out = {row["question"] for row in read_jsonl(out / "split" / "train.validation.jsonl")}
    met = {row["problem"] for name in ("synth", "sample") for row in read_jsonl(next(out.glob(f"{name}/*l")))}
    assert len(held_out) == 3 and held_out | met == {row["question"] for row in rows[2:]}
    assert len(met) == 9 and "also occur in the training data" not in capsys.readouterr().err


@pytest.mark.parametrize("layout", ["ours", "released"])
def test_a_problems_restart_states_are_held_out_together_in_any_order(tmp_path, layout):
    def state(problem, prefix, status):
        query = {"query": coat.PAPER_PROMPT.replace(coat.PLACE, problem) + prefix}
        start = query if layout == "released" else {"problem": problem, "prefix": prefix}
        return start | {"answer": "1", "reflect_status": status}

    prefixes = {0: "", 1: "Right.<|reflect|>", -1: "Wrong.<|reflect|>"}
    every = [(f"Problem {n}?", prefix, status) for n in range(10) for status, prefix in prefixes.items()]

    def starts(path):
        rows = split.read_problems([str(path)], settings.Common())
        return [(*coat.problem_and_prefix(row), row.extra.get("reflect_status", 0)) for row in rows]

    held = []
    for seed, ordered in enumerate((every, every[::-1])):
        data, out = (
            write_jsonl(tmp_path / "data.jsonl", [state(*s) for s in ordered]),
            tmp_path / f"{seed}.jsonl",
        )
        split.main(flags(data=data, out=out, held_out=4, seed=seed))
        held.append(starts(split.validation_file(out)))
        problems = {problem for problem, _, _ in held[-1]}
        assert len(problems) == 4 and sorted(held[-1]) == sorted((problem, "", 0) for problem in problems)
        assert starts(out) == [start for start in ordered if start[0] not in problems]
    assert held[0] == held[1]


def test_holding_out_every_problem_is_refused(tmp_path, capsys):
    data = write_jsonl(tmp_path / "data.jsonl", [{"problem": "1+1?", "answer": "2"}] * 3)
    line = refusal(split, capsys, data=data, out=tmp_path / "train.jsonl", held_out=1)
    assert "--held-out 1 leaves none of the 1 problems" in line
