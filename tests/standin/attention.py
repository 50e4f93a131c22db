"""CUDA's three fused attentions, with their results' layouts and their rules for operands.

The arithmetic runs on the host, since a fused kernel keeps no scores on the device.
"""

import torch
from torch.nn import functional as F

aten = torch.ops.aten


def _on_host(tensor):
    """Returns the same memory as a CPU tensor, which is valid while the device's tensor lives."""
    return torch.ops.standin.borrow(tensor)


def _round_up(number, unit):
    return -(-number // unit) * unit


def _filled(result, values):
    _on_host(result).copy_(values)
    return result


def _by_position(like, shape):
    batch, heads, length, width = shape
    return like.new_empty(batch, length, heads, width).transpose(1, 2)


def _seed(query, p):
    """Only dropout advances the device's generator."""
    drawn = torch.randint(1, 2**31, (int(p > 0),), device=query.device)
    return int(_on_host(drawn).sum())


class _Attention:
    def __init__(self, query, key, value, bias, p, is_causal, scale, seed):
        self.groups = query.shape[1] // key.shape[1]
        self.query = _on_host(query).float()
        self.key, self.value = (
            _on_host(each).float().repeat_interleave(self.groups, 1) for each in (key, value)
        )
        self.scale = query.shape[-1] ** -0.5 if scale is None else scale
        scores = self.query @ self.key.mT * self.scale
        if bias is not None:
            scores += _on_host(bias)
        if is_causal:
            scores += torch.full_like(scores, -torch.inf).triu(1)
        self.sums = scores.logsumexp(-1).nan_to_num(torch.nan, torch.inf, 0)
        self.scores, self.kept = scores, 1
        if p:
            generator = torch.Generator().manual_seed(int(seed))
            self.kept = torch.empty_like(scores).bernoulli_(1 - p, generator=generator) / (1 - p)

    def output(self):
        return (aten._safe_softmax(self.scores, -1) * self.kept) @ self.value

    def gradients(self, grad, output, sums):
        """Like the real kernels, this reads forward's output and its sums."""
        grad, output = _on_host(grad).float(), _on_host(output).float()
        sums = _on_host(sums).flatten(2)[..., : grad.shape[2], None]
        weights = (self.scores - sums).exp()
        scores = weights * ((grad @ self.value.mT) * self.kept - (grad * output).sum(-1, True))
        key, value = scores.mT @ self.query * self.scale, (weights * self.kept).mT @ grad
        shared = (each.unflatten(1, (-1, self.groups)).sum(2) for each in (key, value))
        return scores @ self.key * self.scale, *shared, scores


def _accumulator(query):
    """Backward sums the query's gradient in float32, over whole blocks of rows."""
    batch, heads, length, width = query.shape
    return query.new_empty(batch, heads, _round_up(length, 128), width, dtype=torch.float32)


def flash(query, key, value, p=0.0, is_causal=False, debug=False, *, scale=None):
    assert query.element_size() == 2 and query.shape[-1] % 8 == 0
    seed = _seed(query, p)
    attention = _Attention(query, key, value, None, p, is_causal, scale, seed)
    state = query.new_empty(2, dtype=torch.uint64)
    return (
        _filled(torch.empty_like(query), attention.output()),
        _filled(query.new_empty(query.shape[:3], dtype=torch.float32), attention.sums),
        *(None, None, query.shape[2], key.shape[2]),
        _filled(state, torch.tensor(seed, device="cpu")) if p else state,
        query.new_empty((), dtype=torch.uint64),
        query.new_empty(0),
    )


def flash_backward(grad, query, key, value, output, sums, *rest, scale=None):
    _, _, rows, columns, p, is_causal, state, _ = rest
    assert (rows, columns) == (query.shape[2], key.shape[2])
    seed = _on_host(state).flatten()[0].item() if p else 0
    attention, _ = (
        _Attention(query, key, value, None, p, is_causal, scale, seed),
        _accumulator(query),
    )
    pairs = zip((query, key, value), attention.gradients(grad, output, sums), strict=False)
    return tuple(_filled(torch.empty_like(like), values) for like, values in pairs)


def flash_from_composite(query, key, value, p=0.0, is_causal=False, *, attn_mask=None, scale=None):
    """torch calls the CPU's op for every device but CUDA and XPU. This does what it does there."""
    width = query.shape[-1]
    if width % 8:
        query, key, value = (F.pad(each, (0, 8 - width % 8)) for each in (query, key, value))
    scale = width**-0.5 if scale is None else scale
    results = aten._scaled_dot_product_flash_attention(query, key, value, p, is_causal, scale=scale)
    return results[0][..., :width] if width % 8 else results[0], results[1]


def cudnn(query, key, value, bias, wants_sums, p=0.0, is_causal=False, debug=False, *, scale=None):
    seed = _seed(query, p)
    attention = _Attention(query, key, value, bias, p, is_causal, scale, seed)
    order = sorted(range(4), key=lambda dim: -query.stride(dim))
    shape = *query.shape[:3], value.shape[3]
    output = torch.empty_permuted(shape, order, dtype=query.dtype, device=query.device)
    sums = query.new_empty(*query.shape[:3], 1, dtype=torch.float32)
    return (
        _filled(torch.empty_like(query) if shape == query.shape else output, attention.output()),
        _filled(sums, attention.sums[..., None]) if wants_sums else None,
        *(None, None, query.shape[2], key.shape[2]),
        query.new_full((), seed, dtype=torch.int64),
        query.new_empty((), dtype=torch.int64),
        None,
    )


def cudnn_backward(grad, query, key, value, output, sums, seed, offset, bias, *rest, scale=None):
    _, _, rows, columns, p, is_causal = rest
    assert (rows, columns) == (query.shape[2], key.shape[2])
    attention = _Attention(query, key, value, bias, p, is_causal, scale, _on_host(seed))
    _ = _accumulator(query)
    pairs = zip((query, key, value), attention.gradients(grad, output, sums), strict=False)
    return tuple(_filled(torch.empty_like(like), values) for like, values in pairs)


def _check_alignment(bias):
    if bias is not None:
        steps = [step for n, step in zip(bias.shape[:-1], bias.stride(), strict=False) if n > 1]
        assert bias.stride(-1) == 1 and not any(step * bias.itemsize % 16 for step in steps)


def efficient(query, key, value, bias, wants_sums, p=0.0, is_causal=False, *, scale=None):
    """Its seed and offset are on the CPU."""
    _check_alignment(bias)
    seed, (batch, heads, length, _) = _seed(query, p), query.shape
    attention = _Attention(query, key, value, bias, p, is_causal, scale, seed)
    padded = _round_up(length, 32) if wants_sums else 0
    sums = F.pad(attention.sums, (0, padded - length), value=torch.inf)
    return (
        _filled(_by_position(query, (batch, heads, length, value.shape[3])), attention.output()),
        _filled(query.new_empty(batch, heads, padded, dtype=torch.float32), sums),
        torch.tensor(seed, device="cpu"),
        torch.tensor(0, device="cpu"),
    )


def efficient_backward(grad, query, key, value, bias, output, sums, seed, *rest, scale=None):
    _, p, wanted, is_causal = (*rest, False)[:4]
    assert seed.is_cpu
    _check_alignment(bias)
    attention, _ = (
        _Attention(query, key, value, bias, p, is_causal, scale, seed),
        _accumulator(query),
    )
    *values, scores = attention.gradients(grad, output, sums)
    pairs = zip((query, key, value), values, strict=True)
    grads = [_filled(_by_position(like, like.shape), each) for like, each in pairs]
    if bias is None or not wanted[3]:
        return *grads, None
    *outer, length = bias.shape
    return *grads, _filled(bias.new_empty(*outer, _round_up(length, 16))[..., :length], scores)


def register(library):
    for forward, backward in (
        (flash, flash_backward),
        (cudnn, cudnn_backward),
        (efficient, efficient_backward),
    ):
        name = f"_scaled_dot_product_{forward.__name__}_attention"
        library.impl(name, forward, "PrivateUse1")
        library.impl(f"{name}_backward", backward, "PrivateUse1")
    for key in ("AutogradPrivateUse1", "PrivateUse1"):
        library.impl("_scaled_dot_product_flash_attention_for_cpu", flash_from_composite, key)
