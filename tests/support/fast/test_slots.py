"""The choice of slots. tests/cuda/test_cuda.py runs it on a card."""

import pytest
import torch

import sample
from benchmarks import shapes
from support.fast import slots
from support.models.architecture import read_architecture

ARCH = read_architecture(shapes.SHAPES["1.5B"], "1.5B")
SETTINGS = sample.Sampling(device="cuda", max_new_tokens=1024)


def test_zero_is_automatic_on_a_gpu_alone():
    assert (SETTINGS.slots, sample.Sampling(device="cpu").slots) == (0, 64)


@pytest.mark.parametrize("gb", [10, 15, 24, 80])
def test_the_chosen_cache_fits_and_takes_much_of_the_spare_memory(gb):
    count = slots.fitting(ARCH, SETTINGS, 2, 1024, 3.1e9, gb * 1e9, 1)
    cache = count * 2048 * 2 * 28 * 2 * 128 * 2  # keys and values of 28 layers, with 2 heads of 128, in bf16
    assert 0.4 < cache / (gb * 1e9 - 3.1e9) < 0.8


def test_the_choice_is_printed_once_and_moves_only_for_another_program(monkeypatch, capsys):
    def chosen(allocated, coming, outside):
        monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: allocated)
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: allocated + 2e9)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (78e9 - allocated - outside, 80e9))
        return slots.choose(ARCH, SETTINGS, 2, 1024, coming)

    slots.announced.cache_clear()
    first = chosen(15e9, 28e9, 0.4e9)
    assert 256 < first == chosen(40e9, 3e9, 1.2e9) and capsys.readouterr().err.count(f" {first} slots") == 1
    assert chosen(15e9, 28e9, 20e9) < first / 2 and chosen(79e9, 28e9, 0) == 1
