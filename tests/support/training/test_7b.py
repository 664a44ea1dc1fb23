"""The 7B recipe's shapes go through scoring and an update, as rank 0 of 8, on tensors that hold no data.

Token ids, masks and packing are real. Weights and all that follows from them are fake, and so are the
other seven ranks. This proves shapes, dtypes and sharding. It proves no number, and no CUDA kernel.
The blocks are alike and each costs a second, so two are built; NANOSATORI_TEST_LAYERS=28 builds all.
"""

import dataclasses
import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

import coat
import model
import ppo
from experiments import plan
from rollout import Episode
from support.data.problems import Problem
from support.data.responses import Response
from support.fast import head
from support.models import hub
from support.settings import parse
from support.training import ranks
from tests.fixtures.recipes import recipe_flags
from tests.programs import forks

RANKS, TOKENS = 8, 151668

forks.IMPORTS.append(__name__)
pytestmark = pytest.mark.xdist_group("forks")


class Hollow(TorchDispatchMode):
    """Memory for weights is fake, and a fake number reads as 1. Notes the shapes of attention and logits."""

    def __init__(self):
        super().__init__()
        self.fake, self.seen = FakeTensorMode(allow_non_fake_inputs=True), set()

    def __torch_dispatch__(self, operator, kinds, given=(), named=None):
        name, named = operator.overloadpacket.__name__, named or {}
        if DTensor in kinds:
            return NotImplemented  # its operations on this rank's part come back here
        if name in ("empty", "empty_like") and named.get("device") == model.CPU and FakeTensor not in kinds:
            shape = given[0] if name == "empty" else given[0].shape
            with self.fake:
                return torch.empty(shape, dtype=named.get("dtype") or getattr(given[0], "dtype", None))
        if name == "_local_scalar_dense" and FakeTensor in kinds:
            return 1.0
        if name.startswith(("_scaled_dot_product", "_log_softmax", "_softmax", "amax", "scatter_add")):
            self.seen.add(("backward" in name, given[0].dtype, *given[0].shape))
        return operator(*given, **named)


def from_every_rank(value):
    """Rows of equal length are dealt in turn, so each rank's results are like ours, one row on."""
    if isinstance(value, dict) and 0 in value:
        return [{row + rank: part for row, part in value.items()} for rank in range(RANKS)]
    return [value] * RANKS


def held_gb(tensors):
    return sum(tensor.to_local().nbytes for tensor in tensors if tensor.dim()) / 1e9


def one_update(folder, layers):
    settings = parse(ppo.Settings, "ppo", recipe_flags(folder, num_hidden_layers=layers))
    planned = plan.memory(plan.describe(settings))["update"]
    settings = dataclasses.replace(settings, recompute=True)  # as on CUDA
    dist.init_process_group("fake", rank=0, world_size=RANKS, store=FakeStore())

    hollow, patch = Hollow(), pytest.MonkeyPatch()
    tokenizer = SimpleNamespace(size=TOKENS, prompt=coat.PLACE, backend=SimpleNamespace(get_vocab=dict))
    patch.setattr(coat, "load_tokenizer", lambda *_, **__: tokenizer)
    patch.setattr(model, "open_weights", lambda _, net, *__: lambda key: blank(net.get_parameter(key)))
    patch.setattr(hub, "tensor_files", lambda _: {})
    patch.setattr(ranks, "gather", from_every_rank)
    patch.setattr(FakeTensor, "numpy", lambda tensor: np.ones(tensor.shape, np.float32))

    def blank(weight):
        return torch.empty(weight.shape, dtype=torch.bfloat16)

    # One full micro-batch for each rank; the recipe's minibatch is eight of them in a row.
    prompt, length = settings.max_prompt_tokens, settings.max_prompt_tokens + settings.max_new_tokens
    rows = np.random.default_rng(0).integers(TOKENS, size=(RANKS * settings.micro_tokens // length, length))
    graded = Response(Problem("q", "a"), "", True, True)
    episodes = [
        Episode(ids[:prompt], ids[prompt:], graded, 0, torch.zeros(length - prompt)) for ids in rows.tolist()
    ]
    with hollow:
        models = ppo.load_models(tokenizer, model.CPU, torch.bfloat16, settings)
        ppo.assign_rewards(episodes, models.orm, 0, settings)
        ppo.assign_advantages(episodes, models, settings)
        log = ppo.update(episodes, models, 1, 1, settings)

    assert {"policy_loss", "value_loss", "grad_norm", "value_grad_norm"} <= log.keys()
    for backward in (False, True):
        assert (backward, torch.float32, 2, 28, 4095, 128) in hollow.seen  # a CPU attends in fp32
    rows = models.policy.arch.rows  # the whole table, whose size is aligned
    positions = {seen[-2] for seen in hollow.seen if seen[-1] == rows}
    assert positions and 2 * rows * max(positions) <= head.CHUNK_BYTES, hollow.seen
    for name, part in (("policy", "policy and Adam"), ("value", "value model and Adam")):
        net, optimizer = models.trained[name]
        assert all(
            optimizer.state[weight]["step"] == 1 and weight.grad is None for weight in net.parameters()
        )
        tensors = [t for weight in net.parameters() for t in (weight, *optimizer.state[weight].values())]
        assert {tensor.dtype for tensor in tensors} == {torch.float32}
        assert held_gb(tensors) == pytest.approx(planned[part] / 1e9, rel=1e-3)
    assert held_gb(models.orm.parameters()) == pytest.approx(planned["ORM"] / 1e9, rel=1e-3)


def test_the_7b_recipe_goes_through_a_whole_update(tmp_path):
    layers = int(os.environ.get("NANOSATORI_TEST_LAYERS", "2"))
    forks.succeed(one_update, tmp_path, layers)  # in a process that the fake group does not outlive
