"""Jobs with servers. Where only the launcher's conduct matters, the server is a mock that need not import torch."""

import os
import signal
from pathlib import Path

import pytest

from tests.launch.runs import finish, lockstep, read_until

SUM_FOR_EVER = """
import itertools, torch, paceline, paceline.server
job = paceline.init()
for step in itertools.count():
    values = torch.full([4], job.rank + 1.0)
    paceline.server.job_client().sum("key", 0, values, position=job.rank, contributors=job.world_size).result()
    if (job.rank, step) == (1, 3):
        print("the sum is", values.tolist())
"""
ECHO = (
    "open(os.environ['PACELINE_WORKER_FOLDER'] + '/peer-lost', 'w'); sys.exit('paceline: error: lost its connection')"
)
LOSE_PEER = (
    "from paceline import errors; from paceline.runtime import process; process.fail_exit(errors.PeerLostError('lost'))"
)
AWAIT_SERVER = "while [ ! -e serving ]; do sleep 0.05; done"


def mock_server(user, code):
    """The flags that make `code` the job's `paceline serve`."""
    package = user.folder / "mock/paceline"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("import atexit, os, signal, sys, time")
    (package / "__main__.py").write_text(f"from paceline import *\ndef ready(): open('serving', 'w').close()\n{code}")
    return ["--env-server", f"PYTHONPATH:{package.parent}"]


def test_a_spare_host_serves_fanned_out_workers_and_its_servers_death_is_reported(ssh_user, cluster):
    a, b, _ = cluster.hosts
    (ssh_user.folder / "hosts").write_text(f"{a}\n{b}\n")
    fan_out = "import sys, paceline.launch as c; c.fan_out(sys.argv[1:], 2)"
    command = ["python", "-c", fan_out, "python", "-c", SUM_FOR_EVER]
    launcher = ssh_user.start("launch", *cluster.flags("hosts"), "-n", 1, "-s", 1, *command)
    assert read_until(launcher.stdout, "the sum") == f"[{a} rank 1] the sum is [3.0, 3.0, 3.0, 3.0]\n"
    processes = ssh_user.processes()
    (server,) = (pid for pid, command in processes.items() if command.endswith("paceline serve "))
    variables = Path(f"/proc/{server}/environ").read_text().split("\0")
    (secret,) = (text.partition("=")[2] for text in variables if text.startswith("PACELINE_SECRET="))
    assert len(secret) == 64
    assert not any(secret in command for command in processes.values())
    os.kill(server, signal.SIGKILL)
    result = finish(launcher, 30)
    assert result.returncode == 137
    assert result.stderr.splitlines()[-1].startswith(f"paceline: error: server 0 on {b} was killed by SIGKILL.")
    assert "Traceback" not in result.stderr
    assert ssh_user.processes() == {}


def test_each_role_gets_its_own_variables_and_log_and_servers_end_with_the_workers(user):
    names = "RANK PACELINE_SERVER_RANK PACELINE_SERVERS PACELINE_SECRET BOTH OWN WORKERS_ONLY"
    show = f"print(*map(os.getenv, {names.split()}))"
    user.variables |= {"RANK": "9", "PACELINE_SERVER_RANK": "9"}
    flags = ["--env", "BOTH=b", "--env-worker", "WORKERS_ONLY:w", "--env-server", "OWN:s"]
    flags += mock_server(user, f"{show}; ready(); time.sleep(300)")
    worker = ["sh", "-c", f'{AWAIT_SERVER}; python -c "$0"', f"import os; {show}"]
    result = user.run("launch", "-n", 1, "-s", 1, *flags, *worker)
    assert result.returncode == 0
    assert sorted(result.stdout.splitlines()) == [
        "[localhost rank 0] 0 None 1 <secret> b None w",
        "[localhost server 0] None 0 1 <secret> b s None",
    ]
    assert (user.jobs / "1/server-0-of-1.log").read_text() == "None 0 1 <secret> b s None\n"
    assert user.processes() == {}


@pytest.mark.parametrize(
    ("server", "status", "last_line"),
    [
        ("ready(); time.sleep(0.3); sys.exit(5)", 5, "server 0 on localhost failed with status 5."),
        ("ready(); os.kill(os.getpid(), signal.SIGSTOP)", 1, "server 0 on localhost is frozen"),
    ],
)
def test_a_server_is_blamed_and_not_the_worker_that_lost_it(user, server, status, last_line):
    user.shorten("blame", "CAUSE_WAIT_SECONDS", 2)
    script = f'{AWAIT_SERVER}; python -c "{LOSE_PEER}"'
    result = user.run("launch", "-n", 1, "-s", 1, *mock_server(user, server), "sh", "-c", script)
    assert result.returncode == status
    assert result.stderr.splitlines()[-1].startswith(f"paceline: error: {last_line}")
    assert "lost its connection" not in result.stderr
    assert user.processes() == {}


@pytest.mark.parametrize("status", [0, 7])
def test_a_server_that_misses_a_worker_is_not_blamed(user, status):
    user.shorten("blame", "CAUSE_WAIT_SECONDS", 0.2)
    flags = mock_server(user, f"atexit.register(ready); {ECHO}")
    result = user.run("launch", "-n", 1, "-s", 1, *flags, "sh", "-c", f"{AWAIT_SERVER}; sleep 1; exit {status}")
    assert result.returncode == status
    assert "peer lost" not in result.stderr


def test_servers_outlast_the_workers_of_a_job_that_is_stopped(user):
    flags = mock_server(
        user, "signal.signal(signal.SIGTERM, lambda *_: sys.exit(print('ended'))); ready(); signal.pause()"
    )
    save = "signal.signal(signal.SIGTERM, lambda *_: time.sleep(0.5) or sys.exit(print('saved'))); hang_here()"
    command = ["sh", "-c", f'{AWAIT_SERVER}; exec "$@"', "sh", *lockstep(rank=0, step=3, fault=save)]
    launcher = user.start("launch", "-n", 1, "-s", 1, *flags, *command)
    read_until(launcher.stdout, "hanging")
    launcher.terminate()
    assert finish(launcher).stdout == "[localhost rank 0] saved\n[localhost server 0] ended\n"
