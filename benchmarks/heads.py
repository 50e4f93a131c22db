"""Ways to compute a language model's loss without its whole logits, which users write by hand."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.peers import Loss

Head = Callable[[Tensor, Tensor, Tensor], Tensor]
"""(hidden states, the head's weight, labels) -> the mean loss."""

_ROWS = 256


def with_head(model: nn.Module, head: Head) -> Loss:
    def loss(input_ids: Tensor, labels: Tensor) -> Tensor:
        hidden = model.get_decoder()(input_ids=input_ids).last_hidden_state
        shifted = F.pad(labels[:, 1:], (0, 1), value=-100)
        return head(hidden.flatten(0, 1), model.get_output_embeddings().weight, shifted.flatten())

    return loss


class HandChunked(torch.autograd.Function):
    """Makes the gradients along with the loss, so that no matmul is repeated."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        shares = (labels >= 0) / (labels >= 0).sum()
        loss, ctx.hidden = hidden.new_zeros(()), torch.empty_like(hidden)
        ctx.weight = torch.zeros_like(weight) if weight.requires_grad else None
        columns = (hidden, labels.clamp(min=0)[:, None], shares[:, None], ctx.hidden)
        for x, label, share, grad in zip(*(t.split(_ROWS) for t in columns), strict=True):
            scores = (x @ weight.t()).log_softmax(-1)
            loss -= (scores.gather(1, label) * share).sum()
            scores.exp_().mul_(share).scatter_add_(1, label, -share)
            torch.mm(scores, weight, out=grad)
            if ctx.weight is not None:
                ctx.weight.addmm_(scores.t(), x)
            del scores
        return loss

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.hidden, ctx.weight = (ctx.hidden, ctx.weight), None, None
        return *(None if grad is None else grad.mul_(cotangent) for grad in grads), None


def linear_cross_entropy(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    options = nn.LinearCrossEntropyOptions(batch_chunk_size=_ROWS, chunking_method=None)
    return F.linear_cross_entropy(hidden, weight, labels, options=options)


def auto_chunker() -> Head:
    def head(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(hidden @ weight.t(), labels)

    return torch.compile(head, options={"auto_chunker.enable": True, "auto_chunker.num_chunk": 16})
