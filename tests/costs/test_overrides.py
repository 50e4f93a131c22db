"""The options `save` and `recompute`."""

import pytest
import torch
from torch import nn

import tracesplit
from tests.oracles import mlp


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.norm = mlp(), nn.BatchNorm1d(64)

    def forward(self, x):
        return self.norm(self.body(x)).square().mean()


def test_overrides():
    net, x = Net(), torch.randn(512, 64)
    split = tracesplit.split(net, (x,), budget="min", save=[torch.ops.aten.addmm])
    assert "addmm.default" not in str(split.backward_trace)
    split = tracesplit.split(net, (x,), recompute=["body.*"])
    assert {value.module for value in split.saved_values} <= {"", "norm"}
    assert tracesplit.verify(tracesplit.compile(net, recompute=["body"], save=["body.3"]), x)
    for pattern in ("body", "net.body"):
        split = tracesplit.split(lambda x: net(x), (x,), recompute=[pattern])
        assert {value.module for value in split.saved_values} <= {"net", "net.norm"}
    with pytest.raises(ValueError, match="matches nothing"):
        tracesplit.split(net, (x,), save=["bdoy"])


@pytest.mark.only_on("cpu")  # oneDNN's LSTM
def test_an_op_with_modes_is_known_by_its_own_name():
    lstm, x = nn.LSTM(8, 8), torch.randn(4, 2, 8)
    split = tracesplit.split(lstm, (x,), recompute=[torch.ops.aten.mkldnn_rnn_layer])
    assert "with_grad_mode(aten.mkldnn_rnn_layer.default," in str(split.backward_trace)
