"""A graph attention network from torch_geometric: `python -m examples.live_graphs`.

Each layer removes and adds self-loops, so the number of edges depends on the data.
"""

import torch
from torch_geometric.nn.models import GAT

from examples import loop


def train(wrap=loop.COMPILE) -> loop.Run:
    torch.manual_seed(0)
    model = wrap(GAT(16, 64, num_layers=8, out_channels=4, heads=4, dropout=0.1))

    def loss() -> torch.Tensor:
        nodes = int(torch.randint(500, 600, ()))
        logits = model(torch.randn(nodes, 16), torch.randint(nodes, (2, 3 * nodes)))
        return torch.nn.functional.cross_entropy(logits, torch.randint(4, (nodes,)))

    return loop.train(model, loss)


if __name__ == "__main__":
    print(train())
