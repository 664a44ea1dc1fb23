"""CPU versions of the operators that only CUDA has, or whose results are laid out differently there.

Each takes its operator's arguments, and returns the leading results: those that anything else reads.
"""

import torch
import torch.nn.functional as F

aten = torch.ops.aten


def in_fp32(*tensors):
    return (None if tensor is None else tensor.float() for tensor in tensors)


def attend(q, k, v, mask, causal, scale):
    return F.scaled_dot_product_attention(*in_fp32(q, k, v, mask), 0, causal, scale=scale, enable_gqa=True)


def attend_backward(grad, q, k, v, mask, causal, scale):
    grad, q, k, v, mask = in_fp32(grad, q, k, v, mask)
    how = {"dropout_p": 0.0, "is_causal": causal, "attn_mask": mask, "scale": scale}
    out, logsumexp = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, **how)
    return aten._scaled_dot_product_flash_attention_for_cpu_backward(grad, q, k, v, out, logsumexp, **how)


def flash(q, k, v, dropout=0, causal=False, debug=False, scale=None):
    return attend(q, k, v, None, causal, scale)


def flash_backward(
    grad, q, k, v, out, lse, starts_q, starts_k, max_q, max_k, dropout, causal, *_, scale=None
):
    return attend_backward(grad, q, k, v, None, causal, scale)


def efficient(q, k, v, mask, with_lse, dropout=0, causal=False, scale=None):
    return attend(q, k, v, mask, causal, scale)


def efficient_backward(
    grad, q, k, v, mask, out, lse, seed, offset, dropout, wanted, causal=False, scale=None
):
    return attend_backward(grad, q, k, v, mask, causal, scale)


def flash_varlen(q, k, v, starts_q, starts_k, max_q, max_k, causal, scale, window, gqa, seqused_k):
    """Sequences laid end to end: q is (total, H, E), and k and v are (total, K, E)."""
    out, query_at, key_at = torch.empty_like(q), starts_q.tolist(), starts_k.tolist()
    for index, used in enumerate((starts_k.diff() if seqused_k is None else seqused_k).tolist()):
        queries, keys = slice(*query_at[index : index + 2]), slice(key_at[index], key_at[index] + used)
        in_range = queries.stop - queries.start <= max_q and used <= max_k and keys.stop <= len(k)
        assert in_range, "the flash kernel would read out of range"
        parts = (part.transpose(0, 1)[None] for part in (q[queries], k[keys], v[keys]))
        out[queries] = attend(*parts, None, causal, scale)[0].transpose(0, 1)
    return out


def rms_norm(x, shape, weight, eps):
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    scale = (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return x * scale * (1 if weight is None else weight), scale


def rms_norm_backward(grad, x, shape, scale, weight, wanted):
    unit, weighted = x * scale, grad.float() * (1 if weight is None else weight)
    of_x = (weighted - unit * (weighted * unit).mean(-1, keepdim=True)) * scale
    return of_x, (grad * unit).reshape(-1, *shape).sum(0)


def log_sigmoid_backward(grad, x, buffer):
    return grad * (-x).sigmoid()


BY_OPERATOR = {
    "_scaled_dot_product_flash_attention": flash,
    "_scaled_dot_product_flash_attention_backward": flash_backward,
    "_scaled_dot_product_efficient_attention": efficient,
    "_scaled_dot_product_efficient_attention_backward": efficient_backward,
    "_varlen_attn": flash_varlen,
    "_fused_rms_norm": rms_norm,
    "_fused_rms_norm_backward": rms_norm_backward,
    "log_sigmoid_forward": F.logsigmoid,
    "log_sigmoid_backward": log_sigmoid_backward,
}
