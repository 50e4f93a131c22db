import os
import pathlib
import socket
import subprocess
import sys

import pytest

from tests.oracles import in_sweeps

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "mode", ["ddp", "shared", *in_sweeps(["shared_by_twelve", "fsdp", "tensor", "live"])]
)
def test_two_ranks_train_like_eager_inside_their_limits(mode):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    done = subprocess.run(
        [*torchrun, "--master-addr=127.0.0.1", f"--master-port={port}", "-m", "tests.ranks", mode],
        cwd=pathlib.Path(__file__).parents[2],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr[-6000:]
