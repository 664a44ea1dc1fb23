"""The Game of 24 as a task of your own: its puzzles, a verifier and a tiny base model.

    python -m examples.game24 --out runs/game24-task

Make 24 from four numbers with + - * /, using each once. After each move's arrow come its result and
the numbers not yet used. The base makes one attempt and stops; the method teaches it to go on:

    Make 24 from 2 8 15 20 :
    8 + 2 -> 10 15 20 ; 20 - 10 -> 10 15 ; 15 + 10 -> 25 <|reflect|> No. <|explore|> Try again.
    <|continue|> 20 - 15 -> 5 2 8 ; 5 - 2 -> 3 8 ; 8 * 3 -> 24 <|reflect|> Yes.
    <|continue|> 20 - 15 -> 5 2 8 ; 5 - 2 -> 3 8 ; 8 * 3 -> 24

recipes/game24.toml names `verifier`, and docs/tasks.md walks through both files.
"""

import argparse
import functools
import itertools
import json
import operator
import random
import re
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

import tokenizers
import torch

import coat
import model

Numbers = tuple[int, ...]
Move = tuple[str, Numbers]  # such as "8 + 2", and the numbers that it leaves, with its result first

# Ranks 801 to 900 and 901 to 1,000 of 4nums.com's puzzles, as listed by Tree of Thoughts (Yao et al. 2023,
# github.com/princeton-nlp/tree-of-thought-llm, MIT licence). The second hundred are that paper's test set.
VALIDATION = """
1 5 9 11, 2 10 11 11, 7 12 12 13, 5 10 10 12, 1 5 6 8, 2 2 3 11, 2 2 5 11, 2 5 8 9, 2 3 4 11,
2 3 6 10, 1 3 5 7, 1 5 10 13, 5 7 8 9, 5 11 12 12, 8 8 8 13, 3 3 6 11, 3 7 8 9, 2 8 8 10,
4 7 7 11, 2 3 8 12, 3 5 5 9, 5 6 7 12, 2 3 4 4, 3 3 3 9, 1 2 7 9, 1 9 11 13, 2 2 6 8,
5 8 9 12, 1 1 4 10, 4 5 10 13, 2 3 3 9, 3 3 4 9, 3 4 6 10, 3 4 6 12, 3 7 7 10, 3 9 11 12,
2 4 4 7, 3 4 5 9, 4 5 7 12, 2 7 9 13, 5 9 9 11, 6 6 6 8, 1 7 12 12, 1 6 9 10, 2 5 6 10,
3 8 9 12, 2 3 6 11, 2 4 5 9, 4 7 11 12, 2 2 4 9, 2 6 8 8, 4 5 5 7, 2 3 8 11, 4 7 8 13,
6 6 8 12, 5 6 8 9, 3 3 5 9, 4 5 7 11, 4 9 12 12, 3 3 6 9, 3 5 9 13, 3 7 8 13, 4 4 5 7,
1 5 5 11, 2 4 6 13, 6 7 9 12, 1 5 6 13, 3 8 8 11, 2 3 4 10, 6 6 8 8, 4 9 9 10, 3 3 7 9,
1 7 9 10, 2 3 9 13, 3 3 3 5, 5 6 9 12, 6 9 10 11, 2 4 5 11, 1 2 5 10, 2 2 2 5, 6 12 13 13,
3 3 6 10, 3 4 8 11, 4 4 6 13, 4 6 7 10, 6 11 11 12, 3 6 9 11, 5 7 9 13, 2 4 12 12, 4 9 11 12,
7 8 9 13, 2 6 12 12, 3 4 5 6, 6 10 12 12, 5 5 5 9, 5 5 6 11, 6 8 9 9, 3 3 6 13, 6 8 9 11,
1 3 3 11
"""
TEST = """
4 5 6 10, 1 2 4 7, 2 5 8 11, 3 4 4 13, 6 7 8 9, 1 11 11 13, 1 8 10 11, 2 3 6 9, 1 3 5 9,
3 3 7 12, 4 5 7 9, 1 2 8 13, 4 6 6 9, 1 4 4 8, 1 5 10 11, 3 4 6 11, 2 4 8 9, 1 4 5 13,
2 2 7 12, 3 3 6 7, 1 5 9 13, 5 6 7 13, 5 5 8 10, 2 4 6 12, 6 7 8 11, 7 9 9 13, 3 6 9 12,
6 9 12 13, 4 7 9 13, 5 6 8 12, 2 4 6 7, 2 5 10 10, 6 6 7 12, 6 9 9 11, 5 8 11 12, 5 6 8 10,
6 11 12 13, 2 2 8 8, 2 7 12 13, 2 6 8 12, 3 4 9 13, 4 5 10 12, 1 2 7 11, 4 5 6 8, 6 10 12 13,
1 3 9 9, 1 4 4 11, 2 3 9 10, 1 2 3 13, 1 6 6 6, 1 2 2 9, 1 3 6 11, 5 10 12 13, 2 3 6 6,
6 7 10 12, 7 8 8 12, 3 4 6 8, 1 7 9 11, 2 3 6 13, 2 2 5 12, 2 6 8 13, 8 8 10 12, 1 3 8 13,
4 4 7 10, 1 7 10 13, 1 9 10 13, 3 3 4 11, 2 5 7 7, 3 9 10 13, 2 3 4 7, 4 4 8 12, 1 2 6 10,
1 5 12 12, 5 6 6 8, 7 7 8 11, 1 3 7 10, 3 3 9 12, 3 5 7 10, 4 10 12 13, 2 3 10 12, 3 4 6 6,
5 8 8 8, 6 8 8 12, 2 3 4 9, 2 6 7 11, 5 9 12 12, 1 2 7 12, 2 4 5 6, 5 5 8 13, 2 3 3 10,
3 4 8 12, 2 4 6 11, 2 2 8 9, 1 5 6 7, 5 8 10 11, 4 4 9 12, 2 5 6 6, 2 4 9 12, 4 8 11 13,
4 9 10 13
"""
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
LARGEST_NUMBER = 18  # in a training puzzle. The game's own stop at 13, and are few enough to memorise
LARGEST_RESULT = 48  # the model has one token for each whole number up to this


# The verifier


def outcome(response: str, numbers: str) -> Fraction | None:
    """What the last three moves make from the puzzle's numbers, or None if one of them is illegal."""
    left = [Fraction(number) for number in numbers.split()]
    for first, sign, second, result in re.findall(r"(\d+) ([-+*/]) (\d+) -> (\d+)", response)[-3:]:
        try:
            left.remove(Fraction(first))
            left.remove(Fraction(second))
            left.append(OPERATIONS[sign](Fraction(first), Fraction(second)))
        except (ValueError, ZeroDivisionError):  # a number that is not there, or a division by zero
            return None
        if left[-1] != Fraction(result):
            return None
    return left[0] if len(left) == 1 else None


def verifier(response: str, answer: str) -> bool:
    """A puzzle has many solutions, so its `answer` column holds its four numbers.

    It needs to give no reason, since the evidence for a verdict is the attempt's own last number.
    """
    return outcome(response, answer) == 24


def final_moves(response: str) -> str | None:
    """A response's answer in one spelling, right or wrong, for a majority vote to compare."""
    return " ; ".join(sorted(re.findall(r"\d+ [-+*/] \d+", response)[-3:])) or None


# The puzzles, and a solver


def spell(numbers: Numbers) -> str:
    return " ".join(map(str, numbers))


def question(puzzle: Numbers) -> str:
    return f"Make 24 from {spell(puzzle)} :"


@functools.cache
def moves(numbers: Numbers) -> list[Move]:
    """Each move whose result the model has a token for."""
    found: dict[str, Numbers] = {}
    for i, j in itertools.combinations(range(len(numbers)), 2):
        small, large = sorted((numbers[i], numbers[j]))
        rest = sorted(numbers[:i] + numbers[i + 1 : j] + numbers[j + 1 :])
        for sign, operation in OPERATIONS.items():
            if (sign != "/" or (small and large % small == 0)) and operation(large, small) <= LARGEST_RESULT:
                found[f"{large} {sign} {small}"] = (int(operation(large, small)), *rest)
    return list(found.items())


@functools.cache
def winning_moves(numbers: Numbers) -> list[Move]:
    return [(move, left) for move, left in moves(numbers) if left == (24,) or winning_moves(left)]


def listed(text: str) -> list[Numbers]:
    return [tuple(sorted(map(int, puzzle.split()))) for puzzle in text.split(",")]


def training_puzzles() -> list[Numbers]:
    """Every puzzle here is sorted, so no held-out one can come back in another order."""
    held_out = {*listed(VALIDATION), *listed(TEST)}
    every = itertools.combinations_with_replacement(range(1, LARGEST_NUMBER + 1), 4)
    puzzles: list[Numbers] = [puzzle for puzzle in every if puzzle not in held_out and winning_moves(puzzle)]
    random.Random(0).shuffle(puzzles)
    return puzzles


# The base model's lessons

END, UNKNOWN = "<|endoftext|>", "<|unknown|>"
UNSEEN = ["Yes.", "No.", "Try", "again."]  # synthesis writes these, but the base never meets them
WORDS = [END, UNKNOWN, "Make", "from", ":", "->", ";", *OPERATIONS, *UNSEEN]
VOCABULARY = {word: index for index, word in enumerate([*WORDS, *map(str, range(LARGEST_RESULT + 1))])}
LOSING = 0.2  # the weight of a losing move: enough to teach what is legal, and to keep the attempts varied
Parts = list[tuple[str, float]]  # pieces of a text, each with its weight in the loss


def attempt(numbers: Numbers, first: Move) -> Parts:
    """Make the `first` move, then play to the end in one fixed way: a winning move, or else a sum.

    So two attempts that differ are two first moves, and a retry has only to choose another.
    """
    move, left = first
    weight = 1.0 if first in winning_moves(numbers) or len(left) == 1 else LOSING
    parts = [(move, weight), (f"-> {spell(left)}", 1.0)]
    if len(left) == 1:
        return parts
    return [*parts, (";", 1.0), *attempt(left, (winning_moves(left) or moves(left))[0])]


def lesson(puzzle: Numbers, rng: random.Random) -> Parts:
    """One attempt, whose first move is often a winning one."""
    first = rng.choice(winning_moves(puzzle) if rng.random() < 0.4 else moves(puzzle))
    return [(question(puzzle), 0.0), *attempt(puzzle, first), (END, 1.0)]


# The base model


def make_tokenizer() -> coat.Tokenizer:
    """One token for each word between spaces. The prompt is the bare problem."""
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(VOCABULARY, unk_token=UNKNOWN))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return coat.Tokenizer(backend, {"eos_token": END, "unk_token": UNKNOWN, coat.MARKER: coat.PLACE})


def make_model(width: int) -> model.Transformer:
    config = {
        "model_type": "llama",
        "vocab_size": len(VOCABULARY),
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_hidden_layers": 4,
        "num_attention_heads": width // 16,
        "max_position_embeddings": 1024,
        "rope_theta": 10000.0,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
    }
    base = model.Transformer(model.read_architecture(config, "the base"))
    for parameter in base.parameters():
        if parameter.dim() == 2:
            torch.nn.init.normal_(parameter, std=0.05)
    return base


def backward(base: model.Transformer, lessons: Sequence[Parts]) -> float:
    """Accumulate the gradient of the weighted mean negative log-likelihood, and return that mean."""
    rows = [
        torch.tensor([(VOCABULARY[word], weight) for text, weight in parts for word in text.split(" ")])
        for parts in lessons
    ]
    ids, weights = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).unbind(dim=2)  # (B, T)
    loss = -(weights[weights > 0] * base.logprobs(ids.long(), weights > 0)[0]).sum() / weights.sum()
    loss.backward()
    return loss.item()


@torch.no_grad()
def muon_step(matrix: torch.Tensor, momentum: torch.Tensor, lr: float) -> None:
    """Muon (Jordan et al. 2024): step along the momentum, with its singular values all brought near 1.

    torch.optim.Muon does this in bf16, which is slow on most CPUs.
    """
    assert matrix.grad is not None
    update = matrix.grad.lerp(momentum.lerp_(matrix.grad, 0.05), 0.95)
    tall = len(update) > len(update.T)
    x = (update.T if tall else update) / (update.norm() + 1e-7)
    for _ in range(5):  # Newton-Schulz iterations
        gram = x @ x.T
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    matrix.mul_(1 - 0.05 * lr).sub_(x.T if tall else x, alpha=lr)


def train_base(puzzles: Sequence[Numbers], steps: int, width: int, seed: int) -> model.Transformer:
    torch.manual_seed(seed)
    torch.set_num_threads(1)  # the model is too small to gain from more
    rng, base = random.Random(seed), make_model(width)
    momenta = {p: torch.zeros_like(p) for p in base.model.layers.parameters() if p.dim() == 2}
    adam = torch.optim.Adam([p for p in base.parameters() if p not in momenta], betas=(0.9, 0.99))
    for step in range(1, steps + 1):
        share = min(step / 50, 1.0, (steps + 1 - step) / (0.7 * steps))  # warm up, hold, then decay
        loss = backward(base, [lesson(puzzle, rng) for puzzle in rng.choices(puzzles, k=48)])
        for matrix, momentum in momenta.items():
            muon_step(matrix, momentum, 0.015 * share)
        adam.param_groups[0]["lr"] = 0.005 * share
        adam.step()
        base.zero_grad()
        if step % 100 == 0:
            print(f"step {step} of {steps}: loss {loss:.3f}", flush=True)
    return base


def write_puzzles(out: Path, puzzles: Sequence[Numbers]) -> None:
    def row(puzzle: Numbers) -> dict[str, str]:
        return {"problem": question(puzzle), "answer": spell(puzzle)}

    files = {
        "train": list(map(row, puzzles)),
        "validation": list(map(row, listed(VALIDATION))),
        "game24": list(map(row, listed(TEST))),
        "solutions": [  # by the solver, for a plain chain of thought to compare the method with
            row(puzzle) | {"response": " ".join(text for text, _ in attempt(puzzle, first))}
            for puzzle in puzzles
            for first in winning_moves(puzzle)
        ],
    }
    out.mkdir(parents=True, exist_ok=True)
    for name, rows in files.items():
        path, text = out / f"{name}.jsonl", "".join(json.dumps(each) + "\n" for each in rows).encode()
        if path.exists() and not text.startswith(path.read_bytes()):  # a stopped run leaves ours, or a part
            raise FileExistsError(f"{path} holds other rows; give another --out")
        path.write_bytes(text)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Write the Game of 24's puzzles, and train a base model.")
    parser.add_argument("--out", type=Path, required=True, help="gets model/ and the files of puzzles")
    parser.add_argument("--steps", type=int, default=4000, help="updates of the base model")
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0, help="decides the first weights and the lessons")
    args = parser.parse_args(argv)
    if (args.out / "model").exists():
        return print(f"{args.out} is finished; to train another base, give another --out")

    puzzles = training_puzzles()
    try:
        write_puzzles(args.out, puzzles)
    except OSError as error:
        parser.exit(2, f"error: {error}\n")
    model.save(train_base(puzzles, args.steps, args.width, args.seed), make_tokenizer(), args.out / "model")


if __name__ == "__main__":
    main()
