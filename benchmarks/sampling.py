"""The samplers that speed.py times. A peer is imported only in its own process."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import coat
import decoder
import model
import sample
from benchmarks import workload
from benchmarks.workload import Figures, Rows, Settings
from support.training import batches, ranks


def useful_tokens(row: Sequence[int], stop_ids: Sequence[int]) -> int:
    """Up to and including the first end token. What follows it is padding."""
    return next((at + 1 for at, token in enumerate(row) if token in stop_ids), len(row))


def time_sampler(run: Callable[[Rows, int], Rows], settings: Settings) -> Figures:
    """`run(prompts, new tokens)` gives `settings.samples` rows for each prompt.

    The warm-up reads the prompts backwards, so it leaves nothing of use in a prefix cache. On CUDA
    it has the full size, since graphs are captured and kernels compiled for particular shapes.
    """
    prompts, full = workload.prompt_ids(settings), settings.on_cuda()
    run([p[::-1] if full else p[:-4:-1] for p in prompts], settings.max_new_tokens if full else 2)
    rows, seconds = workload.timed(lambda: run(prompts, settings.max_new_tokens))
    if len(rows) != len(prompts) * settings.samples or not all(rows):
        raise RuntimeError(f"{sum(map(bool, rows))} responses of {len(prompts) * settings.samples} came back")
    arch, stop_ids = model.architecture(settings.model), coat.load_tokenizer(settings.model).stop_ids
    tokens = sum(useful_tokens(row, stop_ids) for row in rows)
    return {"tokens": tokens, "seconds": seconds, "FLOP/s": tokens * workload.token_flops(arch) / seconds}


def ours(settings: Settings) -> Figures:
    tokenizer = coat.load_tokenizer(settings.model)
    policy = decoder.from_checkpoint(settings.model, tokenizer, *ranks.start(settings))

    def run(prompts: Rows, tokens: int) -> Rows:
        keys, sampling = [(0, n) for n in range(len(prompts))], replace(settings, max_new_tokens=tokens)
        groups = sample.generate(policy, prompts, keys, tokenizer.stop_ids, sampling)
        return [row.ids for group in groups for row in group]

    return time_sampler(run, settings)


def generate(settings: Settings) -> Figures:
    """transformers, with all rows in one batch. On CUDA it also compiles the model if its cache is static."""
    from transformers import AutoModelForCausalLM, GenerationConfig

    (device, dtype), stop_ids = ranks.start(settings), coat.load_tokenizer(settings.model).stop_ids
    net = AutoModelForCausalLM.from_pretrained(settings.model, dtype=dtype).to(device)
    net.generation_config = GenerationConfig(  # with nothing of the checkpoint's, such as a top-k
        do_sample=True, temperature=settings.temperature, top_k=0, eos_token_id=stop_ids, pad_token_id=0
    )

    def run(prompts: Rows, tokens: int) -> Rows:
        rows = [prompt[::-1] for prompt in prompts for _ in range(settings.samples)]  # to pad on the left
        ids, mask = (batches.pad(each, device).flip(1) for each in (rows, [[1] * len(row) for row in rows]))
        how = {"max_new_tokens": tokens, "cache_implementation": settings.peer_cache}
        return net.generate(input_ids=ids, attention_mask=mask, **how)[:, ids.size(1) :].tolist()

    return time_sampler(run, settings)


def vllm(settings: Settings) -> Figures:
    """This function has never been run: it was written without vLLM or a GPU at hand."""
    from vllm import LLM, SamplingParams

    stop_ids = coat.load_tokenizer(settings.model).stop_ids
    engine = LLM(
        settings.model,
        dtype=str(ranks.start(settings)[1]).removeprefix("torch."),
        max_model_len=max(map(len, workload.prompt_ids(settings))) + settings.max_new_tokens,
        enable_prefix_caching=True,
        generation_config="vllm",  # not the checkpoint's
        seed=settings.seed,
    )
    rule = partial(SamplingParams, n=settings.samples, temperature=settings.temperature, detokenize=False)

    def run(prompts: Rows, tokens: int) -> Rows:
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        results = engine.generate(requests, rule(max_tokens=tokens, stop_token_ids=stop_ids), use_tqdm=False)
        return [list(output.token_ids) for result in results for output in result.outputs]

    return time_sampler(run, settings) | {"peak GB": None}  # another process reserves it in advance
