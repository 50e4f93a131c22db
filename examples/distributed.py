"""DDP, FSDP2 and tensor parallelism:

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 -m examples.distributed ddp   # or fsdp, tensor
"""

import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import tracesplit
from examples import tiny


def ddp(compile=tracesplit.compile) -> torch.nn.Module:
    """DDP goes around the compiled model."""
    return DistributedDataParallel(compile(tiny.llama(), budget="60%"), bucket_cap_mb=0.02)


def fsdp(compile=tracesplit.compile, limit="auto", layers=3) -> torch.nn.Module:
    """Each block is compiled and then sharded. One limit is on all of them, and on the head."""
    budget = tracesplit.Budget(limit)
    model, mesh = tiny.llama(layers), init_device_mesh("cpu", (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for layer in model.model.layers:
        compile(layer, budget=budget, inplace=True)
        fully_shard(layer, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
    for part in (model.model.norm, model.lm_head):
        compile(part, budget=budget, inplace=True)
    model.loss_function = compile(model.loss_function, budget=budget)
    return fully_shard(model, mesh=mesh, mp_policy=policy)


def tensor(compile=tracesplit.compile) -> torch.nn.Module:
    """The model is sharded and then compiled, so its collectives are in the trace."""
    model, mesh = tiny.llama(), init_device_mesh("cpu", (dist.get_world_size(),))
    columns = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
    plan = {f"model.layers.*.*.{name}": ColwiseParallel() for name in columns}
    plan |= {f"model.layers.*.*.{name}": RowwiseParallel() for name in ("o_proj", "down_proj")}
    return compile(parallelize_module(model, mesh, plan), budget="70%")


def train(model: torch.nn.Module, shards_data: bool) -> list[float]:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, foreach=False)
    losses = []
    for batch in tiny.batches(10, seed=dist.get_rank() if shards_data else 0):
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    dist.init_process_group("gloo")
    build = {"ddp": ddp, "fsdp": fsdp, "tensor": tensor}[sys.argv[1]]
    print(dist.get_rank(), train(build(), shards_data=build is not tensor))
    dist.destroy_process_group()
