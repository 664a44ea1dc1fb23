"""The Game of 24: its verifier, puzzles and lessons."""

import csv
import itertools
import random

import pytest
import torch

import coat
import critics
import model
from examples import game24
from tests.fixtures.tiny import ROOT, read_jsonl

RIGHT = "20 - 15 -> 5 2 8 ; 5 - 2 -> 3 8 ; 8 * 3 -> 24"
WRONG = "8 + 2 -> 10 15 20 ; 20 - 10 -> 10 15 ; 15 + 10 -> 25"
RETRY = " <|reflect|> No. <|explore|> Try again. <|continue|> "
FALSE_SUM = "8 + 2 -> 10 15 20 ; 20 - 10 -> 10 15 ; 15 + 10 -> 24"


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    out, threads = tmp_path_factory.mktemp("game24"), torch.get_num_threads()
    game24.main(["--out", str(out), "--steps", "2"])
    torch.set_num_threads(threads)
    return out


@pytest.mark.parametrize(
    ("response", "right"),
    [
        (RIGHT, True),
        (WRONG + RETRY + RIGHT, True),
        (RIGHT + RETRY + WRONG, False),
        (WRONG, False),
        (FALSE_SUM, False),
        ("8 + 2 -> 10 4 20 ; 10 - 10 -> 0 4 ; 20 + 4 -> 24", False),  # numbers that it only claims to have
        ("20 - 8 -> 12 2 15 ; 12 * 2 -> 24", False),  # 15 is never used
        ("20 - 8 -> 12 2 15 ; 2 / 2 -> 1 12 ; 12 * 2 -> 24", False),  # 2 is used three times
        ("15 / 8 -> 1 2 20 ; 20 + 2 -> 22 1 ; 22 + 1 -> 24", False),
        ("24", False),
        ("", False),
    ],
)
def test_the_verifier_works_from_the_puzzles_own_numbers(response, right):
    assert game24.verifier(response, "2 8 15 20") is right


def test_the_verifier_agrees_with_arithmetic_on_random_play():
    rng, verdicts = random.Random(0), []
    for _ in range(3000):
        numbers = [rng.randint(1, 6) for _ in range(4)]
        left, text = numbers[:], ""
        while len(left) > 1:
            rng.shuffle(left)
            (small, large), sign = sorted([left.pop(), left.pop()]), rng.choice("+-*")
            left.append(eval(f"{large} {sign} {small}"))
            text += f"{large} {sign} {small} -> {left[-1]} ; "
        verdicts.append(game24.verifier(text, game24.spell(numbers)))
        assert verdicts[-1] == (left == [24])
        assert not game24.verifier(text, game24.spell([numbers[0] + 1, *numbers[1:]]))
    assert any(verdicts)
    assert not game24.verifier("3 - 3 -> 0 8 8 ; 8 / 0 -> 16 8 ; 16 + 8 -> 24", "3 3 8 8")


def test_the_held_out_puzzles_are_the_published_ones():
    if not (path := ROOT.parent / "shared" / "data" / "game24" / "24.csv").exists():
        pytest.skip("needs ../shared/data/game24/24.csv")
    rows = csv.DictReader(path.read_text().splitlines())
    ranked = {int(row["Rank"]): tuple(map(int, row["Puzzles"].split())) for row in rows}
    assert game24.listed(game24.VALIDATION) == [ranked[rank] for rank in range(801, 901)]
    assert game24.listed(game24.TEST) == [ranked[rank] for rank in range(901, 1001)]
    assert {puzzle for puzzle in game24.training_puzzles() if max(puzzle) <= 13} < set(ranked.values())


def test_nothing_trains_on_a_held_out_puzzle_in_any_order(task):
    def puzzles(name):
        return {tuple(map(int, row["problem"].split()[3:7])) for row in read_jsonl(task / f"{name}.jsonl")}

    held_out = puzzles("validation") | puzzles("game24")
    assert len(held_out) == 200
    assert puzzles("train") == puzzles("solutions") == set(game24.training_puzzles())
    assert puzzles("solutions").isdisjoint(order for p in held_out for order in itertools.permutations(p))
    assert all(
        game24.verifier(row["response"], row["answer"]) for row in read_jsonl(task / "solutions.jsonl")
    )


def test_a_lesson_is_one_legal_attempt():
    rng, results = random.Random(0), []
    for puzzle in game24.training_puzzles()[:300]:
        text = " ".join(text for text, _ in game24.lesson(puzzle, rng))
        assert text.count("->") == 3 and set(game24.UNSEEN).isdisjoint(text.split())
        results.append(game24.outcome(text, game24.spell(puzzle)))
    assert None not in results and 0 < results.count(24) < len(results)


def test_the_saved_base_reads_and_writes_the_lessons_words(task):
    tokenizer, text = coat.load_tokenizer(task, add_actions=True), WRONG + RETRY + RIGHT
    ids = tokenizer.encode_response(text)
    assert tokenizer.decode(ids) == text
    assert ids == tokenizer.encode_response(text.replace(" <", "<").replace("> N", ">N"))
    said = f"{WRONG} No. {critics.RETRY} Yes."
    words = f"{game24.question((2, 8, 15, 20))} {said}".split(" ")
    prefilled = tokenizer.encode_prompt("Make 24 from 2 8 15 20 :") + tokenizer.plain(said)
    assert prefilled == [game24.VOCABULARY[word] for word in words]
    assert model.load(task).logits(torch.tensor([prefilled])).isfinite().all()


def test_a_finished_task_is_left_as_it_is(task, capsys):
    before = (task / "model" / "config.json").stat().st_mtime_ns
    game24.main(["--out", str(task), "--steps", "3"])
    assert "is finished" in capsys.readouterr().out
    assert (task / "model" / "config.json").stat().st_mtime_ns == before


def test_muon_steps_as_torchs_does():
    torch.manual_seed(0)
    ours = torch.nn.Parameter(torch.zeros(16, 48))
    theirs, momentum = torch.nn.Parameter(ours.detach().clone()), torch.zeros_like(ours)
    optimizer = torch.optim.Muon([theirs], lr=0.1, weight_decay=0.05)
    for _ in range(3):
        ours.grad = theirs.grad = torch.randn(16, 48)
        game24.muon_step(ours, momentum, 0.1)
        optimizer.step()
    assert (ours - theirs).norm() < 0.03 * theirs.norm()  # theirs is in bf16


def test_a_users_own_file_is_not_overwritten(tmp_path, capsys):
    (tmp_path / "train.jsonl").write_text("mine")
    with pytest.raises(SystemExit, match="2"):
        game24.main(["--out", str(tmp_path), "--steps", "1"])
    assert "train.jsonl holds other rows" in capsys.readouterr().err
    assert (tmp_path / "train.jsonl").read_text() == "mine"
