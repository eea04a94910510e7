"""torchrun's store keeps the keys of earlier workers, and its agents count restarts differently."""

import os
import subprocess
import sys
from datetime import timedelta

import pytest
import torch.distributed as dist

SCRIPT = """
import torch, torch.distributed as dist, paceline
dist.all_reduce(total := torch.tensor(paceline.init("cpu").rank + 1))
print(int(total))
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_restarted_workers_meet_whatever_their_agents_have_counted():
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, timeout=timedelta(seconds=60))
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    for counts in "00", "01":
        workers = [
            subprocess.Popen(
                ["timeout", "60", sys.executable, "-c", SCRIPT],
                env=os.environ | job | {"RANK": str(rank), "WORLD_SIZE": "2", "TORCHELASTIC_RESTART_COUNT": count},
                stdout=subprocess.PIPE,
                text=True,
            )
            for rank, count in enumerate(counts)
        ]
        assert [worker.communicate()[0] for worker in workers] == ["3\n"] * 2
