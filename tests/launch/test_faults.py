"""Whatever goes wrong in a job, the last screen names the cause once, and no process is left."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import paceline
from paceline.runtime import sitehook
from tests.launch.runs import finish, lockstep, parent_of, read_until, wait_until

HANG_ON_THE_WAY_OUT = "import threading; threading.Thread(target=hang_here).start(); raise KeyError('shelf')"
CLOSE_FIRST = "[peer.close() for peer in list(peers)]; time.sleep(1.5); raise KeyError('shelf')"

JOIN = """
import threading, time
start = threading.Event()
def show_life():
    while not start.wait(0.2):
        print("importing")
threading.Thread(target=show_life).start()
import os, torch, torch.distributed as dist
rank, size, value = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), torch.zeros(1)
for name in "first", "second":
    if dist.is_initialized():
        dist.destroy_process_group()
    dist.init_process_group("gloo", store=dist.FileStore(name, size), rank=rank, world_size=size)
dist.barrier()
start.set()
assert [thread.name for thread in threading.enumerate()].count("paceline-sitehook") == 1
def repeat(action):
    for _ in range(25):  # For longer than the stall timeout.
        action()
        time.sleep(0.2)
"""
SUBGROUPS = """
pair = dist.new_group([0, 1])
repeat(lambda: rank < 2 and dist.all_reduce(value, group=pair))
repeat(lambda: rank < 2 and (dist.send, dist.recv)[rank](value, 1 - rank))
"""
PRINT_THEN_HANG = """
repeat(lambda: rank or print("alone"))
print("healthy so far")
while rank == 1:
    print("retrying")
    time.sleep(0.2)
"""


@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [
        ("raise KeyError('shelf')", 1, ["KeyError: 'shelf'", "failed with status 1 after step 3"]),
        (HANG_ON_THE_WAY_OUT, 1, ["KeyError: 'shelf'"]),
        (CLOSE_FIRST, 1, ["KeyError: 'shelf'"]),
        ("bytearray(1 << 60)", 1, ["MemoryError"]),
        ("sys.exit(7)", 7, ["failed with status 7"]),
        ("die_of('SIGKILL')", 137, ["was killed by SIGKILL after step 3"]),
        ("die_of('SIGSEGV')", 139, ["was killed by SIGSEGV", "in die_of"]),
        ("sys.exit(0)", 1, ["exited after step 3", "Steps taken: 3 on rank 2; 4 on ranks 0, 1."]),
    ],
)
def test_the_worker_that_failed_is_blamed_and_not_those_that_lost_it(user, fault, status, words):
    result = user.run("launch", "-n", 3, *lockstep(rank=2, step=3, fault=fault))
    assert result.returncode == status
    assert result.stderr.splitlines()[-1].startswith("paceline: error: rank 2 on localhost ")
    assert [result.stderr.count(phrase) for phrase in words] == [1] * len(words)
    assert "Connection closed" not in result.stderr
    assert user.processes() == {}


def test_a_message_that_every_worker_ends_with_is_read_once(user):
    script = "echo 'paceline: error: train.rec is empty. Pack it again.' >&2; sleep 3; exit 2"  # torch is slow to exit
    result = user.run("launch", "-n", 4, "sh", "-c", script)
    assert result.returncode == 2
    assert result.stderr.count("train.rec is empty. Pack it again.") == result.stderr.count("paceline: error:") == 1


@pytest.mark.parametrize(
    "ending",
    ["raise error", "raise KeyError from error", "process.fail_exit(error)", "cli._fail(error)"],
)
@pytest.mark.slow
def test_a_lost_peer_is_known_by_its_class_whatever_the_message_says(user, ending):
    script = f"""
import os, sys, time
from paceline import cli, errors
from paceline.runtime import process
class Reworded(errors.PeerLostError): pass
if os.environ["RANK"] == "0":
    open("failing", "w").close()
    try:
        raise Reworded("any words")
    except Reworded as error:
        {ending}
while not os.path.exists("failing"):
    time.sleep(0.05)
time.sleep(1)
sys.exit(7)
"""
    result = user.run("launch", "-n", 2, "python", "-c", script)
    assert result.returncode == 7
    assert "any words" not in result.stderr


def test_a_rank_in_code_that_is_declared_to_communicate_is_not_blamed_for_a_stall(user):
    script = """
import os, time
from paceline.runtime import sitehook
sitehook.declare_communication_code("/caf\\xe9/comm")
file = "/caf\\xe9/comm/wait.py" if os.environ["RANK"] == "0" else "/caf\\xe9/common.py"
print("ready")
exec(compile("time.sleep(300)", file, "exec"))
"""
    result = user.run("launch", "-n", 2, "--stall-timeout", 4, "python", "-c", script)
    assert "The others are waiting for rank 1 on localhost." in result.stderr


def test_a_connection_error_with_no_other_cause_is_reported_itself(user):
    user.shorten("blame", "CAUSE_WAIT_SECONDS", 0.5)
    result = user.run("launch", "-n", 1, "python", "-c", "raise OSError('Connection reset by peer')")
    assert result.returncode == 1
    assert result.stderr.count("OSError: Connection reset by peer") == 1


@pytest.mark.slow
def test_a_hang_brings_a_warning_and_then_the_end_with_the_rank_its_step_and_its_stack(user):
    user.shorten("supervisor", "STALL_WARNING_SECONDS", 2)
    result = user.run("launch", "-n", 3, "--stall-timeout", 4, *lockstep(rank=1, step=3, fault="hang_here()"))
    warning, end = result.stderr.rpartition("paceline: warning: ")[2].split("paceline: error: ")
    assert result.returncode == 1
    for report in warning, end:
        assert "The others are waiting for rank 1 on localhost after step 3." in report
        assert "in hang_here" in report
    assert user.processes() == {}


def test_a_frozen_worker_is_named_with_its_stack_even_when_it_is_not_behind(user):
    fault = "telemetry.count_step(); die_of('SIGSTOP')"
    result = user.run("launch", "-n", 3, "--stall-timeout", 3, *lockstep(rank=1, step=3, fault=fault))
    assert result.returncode == 1
    assert "waiting for rank 1 on localhost after step 4. Rank 1 is frozen" in result.stderr
    assert "in die_of" in result.stderr
    assert user.processes() == {}


@pytest.mark.parametrize(
    ("workers", "work", "wait"),
    [(3, SUBGROUPS, "dist.barrier()"), (2, "", "dist.barrier(async_op=True).wait()")],
    ids=["subgroups", "a wait that no stack shows"],
)
@pytest.mark.slow
def test_work_in_any_group_or_alone_is_progress_but_output_while_a_rank_waits_is_not(user, workers, work, wait):
    script = JOIN + work + PRINT_THEN_HANG + wait
    result = user.run("launch", "-n", workers, "--stall-timeout", 3, "python", "-c", script)
    assert result.stdout.count("healthy so far") == workers, result.stderr
    assert "no progress for 3 s. The others are waiting for rank 1 on localhost." in result.stderr


@pytest.mark.slow
def test_a_job_that_prints_is_not_ended_for_seeming_to_wait_at_its_warning_and_at_its_timeout(user):
    script = """
import os, pathlib, time
pathlib.Path(os.environ["PACELINE_WORKER_FOLDER"], "collectives").write_text("1")
def work(seconds):
    for _ in range(5 * seconds):
        print("working")
        time.sleep(0.2)
wait = eval(compile("lambda seconds: time.sleep(seconds)", "/torch/distributed/wait.py", "eval"))
wait(3); work(3); wait(4)
"""
    user.shorten("supervisor", "STALL_WARNING_SECONDS", 1)
    result = user.run("launch", "-n", 2, "--stall-timeout", 8, "python", "-c", script)
    assert result.returncode == 0, result.stderr
    assert "warning: no progress" in result.stderr


def test_a_job_that_counts_no_steps_lives_as_long_as_it_prints(user):
    script = "for i in $(seq 15); do echo $i; sleep 0.2; done"
    assert user.run("launch", "-n", 1, "--stall-timeout", 2, "sh", "-c", script).returncode == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_signal_to_the_launcher_ends_everything(user, number):
    launcher = user.start("launch", "-n", 2, *lockstep(rank=1, step=3, fault="hang_here()"), start_new_session=True)
    read_until(launcher.stdout, "hanging")
    os.killpg(launcher.pid, number)  # As a terminal sends Ctrl-C.
    result = finish(launcher, 10)
    assert result.returncode != 0
    assert number == signal.SIGKILL or f"stopped by {number.name}" in result.stderr
    assert "Traceback" not in result.stderr
    wait_until(lambda: not user.processes(), 10)


@pytest.mark.slow
def test_a_worker_that_ignores_sigterm_is_killed(user):
    fault = "signal.signal(signal.SIGTERM, signal.SIG_IGN); hang_here()"
    launcher = user.start("launch", "-n", 1, *lockstep(rank=0, step=3, fault=fault))
    read_until(launcher.stdout, "hanging")
    launcher.terminate()
    assert launcher.wait(10) == 1
    assert user.processes() == {}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("target", ["agent", "reaper"])
def test_a_signal_to_either_half_of_an_agent_ends_everything(user, target, number):
    launcher = user.start("launch", "-n", 2, *lockstep(rank=1, step=3, fault="print(os.getppid()); hang_here()"))
    agent = int(launcher.stdout.readline().split()[-1])
    os.kill(agent if target == "agent" else parent_of(agent), number)
    result = finish(launcher, 10)
    assert result.returncode == 1
    assert "paceline: error: localhost: lost this host (its agent" in result.stderr
    wait_until(lambda: not user.processes(), 10)


def test_workers_and_their_children_die_even_if_both_halves_are_killed_at_once(user):
    user.variables["TMPDIR"] = str(user.folder)  # Nobody will be left to remove the agent's files.
    launcher = user.start("launch", "-n", 1, "sh", "-c", "sleep 300 & echo $PPID; wait")
    agent = int(launcher.stdout.readline().split()[-1])
    halves = agent, parent_of(agent)
    for number in signal.SIGSTOP, signal.SIGKILL:
        for pid in halves:
            os.kill(pid, number)
    assert launcher.wait(10) == 1
    wait_until(lambda: not user.processes(), 10)


def test_all_code_that_waits_for_other_ranks_is_declared(tmp_path):
    source = Path(paceline.__file__).parent
    communicates = re.compile(r"^(import|from) (torch\.distributed|zmq|paceline\.(comm|server))\b", re.MULTILINE)
    waits = re.compile(r"(?<!checkpoints)\.(wait|result)\(\)|store\.wait\(|\.(recv\w*|poll)\(")
    texts = {file: file.read_text() for file in source.rglob("*.py")}
    files = [file for file, text in texts.items() if communicates.search(text) and waits.search(text)]
    assert {"comm", "server"} < {file.relative_to(source).parts[0] for file in files}
    names = [".".join(file.relative_to(source.parent).with_suffix("").parts) for file in files]
    program = f"import {', '.join(name.removesuffix('.__init__') for name in names)}"
    variables = os.environ | {sitehook.FOLDER_VARIABLE: str(tmp_path)}
    subprocess.run([sys.executable, "-c", program], env=variables, check=True, timeout=120)
    declared = (tmp_path / sitehook.COMMUNICATION_FILE).read_text().splitlines()
    assert [file for file in files if not any(map(file.is_relative_to, declared))] == []
