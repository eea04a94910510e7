"""On a shared network, a job admits nobody without its secret, and never chooses a public address."""

import socket
import struct
import subprocess
from contextlib import suppress

import pytest

from tests.launch import counting_loop
from tests.launch.runs import User, by_rank, finish, read_until, wait_until
from tests.support import needs
from tests.support.cluster import ssh_cluster

# A plain script. Rank 1 joins only after the strangers have had their turn at its place.
JOIN_LATE = """
import os, time, torch, torch.distributed as dist
address, port, rank = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), int(os.environ["RANK"])
if rank == 1:
    store = dist.TCPStore(address, port)
    store.set("mine", "private")
    print("waiting", address, port)
    while not os.path.exists("go"):
        time.sleep(0.05)
for _ in range(2):
    dist.init_process_group("gloo", init_method=INIT, rank=rank, world_size=2)
    dist.all_reduce(total := torch.tensor(rank + 1))
    own = dist.TCPStore(address, port).clone()
    print(int(total), own.check(["theirs"]))
    dist.barrier()
    dist.destroy_process_group()
    time.sleep(rank)  # Or it could reach the store that is closing.
"""
STRANGER = """
import sys, datetime, torch.distributed as dist
try:
    store = dist.TCPStore(sys.argv[1], int(sys.argv[2]), timeout=datetime.timedelta(seconds=2))
    store.set("theirs", "x")
    print("read", store.get("mine"))
except dist.DistError:
    print("refused")
"""
# TCPStore's first two requests: its magic number, and a ping whose answer is the same four bytes.
GREETING = struct.pack("<BIB", 0, 0x3C85F7CE, 13) + b"ping"


def speaks_as_a_store(address, port):
    with suppress(OSError), socket.create_connection((address, port), 1) as connection:
        connection.sendall(GREETING)
        return connection.recv(4) == b"ping"
    return False


def ports_of(pids):
    table = subprocess.check_output(["ss", "-Hltnp"], text=True).splitlines()
    ours = [line.split()[3].rpartition(":") for line in table if any(f"pid={pid}," in line for pid in pids)]
    return [(address.replace("*", "127.0.0.1"), int(port)) for address, _, port in ours]


@pytest.mark.parametrize("is_private", [True, False])
@pytest.mark.slow
def test_no_port_of_a_job_leads_another_process_of_its_host_to_the_store(user, is_private):
    needs.programs("ss")
    flags = [] if is_private else ["--env", "PACELINE_PRIVATE_STORE=0"]
    launcher = user.start("launch", "-n", 2, *flags, "python", "-c", JOIN_LATE.replace("INIT", "None"))
    read_until(launcher.stdout, "waiting")
    ports = ports_of(user.processes())
    assert len(ports) == (4 if is_private else 1)
    assert [speaks_as_a_store(*port) for port in ports] == [not is_private] * len(ports)
    (user.folder / "go").touch()
    assert by_rank(finish(launcher).stdout) == {0: ["3 False"] * 2, 1: ["3 False"] * 2}
    assert user.processes() == {}


def test_torchs_own_client_on_another_host_can_neither_read_nor_write(ssh_user, cluster):
    script = JOIN_LATE.replace("INIT", "f'tcp://{address}:{port}'")
    launcher = ssh_user.start("launch", *cluster.flags(), "-n", 2, "python", "-c", script)
    where = read_until(launcher.stdout, "waiting").split()[-2:]
    python = cluster.on(2, ssh_user.program[0], "-c", STRANGER, *where)
    assert subprocess.run(python, capture_output=True, text=True, timeout=90).stdout == "refused\n"
    (ssh_user.folder / "go").touch()
    assert by_rank(finish(launcher).stdout) == {0: ["3 False"] * 2, 1: ["3 False"] * 2}


@pytest.mark.slow
def test_the_stores_port_is_free_for_a_child_once_the_group_is_destroyed(user):
    phase = "import torch.distributed as d; d.init_process_group('gloo'); d.barrier(); d.destroy_process_group()"
    script = f"{phase}; import subprocess, sys; print(subprocess.call([sys.executable, '-c', {phase!r}])); {phase}"
    assert by_rank(user.run("launch", "-n", 1, "python", "-c", script).stdout) == {0: ["0"]}


@pytest.mark.slow
def test_a_rank_with_another_secret_cannot_join(user):
    script = "import torch.distributed as dist; dist.init_process_group('gloo'); open('joined', 'w')"
    wrapper = '[ $RANK = 0 ] || export PACELINE_SECRET=guess; exec python -c "$0"'
    launcher = user.start("launch", "-n", 2, "sh", "-c", wrapper, script)
    assert "lacks the job's secret" in read_until(launcher.stderr, "the job's store refused")
    launcher.terminate()
    finish(launcher)
    assert not (user.folder / "joined").exists()
    wait_until(lambda: not user.processes(), 10)


@pytest.mark.cluster
def test_public_addresses_are_refused_unless_named_and_a_tunnel_is_taken_by_itself(tmp_path):
    with ssh_cluster(3, tmp_path / "cluster", subnet="203.0.113") as cluster:
        user = User(tmp_path, cluster)
        refused = user.run("launch", *cluster.flags(), "touch", "started")
        assert (refused.returncode, (user.folder / "started").exists()) == (1, False)
        assert f"{cluster.hosts[0]} (eth0, 203.0.113.1)" in refused.stderr
        assert "WireGuard or Tailscale" in refused.stderr
        named = user.run("launch", *cluster.flags(), "--interface", "eth0", "printenv", "MASTER_ADDR")
        assert by_rank(named.stdout)[2] == ["203.0.113.1"]

        cluster.add_tunnel()
        (user.folder / "finish").touch()
        show = 'echo $MASTER_ADDR $GLOO_SOCKET_IFNAME; exec "$@"'
        command = "sh", "-c", show, "sh", *counting_loop.command(cluster)
        result = user.run("launch", *cluster.flags(), "-n", 2, "-s", 1, *command)
        assert by_rank(result.stdout)[1] == ["100.100.0.1 tunnel0"], result.stderr
        assert counting_loop.ALL_COUNTED in result.stdout
