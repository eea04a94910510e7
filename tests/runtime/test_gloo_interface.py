"""Under torchrun nothing names Gloo's interface, and a host's own name often resolves to loopback."""

import os
import subprocess
import sys

import pytest

from tests.support.network import emulated_network

SCRIPT = """
import sys, torch, torch.distributed as dist, paceline
from paceline import _torch
if sys.argv[1] == "own group":  # A script's own group on NCCL has no part on Gloo for paceline's groups to follow.
    import os
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    dist.init_process_group("gloo")
    del os.environ["GLOO_SOCKET_IFNAME"]
    _torch.gloo_backend_of = lambda _: None
job = paceline.init()
model = torch.nn.Linear(1, 1, bias=False)
paceline.parallelize(model, torch.optim.SGD(model.parameters()))
model(torch.full((1,), 2.0 * job.rank)).backward()
print(float(model.weight.grad))
"""


@pytest.mark.cluster
@pytest.mark.parametrize("how", ["init", "own group"])
def test_gloo_listens_on_the_way_to_the_other_hosts(how):
    variables = {name: value for name, value in os.environ.items() if name != "GLOO_SOCKET_IFNAME"}
    variables |= {"WORLD_SIZE": "2", "MASTER_PORT": "29500", "LOCAL_RANK": "0"}
    with emulated_network(2, "1gbit") as network:
        workers = [
            subprocess.Popen(
                network.on(rank, "timeout", "60", sys.executable, "-c", SCRIPT, how),
                env=variables | {"RANK": str(rank), "MASTER_ADDR": master},
                stdout=subprocess.PIPE,
                text=True,
            )
            for rank, master in enumerate(["127.0.1.1", network.address(0)])
        ]
        assert [worker.communicate()[0] for worker in workers] == ["1.0\n"] * 2
