"""Models in the shape of real ones, with made-up weights, and problems for them. Nothing is fetched."""

import math
import random
from pathlib import Path
from string import ascii_letters
from typing import Any, Literal

import tokenizers
import torch
from torch import Tensor

import coat
import model
from support.models import hub
from support.models.weights import TABLES
from support.outputs import atomic

END = "<|endoftext|>"
TOKENS = 151668  # Qwen2.5's, with the action tokens


def shape(
    width: int, mlp: int, layers: int, heads: tuple[int, int], rows: int, tied: bool, context: int = 4096
) -> dict[str, Any]:
    """A config.json of the Qwen2 family."""
    return {
        "model_type": "qwen2",
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "vocab_size": rows,
        "tie_word_embeddings": tied,
        "max_position_embeddings": context,
    }


Shape = Literal["tiny", "0.5B", "1.5B", "3B", "7B"]
SHAPES = {  # of Qwen2.5, with the context of its maths models
    "tiny": shape(32, 64, 2, (4, 2), 512, tied=True),
    "0.5B": shape(896, 4864, 24, (14, 2), 151936, tied=True),
    "1.5B": shape(1536, 8960, 28, (12, 2), 151936, tied=True),
    "3B": shape(2048, 11008, 36, (16, 2), 151936, tied=True),
    "7B": shape(3584, 18944, 28, (28, 4), 152064, tied=False),
}


def make_tokenizer(size: int) -> coat.Tokenizer:
    """A prompt is the bare problem, a token to a letter. The rest of the vocabulary is filler."""
    pieces = [END, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    pieces += [f"t{index:x}" for index in range(len(pieces), size - len(coat.ACTIONS))]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return coat.Tokenizer(backend, {"eos_token": END, coat.MARKER: coat.PLACE}, add_actions=True)


def write_config(folder: Path, config: dict[str, Any], head: model.Head) -> tuple[Any, coat.Tokenizer]:
    """Begin a model's folder. Returns the model without weights, and its tokenizer."""
    tokenizer = make_tokenizer(min(config["vocab_size"] - 4, TOKENS))  # no multiple of 8, and rows to spare
    with torch.device("meta"):
        blank = model.Transformer(model.read_architecture(config, str(folder)), head)
    folder.mkdir()
    token_ids = tokenizer.save(folder)
    atomic.write_json(folder / "config.json", model.export_config(blank, torch.bfloat16) | token_ids)
    return blank, tokenizer


def write_model(folder: Path, config: dict[str, Any], mean_length: int) -> None:
    """At temperature 1, each token ends a response with a chance of about 1 in `mean_length`.

    So lengths are ragged under any sampler. Channel 0 of the residual stream is 1 for every token, no
    block writes to it, and the head reads little else. The blocks add little, so norms leave it near 1.
    """
    blank, tokenizer = write_config(folder, config, "language")
    generator = torch.Generator("cuda" if torch.cuda.is_available() else "cpu").manual_seed(0)

    def weight(name: str) -> Tensor:
        size = blank.get_parameter(name).shape
        values = torch.randn(size, generator=generator, device=generator.device)
        if name in TABLES:
            values[:, 0] = 1
            values[tokenizer.eos_id, 0] += math.log(tokenizer.size / max(1, mean_length - 1))
        elif name == "model.norm.weight":
            values.fill_(1e-4)[0] = 1
        elif name.endswith(("o_proj.weight", "down_proj.weight")):
            values.mul_(0.01 / size[1] ** 0.5)[0] = 0
        else:
            values *= size[-1] ** -0.5 if values.dim() == 2 else 1
        return values.bfloat16()

    hub.write_tensors(folder, {name: 2 * p.numel() for name, p in blank.named_parameters()}, weight)


def write_problems(path: Path, count: int, shortest: int, longest: int) -> None:
    rng = random.Random(0)
    texts = ("".join(rng.choices(ascii_letters, k=rng.randint(shortest, longest))) for _ in range(count))
    atomic.write_jsonl(path, ({"problem": text, "answer": "1"} for text in texts))
