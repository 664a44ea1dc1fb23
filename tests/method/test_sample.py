"""sample.py and decoder.py, against the plain model and against transformers."""

import dataclasses
import functools
import io
import json
import random
import re
import subprocess
import sys

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import coat
import decoder
import model
import sample
from support.data.problems import Problem
from support.data.responses import checker
from support.fast import fallback, prepacked
from support.models.stops import Stops
from support.training import batches
from tests.fixtures import tiny
from tests.fixtures.sampling import (
    DEVICES,
    STOPS,
    generate,
    greedy_ids,
    load_decoder,
    logprob_gaps,
    random_prompts,
)

FAMILIES = ("llama", "qwen2", "qwen3", "granite")


def ids_of(rows):
    return [row.ids for row in rows]


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def refusal(capsys, *flags, status=2):
    """The one line with which the script refuses."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as exit:
        sample.main(list(map(str, flags)))
    greeting = ("device: ", "first prompt: ", "its gold answer: ")
    (line,) = (line for line in capsys.readouterr().err.splitlines() if not line.startswith(greeting))
    assert exit.value.code == status and line.startswith("sample: error: ")
    return line


@pytest.fixture(scope="module")
def policy(base):
    return load_decoder(base)


@pytest.fixture
def prefills(policy, monkeypatch):
    """The number of real tokens that each prefill reads."""
    counts, prefill = [], policy.prefill

    def counting(ids, lengths, shared=None):
        counts.append(int(lengths.sum()))
        return prefill(ids, lengths, shared)

    monkeypatch.setattr(policy, "prefill", counting)
    return counts


# The decoder against the plain model


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_cached_logits_by_chunk_and_by_token_equal_a_full_pass(tmp_path, family, device):
    folder = tiny.write_model(tmp_path, family, attention_bias=True, mlp_bias=family == "llama")
    device = torch.device(device)
    policy, plain = load_decoder(folder, device=device), model.load(folder, device=device)
    ids = batches.pad([prompt[:24] for prompt in random_prompts(3, opening=24)], device)
    ids[:, 5:] += torch.arange(3, device=device)[:, None]
    full, rows = plain.logits(ids), torch.arange(3, device=device)

    logits, shared = policy.prefill(ids[:1, :5], torch.tensor([5], device=device))
    assert_close(logits, full[:1, 4], atol=1e-4, rtol=0)
    lengths = torch.tensor([6, 16, 9], device=device)
    logits, kv = policy.prefill(ids[:, 5:16], lengths - 5, shared)
    assert_close(logits, full[rows, lengths - 1], atol=1e-4, rtol=0)

    cache = decoder.Cache(policy.arch, 4, 24, like=policy.table)
    for slot, length in enumerate(lengths.tolist()):
        cache.put(slot, kv[:, :, slot, :, :length])
    for positions in (lengths + step for step in range(8)):
        logits = policy.step(ids[rows, positions], positions, cache, span=int(positions.max()) + 1)
        assert_close(logits, full[rows, positions], atol=1e-4, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(9))
def test_sampled_logprobs_equal_a_full_pass_under_any_batching(tmp_path, seed, device):
    rng = random.Random(seed)
    folder = tiny.write_model(tmp_path, FAMILIES[seed % 4], tied=seed % 2 == 1, seed=seed)
    rows = generate(
        load_decoder(folder, device=torch.device(device)),
        random_prompts(rng.randint(2, 6), opening=rng.choice([0, 1, 9]), seed=seed),
        samples=rng.randint(1, 4),
        slots=rng.randint(1, 7),
        micro_tokens=rng.choice([1, 50, 8192]),
    )
    assert all(row.done and row.ids for row in rows)
    assert logprob_gaps(model.load(folder), rows).max() < 1e-4


@pytest.mark.parametrize("lookup", [True, False])
def test_rows_stay_right_while_the_cache_grows(base, policy, monkeypatch, lookup):
    monkeypatch.setattr(decoder, "FIRST_ROOM", 20)
    monkeypatch.setattr(policy, "lookup", lookup)
    monkeypatch.setattr(
        torch.Tensor, "new_empty", lambda x, *shape, **how: x.new_full(shape, torch.nan, **how)
    )
    rows = generate(policy, random_prompts(2), stops=[], max_new_tokens=250)
    assert [len(row.ids) for row in rows] == [250, 250]
    assert logprob_gaps(model.load(base), rows).max() < 1e-4


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_bf16_decoder_is_close_to_fp32(tmp_path, family, device):
    folder = tiny.write_model(tmp_path, family)
    policy = load_decoder(folder, device=torch.device(device), dtype=torch.bfloat16)
    gaps = logprob_gaps(model.load(folder), generate(policy, random_prompts(6, opening=4), slots=4))
    assert 1e-4 < gaps.mean() < 0.03 and gaps.max() < 0.15


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_packed_weights_give_the_plain_models_logprobs(tmp_path, monkeypatch):
    folder = tiny.write_model(tmp_path, "qwen2")
    monkeypatch.setattr("support.fast.prepacked.ONEDNN_FROM", 0)
    assert prepacked.cpu_linear() is prepacked.packed_linear
    with monkeypatch.context() as patch:
        patch.delattr(torch.nn.functional, "linear")  # so that the fallback cannot stand in
        rows = generate(load_decoder(folder), random_prompts(5, opening=3), slots=3)
    assert logprob_gaps(model.load(folder), rows).max() < 1e-4


def test_decoder_from_a_policy_has_its_present_weights(base):
    plain = model.load(base)
    for parameter in plain.parameters():
        parameter.detach().mul_(1.2)
    assert logprob_gaps(plain, generate(decoder.from_policy(plain), random_prompts(3))).max() < 1e-4


@pytest.mark.parametrize("opening", [0, 7])
@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_ragged_batch_matches_transformers_token_for_token(tmp_path, family, opening):
    folder, prompts = tiny.write_model(tmp_path, family), random_prompts(7, opening)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = []
    for prompt in prompts:
        ids = theirs.generate(torch.tensor([prompt]), max_new_tokens=16, do_sample=False, eos_token_id=STOPS)
        expected.append(ids[0, len(prompt) :].tolist())
    assert len(set(map(len, expected))) > 1
    assert ids_of(generate(load_decoder(folder), prompts, temperature=0, slots=3)) == expected


# Drawing a token


def frequencies(probs, temperature=1.0, top_p=1.0, count=2000):
    """Each token's share of the draws from evenly spaced numbers."""
    logits = torch.tensor(probs).log().expand(count, -1)
    tokens, logprobs = sample.draw(logits, (torch.arange(count) + 0.5) / count, temperature, top_p)
    assert_close(logprobs, (logits[0] / (temperature or 1)).log_softmax(dim=0)[tokens])
    return (tokens.bincount(minlength=len(probs)) / count).tolist()


@pytest.mark.parametrize("temperature", [0.5, 1.0, 2.0])
def test_draws_follow_the_tempered_distribution(temperature):
    probs = [0.0, 0.1, 0.55, 0.0, 0.05, 0.3]
    weights = [p ** (1 / temperature) for p in probs]
    assert frequencies(probs, temperature) == pytest.approx([w / sum(weights) for w in weights], abs=1e-3)


@pytest.mark.parametrize(
    "temperature, top_p, expected",
    [
        (1.0, 0.7, [1 / 3, 0, 2 / 3]),
        (1.0, 0.95, [0.3, 0.1, 0.6]),
        (1.0, 1e-9, [0, 0, 1]),
        (1.0, 0.0, [0, 0, 1]),
        (0.5, 0.7, [0, 0, 1]),  # the temperature comes first
        (0.0, 1.0, [0, 0, 1]),
    ],
)
def test_top_p_keeps_the_token_that_crosses_it(temperature, top_p, expected):
    assert frequencies([0.3, 0.1, 0.6], temperature, top_p) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("uniform", [0.0, 1 - 2**-24])
@pytest.mark.parametrize("top_p, excluded", [(1.0, -torch.inf), (0.8, -9.0)])
def test_extreme_random_numbers_never_draw_an_excluded_token(uniform, top_p, excluded):
    logits = torch.randn(500, 9, generator=torch.Generator().manual_seed(0))
    logits[:, [0, 8]] = excluded
    tokens, _ = sample.draw(logits, torch.full((500,), uniform), 0.7, top_p)
    assert not {0, 8} & set(tokens.tolist())


def test_rows_draw_their_tokens_independently(base, policy):
    """Each token's place within its distribution is uniform, and says nothing of the next one's."""
    rows = generate(policy, [[1, 2, 3]], stops=[], samples=1000, max_new_tokens=2, temperature=1, slots=500)
    ids = torch.tensor([row.prompt + row.ids for row in rows])
    cumulative = model.load(base).logits(ids)[:, 2:4].softmax(dim=-1).cumsum(dim=-1)
    halves = (cumulative.gather(2, ids[:, 3:, None])[..., 0] > 0.5).long()
    assert (2 * halves[:, 0] + halves[:, 1]).bincount().tolist() == pytest.approx([250] * 4, abs=50)


def test_spare_rows_are_never_drawn(tmp_path):
    def inflate(tensors):
        tensors["lm_head.weight"][-40:] *= 1e3

    edit_tensors(tiny.write_model(tmp_path, "qwen2", spare_rows=40), inflate)
    size, prompts = coat.load_tokenizer(tmp_path).size, random_prompts(4)
    assert model.load(tmp_path).logits(torch.tensor(prompts[:1])).argmax(dim=-1).min() >= size
    for temperature in (0, 1):
        assert (
            max(map(max, ids_of(generate(load_decoder(tmp_path), prompts, temperature=temperature)))) < size
        )


# Batching


def test_samples_differ_by_row_step_and_seed_and_repeat_on_a_rerun(policy):
    def run(seed):
        keys = [(0, 0), (0, 1), (1, 0)]
        return ids_of(generate(policy, [[1, 2]] * 3, keys, stops=[], samples=3, seed=seed, max_new_tokens=6))

    assert len(set(map(tuple, run(0) + run(1)))) == 18
    assert run(0) == run(0)


def test_samples_do_not_depend_on_slots_or_on_other_rows(policy):
    prompts = random_prompts(6, opening=5)
    prompts += [prompts[0], prompts[0][:6], prompts[0] + [1]]  # equal to another, inside it, beyond it
    alone = [ids_of(generate(policy, [p], [(0, n)], samples=2, top_p=0.9)) for n, p in enumerate(prompts)]
    rng = random.Random(0)
    for slots, micro_tokens in [(1, 8192), (3, 40), (5, 8192), (64, 1)]:
        chosen = rng.sample(range(9), k=7)
        some, keys = [prompts[n] for n in chosen], [(0, n) for n in chosen]
        rows = generate(policy, some, keys, samples=2, top_p=0.9, slots=slots, micro_tokens=micro_tokens)
        assert ids_of(rows) == [ids for n in chosen for ids in alone[n]]


def test_each_prompt_and_the_shared_opening_are_read_once(policy, prefills):
    prompts = random_prompts(4, opening=30)
    generate(policy, prompts, samples=5, slots=3)
    assert sum(prefills) == 30 + sum(len(prompt) - 30 for prompt in prompts)


def test_cache_and_read_ahead_do_not_grow_with_the_number_of_prompts(policy, prefills, monkeypatch):
    steps, step = [], policy.step

    def watching(tokens, positions, cache, span):
        logits = step(tokens, positions, cache, span)
        steps.append((cache.kv.numel(), len(prefills), len(tokens)))
        return logits

    monkeypatch.setattr(policy, "step", watching)
    seen = []
    for count in (8, 64):
        steps.clear()
        prefills.clear()
        prompts = [[number] * 8 for number in range(count)]
        generate(policy, prompts, stops=[], slots=4, micro_tokens=32, max_new_tokens=3)
        seen.append((max(size for size, _, _ in steps), steps[0][1]))
    assert seen[0] == seen[1]


def test_slots_stay_full_while_rows_wait(policy, monkeypatch):
    widths, step = [], policy.step
    monkeypatch.setattr(policy, "step", lambda ids, *a, **k: widths.append(len(ids)) or step(ids, *a, **k))
    rows = generate(policy, random_prompts(20), slots=4)
    assert widths[0] == 4 and widths == sorted(widths, reverse=True)
    assert sum(widths) == sum(len(row.ids) - 1 for row in rows)


# Stopping


def test_each_stop_id_ends_a_row_and_a_cut_row_gets_none(policy):
    (free,) = generate(policy, [[1, 2]], stops=[])
    assert len(free.ids) == 16 and not free.finished
    for stop in (free.ids[0], free.ids[5], free.ids[-1]):
        for stops in ([stop, 999], [999, stop]):
            (row,) = generate(policy, [[1, 2]], stops=stops)
            assert row.finished and row.ids == free.ids[: free.ids.index(stop) + 1]


def test_budget_shrinks_to_the_context_and_the_prompt_stays_whole(tmp_path):
    folder = tiny.write_model(tmp_path, max_position_embeddings=32)
    prompts = [list(range(1, length + 1)) for length in (4, 25, 31, 32, 40)]
    rows = generate(load_decoder(folder), prompts, stops=[], slots=2)
    assert [len(row.prompt) for row in rows] == [4, 25, 31, 32, 40]
    assert [len(row.ids) for row in rows] == [16, 7, 1, 0, 0]
    assert not any(row.finished for row in rows)
    assert logprob_gaps(model.load(folder), rows[:3]).max() < 1e-4
    assert ids_of(generate(load_decoder(folder), prompts[3:])) == [[], []]


def test_grading_fails_a_cut_response_and_keeps_ids_that_the_text_would_lose(tuned):
    tokenizer = coat.load_tokenizer(tuned)
    text = f"the{coat.REFLECT}\\boxed{{7}}"
    usual = tokenizer.encode_response(text)
    by_letter = [tokenizer.backend.token_to_id(letter) for letter in "the"] + usual[1:]

    def graded(ids, finished):
        row = sample.Sample([1], (), 99, ids + [tokenizer.eos_id] * finished, finished=finished, done=True)
        return dataclasses.astuple(sample.grade(row, Problem("?", "7"), tokenizer, checker()))[1:6]

    assert graded(usual, True) == (text, True, True, len(usual) + 1, None)
    assert graded(usual, False) == (text, False, False, len(usual), None)
    assert graded(by_letter, True) == (text, True, True, len(by_letter) + 1, by_letter)


def test_a_box_inside_a_thought_that_the_prompt_opened_is_no_answer(tuned):
    tokenizer = coat.load_tokenizer(tuned)
    tokenizer.prompt = "{problem}<think>\n"
    for text, right in (("\\boxed{7}", False), ("so</think>\\boxed{7}", True)):
        row = sample.Sample([1], (), 99, [*tokenizer.plain(text), tokenizer.eos_id], finished=True)
        assert sample.grade(row, Problem("?", "7"), tokenizer, checker()).correct == right


def scripted(monkeypatch, ids):
    """Every row draws these ids in turn."""
    script = iter(ids)
    monkeypatch.setattr(sample, "draw", lambda *_: (torch.tensor([next(script)]), torch.zeros(1)))


@pytest.mark.parametrize("source", ["flag", "generation_config.json"])
def test_a_stop_string_ends_a_response_before_it_solves_a_problem_of_its_own(tmp_path, monkeypatch, source):
    folder = tiny.write_model(tmp_path / "model")
    if source != "flag":
        (folder / source).write_text(json.dumps({"stop_strings": ["never", "Problem:"]}))
    text = "\\boxed{10}, no, it is 11. So \\boxed{11}\n\nProblem:"
    ids = coat.load_tokenizer(folder).plain(text)
    scripted(monkeypatch, ids + coat.load_tokenizer(folder).plain(" 1+1? \\boxed{2}"))
    data = tiny.write_jsonl(tmp_path / "in.jsonl", [{"problem": "Problem: 10+1?", "answer": "11"}])
    words = ["--model", folder, "--data", data, "--out", tmp_path / "out.jsonl"]
    sample.main([*map(str, words), *["--stop", "Problem:"] * (source == "flag")])
    (row,) = tiny.read_jsonl(tmp_path / "out.jsonl")
    assert (row["response"], row["tokens"], row["finished"], row["correct"]) == (text, len(ids), True, True)


@pytest.mark.parametrize("burst", [1, 5])
def test_stop_strings_cut_the_free_samples_where_transformers_would(base, policy, monkeypatch, burst):
    monkeypatch.setitem(sample.BURST, "cpu", burst)
    tokenizer, prompts = coat.load_tokenizer(base), random_prompts(12)
    free = ids_of(generate(policy, prompts, stops=[], max_new_tokens=40))
    decode = functools.partial(tokenizer.backend.decode, skip_special_tokens=False)
    strings = [re.search("[a-z]{2}|$", decode(ids))[0] or "never" for ids in free]
    criterion = transformers.StopStringCriteria(transformers.AutoTokenizer.from_pretrained(base), strings)
    ends = [next((n for n in range(1, 41) if criterion(torch.tensor([ids[:n]]), None)), 0) for ids in free]
    rows = generate(policy, prompts, stops=Stops([], strings, decode), max_new_tokens=40, slots=5)
    assert len(set(ends)) > 3 and [row.finished for row in rows] == list(map(bool, ends))
    assert ids_of(rows) == [ids[: end or 40] for ids, end in zip(free, ends, strict=True)]


def test_a_stop_string_is_found_after_a_character_of_several_bytes():
    """Llama 2 spells line breaks and rare characters as bytes, and garbles a whole run that begins badly."""
    decoder, text = tokenizers.decoders.ByteFallback(), "a🙂\n\n".encode()
    stops = Stops([], ["\n\n"], lambda ids: decoder.decode([f"<0x{byte:02X}>" for byte in ids]))
    assert [stops.reached(text[:n]) for n in range(1, 8)] == [False] * 6 + [True]


@pytest.mark.parametrize("text", ["", "\\n\\n", "\\nProblem:"])
def test_a_stop_string_that_cannot_be_meant_is_refused(base, capsys, text):
    assert "--stop" in refusal(capsys, "--model", base, "--prompt", "1+1?", "--stop", "\\neq", text)


@pytest.mark.parametrize("burst", [1, 7])
def test_forced_tokens_replace_the_first_end_tokens_and_are_read_by_the_model(policy, monkeypatch, burst):
    prompts, how = random_prompts(8), {"max_new_tokens": 30, "temperature": 0, "slots": 3}
    expected = []
    for prompt in prompts:  # by sampling afresh after each forced token
        ids = []
        for forced in (7, 7, None):
            if len(ids) < 30:
                (row,) = generate(policy, [prompt + ids], **how | {"max_new_tokens": 30 - len(ids)})
                ids += [*row.ids[:-1], forced] if row.finished and forced else row.ids
        expected.append(ids)
    monkeypatch.setitem(sample.BURST, "cpu", burst)
    rows = generate(policy, prompts, stops=Stops(STOPS, instead=[7, 7]), **how)
    assert ids_of(rows) == expected and any(row.finished and row.forced == 2 for row in rows)


def test_forced_reflection_needs_the_token(base, tuned, monkeypatch, capsys):
    words = ["--prompt", "1+1?", "--force-reflections", "1"]
    assert coat.REFLECT in refusal(capsys, "--model", base, *words)
    tokenizer = coat.load_tokenizer(tuned)
    scripted(monkeypatch, 2 * [*tokenizer.plain("2"), tokenizer.eos_id])
    sample.main(["--model", tuned, *words])
    assert capsys.readouterr().out == f"2\n{coat.REFLECT} 2\n"


@pytest.mark.parametrize("layout", ["prefix", "query"])
def test_a_rows_prefix_is_continued_and_stays_with_the_response(tmp_path, tuned, layout):
    tokenizer, prefix = coat.load_tokenizer(tuned), f"It is 3.{coat.REFLECT}"
    query = coat.PAPER_PROMPT.replace("{problem}", "1+1?") + prefix
    given = {"problem": "1+1?", "prefix": prefix} if layout == "prefix" else {"query": query}
    problem = Problem("1+1?", "2", extra=given | {"reflect_status": -1, "response_ids": [1]})
    settings = sample.Sampling(model=tuned, max_new_tokens=8, temperature=0.8, device="cpu")
    (response,) = sample.sample_responses([problem], settings, tmp_path / "log")
    start = tokenizer.encode_prompt("1+1?") + tokenizer.encode_response(prefix)
    (expected,) = generate(load_decoder(tuned), [start], stops=[], max_new_tokens=8)
    assert tokenizer.encode_whole(response) == tokenizer.encode_response(prefix) + expected.ids
    assert (response.row()["prefix"], response.row()["reflect_status"]) == (prefix, -1)


# The script


class Screen(io.StringIO):
    """Standard output, which remembers what it showed at each flush."""

    def __init__(self, terminal):
        super().__init__()
        self.terminal, self.shown = terminal, []

    def isatty(self):
        return self.terminal

    def flush(self):
        self.shown.append(self.getvalue())


@pytest.mark.parametrize("terminal", [False, True])
def test_prompt_streams_whole_characters_and_marks_actions(tuned, monkeypatch, terminal):
    tokenizer, screen, seen = coat.load_tokenizer(tuned), Screen(terminal), []
    script = iter(tokenizer.encode_response(f"a🙂{coat.REFLECT}b") + [tokenizer.eos_id])

    def draw(*_):
        seen.append(screen.shown[-1] if screen.shown else "")
        return torch.tensor([next(script)]), torch.zeros(1)

    monkeypatch.setattr(sample, "draw", draw)
    monkeypatch.setattr(sys, "stdout", screen)
    sample.main(["--model", tuned, "--prompt", "1+1?"])
    assert seen[:6] == ["", "a", "a", "a", "a", "a🙂"]
    action = f"\033[1;33m{coat.REFLECT}\033[0m" if terminal else coat.REFLECT
    assert screen.getvalue() == f"a🙂\n{action} b\n"


def test_prompt_on_the_command_line_gives_the_first_response_of_a_file(tmp_path, tuned):
    data = tiny.write_jsonl(tmp_path / "in.jsonl", [{"problem": "1+1?", "answer": "2"}])
    flags = ["--model", tuned, "--max-new-tokens", "12", "--device", "cpu"]
    sample.main([*flags, "--data", str(data), "--out", str(tmp_path / "out.jsonl")])
    (row,) = tiny.read_jsonl(tmp_path / "out.jsonl")
    command = [sys.executable, "-X", "utf8", tiny.ROOT / "sample.py", *flags, "--prompt", "1+1?"]
    result = subprocess.run(command, capture_output=True, check=True, timeout=120)
    assert (
        result.stdout.decode() == sample.marked(row["response"], False) + "\n[cut off at the token limit]\n"
    )


@pytest.fixture
def job(tmp_path, tuned):
    """Flags that sample twice for each of ten problems, four problems to a chunk."""
    problems = [{"problem": f"{n}+{n**n}?", "answer": str(n + n**n)} for n in range(10)]
    data = tiny.write_jsonl(tmp_path / "in.jsonl", problems)
    flags = f"--samples 2 --slots 1 --max-new-tokens 4 --device cpu --model {tuned}".split()
    return [*flags, "--data", str(data), "--out", str(tmp_path / "out.jsonl")]


def test_data_gives_responses_in_order_and_a_rerun_samples_nothing(tmp_path, tuned, job, monkeypatch):
    sample.main(job)
    rows, tokenizer = tiny.read_jsonl(tmp_path / "out.jsonl"), coat.load_tokenizer(tuned)
    problems = tiny.read_jsonl(tmp_path / "in.jsonl")
    prompts = [tokenizer.encode_prompt(problem["problem"]) for problem in problems]
    options = {"stops": tokenizer.stop_ids, "samples": 2, "max_new_tokens": 4, "temperature": 0.6}
    for index, (row, made) in enumerate(
        zip(rows, generate(load_decoder(tuned), prompts, **options), strict=True)
    ):
        assert row.items() >= problems[index // 2].items()
        assert (row["tokens"], row["finished"], row["correct"]) == (len(made.ids), made.finished, False)
        stored = tokenizer.encode_response(row["response"], row.get("response_ids"))
        assert stored == made.ids[: len(made.ids) - made.finished]

    monkeypatch.delattr(sample, "generate")
    sample.main([*job, "--slots", "9"])
    assert tiny.read_jsonl(tmp_path / "out.jsonl") == rows


def test_interrupted_run_continues_to_the_same_file(tmp_path, job, monkeypatch, capsys):
    sample.main([*job, "--out", str(tmp_path / "straight.jsonl")])
    asked, answer = [], sample.answer

    def interrupting(policy, tokenizer, numbered, settings):
        asked.append([number for number, _ in numbered])
        if len(asked) == 2:
            raise KeyboardInterrupt
        return answer(policy, tokenizer, numbered, settings)

    monkeypatch.setattr(sample, "answer", interrupting)
    assert "run the same command" in refusal(capsys, *job, status=130)
    assert not (tmp_path / "out.jsonl").exists()
    assert "--seed was 0, is 1" in refusal(capsys, *job, "--seed", 1)
    with (tmp_path / "out.jsonl.partial").open("a") as log:
        log.write('[["torn')
    sample.main([*job, "--slots", "3"])
    assert asked == [[0, 1, 2, 3], [4, 5, 6, 7], [4, 5, 6, 7, 8, 9]]
    assert (tmp_path / "out.jsonl").read_bytes() == (tmp_path / "straight.jsonl").read_bytes()
    assert not (tmp_path / "out.jsonl.partial").exists()


def test_changed_settings_are_named_and_overwrite_nothing(tmp_path, base, job, capsys):
    sample.main([*job, "--limit", "1"])
    before = (tmp_path / "out.jsonl").read_bytes()
    assert "--limit was 1, is 0" in refusal(capsys, *job)
    assert "--temperature was 0.6, is 1.0" in refusal(capsys, *job, "--limit", 1, "--temperature", 1)
    assert "--model was" in refusal(capsys, *job, "--limit", 1, "--model", base)
    tiny.write_jsonl(tmp_path / "in.jsonl", [{"problem": "another", "answer": "1"}])
    assert "--data has other content" in refusal(capsys, *job, "--limit", 1)
    assert (tmp_path / "out.jsonl").read_bytes() == before


def test_problem_that_fills_the_context_is_counted_as_cut_off(tmp_path, tuned, job, capsys):
    tiny.write_jsonl(tmp_path / "in.jsonl", [{"problem": text, "answer": "1"} for text in ("?" * 600, "?")])
    sample.main([*job, "--samples", "1"])
    assert "in.jsonl, line 1" in capsys.readouterr().err
    long, short = tiny.read_jsonl(tmp_path / "out.jsonl")
    assert (long["problem"], long["tokens"], long["finished"], long["correct"]) == (
        "?" * 600,
        0,
        False,
        False,
    )
    assert short["tokens"] > 0
    assert "the model's context is 512" in refusal(capsys, "--model", tuned, "--prompt", "?" * 600)


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda folder: tiny.write_model(folder, model_type="mixtral"), "unsupported architecture 'mixtral'"),
        (lambda folder: edit_tensors(folder, lambda t: t.pop("model.norm.weight")), "no tensor model.norm"),
        (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "pickled"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "cannot read tokenizer.json"),
    ],
    ids=["architecture", "tensor", "pickle", "tokenizer"],
)
def test_unusable_model_is_one_line(tmp_path, capsys, damage, message):
    damage(tiny.write_model(tmp_path))
    assert message in refusal(capsys, "--model", tmp_path, "--prompt", "1+1?")


@pytest.mark.parametrize("flags", [["--temperature", 0], [], ["--top-p", 0.5]], ids=str)
def test_diverged_weights_stop_the_run(tmp_path, capsys, flags):
    edit_tensors(tiny.write_model(tmp_path), lambda tensors: tensors["model.norm.weight"].fill_(torch.nan))
    assert "non-finite" in refusal(capsys, "--model", tmp_path, "--prompt", "1+1?", *flags, status=1)


def test_missing_or_conflicting_flags_are_one_line(base, capsys):
    assert "missing --data, --out" in refusal(capsys, "--model", base)
    assert "missing --model" in refusal(capsys, "--prompt", "1+1?")
    assert "either --prompt" in refusal(capsys, "--model", base, "--prompt", "1+1?", "--out", "x")


def test_an_edit_of_the_plain_attention_is_what_runs(base, monkeypatch, capsys):
    real, queries = decoder.repeated_attention, []
    monkeypatch.setattr(fallback, "OUTCOMES", {})
    monkeypatch.setattr(
        decoder, "repeated_attention", lambda q, *rest: queries.append(q) or real(2 * q, *rest)
    )
    greedy_ids(model.load(base), torch.arange(5), count=4)
    assert [q.size(1) for q in queries[-8:]] == [5, 5] + [1] * 6  # two layers: the prompt, then three steps
    assert "the fast path for decode attention differs" in capsys.readouterr().err
