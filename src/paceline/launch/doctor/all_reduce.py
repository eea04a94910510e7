"""A small real job, which shows that the hosts can train together and how fast each one computes."""

import json
import tempfile
from pathlib import Path

from paceline.errors import PacelineError
from paceline.launch.agent import protocol
from paceline.launch.agent_group import AgentGroup
from paceline.launch.hosts import Hostfile, place
from paceline.launch.jobs import JobFolder
from paceline.launch.spec import JobSpec
from paceline.launch.start import start_workers
from paceline.launch.transport import last_line
from paceline.runtime.ranks import RankInfo

# This needs torch, which the launcher never imports, so it runs as a separate program.
_ALL_REDUCE_PROGRAM = """
import json, os, time, torch, torch.distributed as dist, paceline
job = paceline.init()
for size in 1, 2**21:  # The first sets up the connections.
    values = torch.full([size], job.rank + 1.0, device=job.device)
    start = time.perf_counter()
    dist.all_reduce(values)
    assert values.eq(job.world_size * (job.world_size + 1) // 2).all().item(), "the sum is wrong"
result = {"device": job.device.type, "bytes": values.nbytes, "seconds": time.perf_counter() - start}
for server in range(int(os.environ["PACELINE_SERVERS"])):
    from paceline.server import job_client
    ones = torch.ones(256)
    job_client().sum("doctor", server, ones, position=job.rank, contributors=job.world_size).result()
    assert ones.eq(job.world_size).all().item(), f"the sum on server {server} is wrong"
from paceline.runtime import collectives
from paceline.runtime.job import identify_machine
def measure_flops():
    side, dtype = (4096, torch.float16) if job.device.type == "cuda" else (512, torch.float32)
    matrix = torch.rand(side, side, dtype=dtype, device=job.device)
    (matrix @ matrix)[0, 0].item()
    count, start = 0, time.perf_counter()
    while time.perf_counter() - start < 0.2:
        (matrix @ matrix)[0, 0].item()
        count += 1
    return count * 2 * side**3 / (time.perf_counter() - start)
machines = collectives.gather_json(identify_machine().split()[-1])
for turn in range(max(map(machines.count, machines))):  # Containers on one machine would slow each other.
    if machines[: job.rank].count(machines[job.rank]) == turn:
        flops = measure_flops()
    dist.all_reduce(torch.zeros(1))
result["flops"] = collectives.gather_json(flops)
print("\\nresult", json.dumps(result))
dist.destroy_process_group()
"""


async def run_all_reduce(group: AgentGroup, hostfile: Hostfile) -> protocol.Message:
    """Run a real job that sums 8 MiB over one worker per host, and a small tensor on each server."""
    workers = {agent.host: 1 for agent in group.agents if agent.host in hostfile.slots}
    servers = {agent.host: 1 for agent in group.agents if agent.host in hostfile.server_slots}
    placement = place(Hostfile(slots=workers, server_slots=servers), len(workers), len(servers))
    spec = JobSpec(["python3", "-c", _ALL_REDUCE_PROGRAM], len(workers), len(servers), group.setup, stall_seconds=90)
    with tempfile.TemporaryDirectory() as folder:
        job = JobFolder(Path(folder))
        supervisor = await start_workers(group, spec, placement, job)
        failure = await supervisor.watch()
        supervisor.stop_listening()
        if failure and failure.failed_worker:
            printed = failure.failed_worker.output.log_file.read_bytes()
            raise PacelineError(f"{failure.message} Its last line was: {last_line(printed)}")
        if failure:
            raise PacelineError(failure.message)
        result = job.log_file(RankInfo(0, len(workers))).read_bytes().rpartition(b"\nresult ")[2].splitlines()[0]
    return {"hosts": len(placement.hosts), "servers": len(servers), **json.loads(result)}
