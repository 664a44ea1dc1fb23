"""A batch as its distinct tokens."""

import random

import pytest
import torch
import transformers

import model
from support.fast import packing
from support.training import batches
from support.training.batches import Example


def overlapping_examples(seed):
    """Rows over three ids, so that many begin alike, repeat, or run on where another has its padding."""
    rng = random.Random(seed)
    return [
        Example([1, *rng.choices(range(3), k=rng.randint(0, 3))], rng.choices(range(3), k=rng.randint(1, 5)))
        for _ in range(9)
    ]


@pytest.mark.parametrize("seed", range(20))
def test_each_distinct_prefix_is_one_token(seed):
    examples = overlapping_examples(seed)
    batch = batches.collate(examples, list(range(len(examples))), model.CPU)
    layout = packing.pack_rows(batch.ids, batch.is_response)
    numbers = {}
    for row, example in enumerate(examples):
        ids = example.prompt + example.response
        for end in range(len(ids)):
            place = layout.places[row, end].item()
            assert numbers.setdefault(tuple(ids[: end + 1]), place) == place
            assert layout.pack(batch.ids)[place] == ids[end]
    assert sorted(numbers.values()) == list(range(len(layout.sources)))


def test_memory_grows_with_the_tokens_and_not_with_the_square_of_the_rows():
    ids = torch.randint(3, (1024, 64), generator=torch.Generator().manual_seed(0))
    with torch.profiler.profile(profile_memory=True) as profile:
        packing.pack_rows(ids, ids >= 0)
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) <= 4 * ids.nbytes


def test_packed_gradients_equal_those_of_transformers_row_by_row(base):
    examples, ours = overlapping_examples(0), model.load(base)
    batch = batches.collate(examples, list(range(len(examples))), model.CPU)
    weights = torch.randn(int(batch.is_response.sum()), generator=torch.Generator().manual_seed(0))
    (ours.logprobs(batch.ids, batch.is_response)[0] @ weights).backward()

    theirs, logprobs = transformers.AutoModelForCausalLM.from_pretrained(base), []
    for example in examples:
        rows = theirs(torch.tensor([example.prompt + example.response])).logits[0].log_softmax(dim=-1)
        logprobs += [rows[len(example.prompt) - 1 + t, token] for t, token in enumerate(example.response)]
    (torch.stack(logprobs) @ weights).backward()
    for name, parameter in ours.named_parameters():
        torch.testing.assert_close(parameter.grad, theirs.get_parameter(name).grad, atol=1e-4, rtol=1e-3)
