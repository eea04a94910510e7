"""What a healthy local job promises."""

import asyncio
import json
import os
import pty
import subprocess
import sys
from importlib.metadata import version
from types import SimpleNamespace

import pytest

from paceline.launch import agent_group, channel
from paceline.launch.agent import environment, main, protocol
from paceline.launch.hosts import Host
from paceline.launch.launcher import LocalLauncher
from paceline.launch.spec import HostSetup
from paceline.runtime import sitehook
from tests.launch.runs import by_rank, lockstep, read_until, wait_until


def test_each_worker_gets_its_place_and_a_share_of_the_cores(user):
    names = "$RANK $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE $MASTER_ADDR $PACELINE_SERVERS $OMP_NUM_THREADS"
    result = user.run("launch", "-n", 2, "-s", 0, "--p3", "sh", "-c", f"echo {names}")
    threads = max(1, len(os.sched_getaffinity(0)) // 2)
    assert result.returncode == 0
    assert by_rank(result.stdout) == {rank: [f"{rank} 2 {rank} 2 127.0.0.1 0 {threads}"] for rank in (0, 1)}


def test_a_finished_job_leaves_no_process(user):
    result = user.run("launch", "-n", 3, *lockstep())
    assert by_rank(result.stdout) == {rank: ["finished"] for rank in range(3)}
    assert user.processes() == {}


BUSY_GLOO_THREAD = """
import sys, threading, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.Linear(1, 1)
exec(sys.argv[1])
called = threading.Event()

def compute(_future):
    called.set()
    end = time.monotonic() + 1
    while threading.current_thread() is not threading.main_thread() and time.monotonic() < end:
        torch.ones(300, 300).matrix_exp() if sys.argv[2] == "computing" else time.sleep(0.002)

time.sleep(0.3 * dist.get_rank())  # Rank 0's callback then runs on a thread of Gloo's.
dist.barrier(async_op=True).get_future().then(compute)
called.wait()
"""


@pytest.mark.skipif(version("torch").startswith(("2.9.", "2.10.")), reason="it does not name Gloo's threads")
@pytest.mark.parametrize("launcher", ["paceline", "torchrun"])
@pytest.mark.parametrize("work", ["computing", "waiting briefly"])
def test_a_thread_of_gloos_that_is_still_at_work_does_not_abort_a_finished_worker(user, launcher, work):
    (user.folder / "busy.py").write_text(BUSY_GLOO_THREAD)
    if launcher == "paceline":
        result = user.run("launch", "-n", 2, "python", "busy.py", "", work)
    else:
        user.program = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        parallelize = "import paceline; paceline.parallelize(model, torch.optim.SGD(model.parameters()))"
        result = user.run("--nproc-per-node=2", "busy.py", parallelize, work)
    assert result.returncode == 0, result.stderr


def test_output_is_labelled_in_whole_lines_and_logged_for_each_worker(user):
    program = r"""
import os
for _ in range(300):
    for _ in range(10):
        os.write(1, os.environ["RANK"].encode())
    os.write(1, b"\n")
os.write(2, b"[bold]\xff :smile: no newline")
"""
    result = user.run("launch", "-n", 2, "python", "-c", program)
    assert by_rank(result.stdout) == {rank: [str(rank) * 10] * 300 for rank in (0, 1)}
    assert "[localhost rank 1] [bold]\udcff :smile: no newline\n" in result.stderr
    assert (user.jobs / "1/rank-1-of-2.log").read_bytes() == b"1111111111\n" * 300 + b"[bold]\xff :smile: no newline"


def test_a_traceback_that_the_worker_survives_is_shown_while_it_runs(user):
    program = "import traceback, time\ntry: 1 / 0\nexcept Exception: traceback.print_exc()\ntime.sleep(300)"
    launcher = user.start("launch", "-n", 1, "python", "-c", program)
    assert read_until(launcher.stderr, "Error") == "[localhost rank 0] ZeroDivisionError: division by zero\n"
    assert launcher.poll() is None


def test_the_secret_is_in_no_command_line_and_no_log(user):
    script = 'echo $PACELINE_SECRET > secret; echo "it is $PACELINE_SECRET"; sleep 300'
    launcher = user.start("launch", "-n", 1, "sh", "-c", script)
    assert read_until(launcher.stdout, "it is").endswith("it is <secret>\n")
    secret = (user.folder / "secret").read_text().strip()
    assert len(secret) == 64
    assert not any(secret in command for command in user.processes().values())
    assert not any(secret in file.read_text() for file in (user.jobs / "1").iterdir())


def test_the_users_own_sitecustomize_still_runs(user):
    (user.folder / "site").mkdir()
    (user.folder / "site/sitecustomize.py").write_text("answer = 42")
    program = "import sitecustomize; print(sitecustomize.answer)"
    result = user.run("launch", "-n", 1, "--env", f"PYTHONPATH={user.folder}/site", "python", "-c", program)
    assert by_rank(result.stdout) == {0: ["42"]}


def test_a_terminal_shows_progress_with_speed_and_time_left(user):
    program = """
import itertools, time
from paceline import telemetry
for done in itertools.count():
    telemetry.report_progress(done, 10_000, 1234.0)
    time.sleep(0.05)
"""
    terminal, device = pty.openpty()
    user.variables["TERM"] = "xterm"
    user.start("launch", "-n", 1, "python", "-c", program, stdout=device, stderr=device)
    os.close(device)
    seen = b""
    with os.fdopen(terminal, "rb", buffering=0) as screen:
        while b" left" not in seen:
            seen += screen.read(4096)
    assert b"/10000  1,234 samples/s  0:" in seen


@pytest.mark.slow
def test_a_flood_of_output_and_a_stalled_terminal_do_not_hold_the_job_up(user):
    launcher = user.start("launch", "-n", 1, "sh", "-c", f"yes {'x' * 999} | head -n 100000")
    wait_until(lambda: "done" in user.run("jobs").stdout, 90)
    assert launcher.poll() is None
    assert sum(line == f"[localhost rank 0] {'x' * 999}\n" for line in launcher.stdout) == 100_000
    assert launcher.wait() == 0


def test_a_launcher_whose_terminal_is_stalled_can_be_stopped(user):
    launcher = user.start("launch", "-n", 1, "sh", "-c", "seq 100000; touch printed; sleep 300")
    wait_until((user.folder / "printed").exists)
    launcher.terminate()
    assert launcher.wait(10) == 1
    assert user.processes() == {}


def test_closing_the_output_ends_the_job(user):
    launcher = user.start("launch", "-n", 1, "sh", "-c", "while sleep 0.1; do echo more; done")
    read_until(launcher.stdout, "more")
    launcher.stdout.close()
    assert launcher.wait(10) == 1
    assert user.processes() == {}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-n 1 -s 1 --env-server PACELINE_SERVER_RANK:3", "sets PACELINE_SERVER_RANK itself"),
        ("-n 2 --min-workers 1", "Add --max-restarts"),
        ("-n 2 --min-workers 3 --max-restarts 1", "more than the job's 2"),
        ("-n 1 --launcher pbs", "--launcher must be one of local, ssh,"),
        ("-n 1 --launcher ssh", "needs hosts"),
        ("--launcher local -H hosts", "--launcher local does not take -H"),
        ("-H nowhere", "cannot read nowhere"),
        ("-H hosts -n 3", "more workers than the 2 slots"),
        ("", "how many workers"),
        ("-n 1 --env NOT_SET_ANYWHERE", "NOT_SET_ANYWHERE is not set"),
        ("-n 1 --env RANK=3", "sets RANK itself"),
        ("-n 1 --stall-timeout nan", "must be a number of seconds"),
        ("-n 1 --compression int8", "--compression is an option of --replace-ddp. Add that"),
        ("-n 1 --update-in-backward", "--update-in-backward is an option of --replace-ddp"),
        ("-n 1 --replace-ddp --compression lowrank --compression-ratio 0", "must be a number from 16 to 1000"),
        ("-n 1 --replace-ddp --compression zip", "--compression must be one of none, "),
        ("-n 1 --interface nope0", "no interface 'nope0'"),
        ("-n 2 no-such-program", "cannot find the program 'no-such-program'"),
        ("-n 2 train.py", "Run it as `python train.py`"),
    ],
)
def test_bad_usage_gets_one_message_and_status_2(user, flags, message):
    (user.folder / "hosts").write_text("127.0.0.1:1 slots=2")
    result = user.run("launch", *flags.split(), "true")
    assert result.returncode == 2
    assert result.stderr.count("paceline: error: ") == result.stderr.count(message) == 1


def test_help_imports_none_of_the_machinery():
    program = "import sys, json, paceline.cli; print(json.dumps(list(sys.modules)))"
    modules = json.loads(subprocess.check_output([sys.executable, "-c", program]))
    assert not {"torch", "asyncio", "paceline.launch"} & set(modules)


class TestFanOut:
    @staticmethod
    def parent(*command):
        return ["-c", f"import sys, paceline.launch as c; sys.exit(c.fan_out({list(command)!r}, 2))"]

    PLACE = ("sh", "-c", "echo $RANK $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE $MASTER_PORT")

    def test_the_parts_of_launched_workers_are_ranks_of_one_job(self, user):
        result = user.run("launch", "-n", 2, "python", *self.parent(*self.PLACE))
        port = result.stdout.split()[-1]
        assert result.returncode == 0
        assert by_rank(result.stdout) == {rank: [f"{rank} 4 {rank} 4 {port}"] for rank in range(4)}

    def test_a_script_can_fan_out_twice(self, user):
        result = user.run("launch", "-n", 1, "sh", "-c", '"$@" && "$@"', "sh", "python", *self.parent("echo", "ran"))
        assert by_rank(result.stdout) == {0: ["ran", "ran"], 1: ["ran", "ran"]}

    def test_the_parts_of_another_launchers_worker_stay_in_its_job(self, user):
        user.program = [sys.executable]
        user.variables |= {"RANK": "2", "WORLD_SIZE": "3", "LOCAL_RANK": "0", "MASTER_PORT": "1234"}
        assert by_rank(user.run(*self.parent(*self.PLACE)).stdout) == {4: ["4 6 0 2 1234"], 5: ["5 6 1 2 1234"]}

    def test_the_parts_keep_the_servers_and_the_secret_of_another_launchers_job(self, user):
        user.program = [sys.executable]
        user.variables |= {"PACELINE_SERVERS": "3", "PACELINE_SECRET": "sesame"}
        result = user.run(*self.parent("sh", "-c", "echo $PACELINE_SERVERS ${#PACELINE_SECRET} $PACELINE_SECRET"))
        assert by_rank(result.stdout) == {0: ["3 6 <secret>"], 1: ["3 6 <secret>"]}

    @pytest.mark.parametrize("launcher", [[], ["-m", "paceline", "launch", "-n", "2", "python"]])
    def test_a_failed_part_is_blamed_once_and_nothing_is_left(self, user, launcher):
        user.program = [sys.executable, *launcher]
        result = user.run(*self.parent(*lockstep(rank=1, step=3, fault="sys.exit(9)")))
        assert result.returncode == 9
        assert result.stderr.count("rank 1 on localhost failed with status 9 after step 3") == 1
        assert "Connection closed" not in result.stderr
        assert user.processes() == {}


def test_a_scheduler_has_longer_to_start_an_agent_than_other_transports(monkeypatch):
    async def errors(is_scheduled):
        transport = LocalLauncher()
        transport.is_scheduled = is_scheduled
        async with agent_group.AgentGroup.connect(transport, HostSetup(), [Host("localhost")]) as connected:
            return [error.what for error in connected.errors]

    monkeypatch.setattr(agent_group, "START_SECONDS", 0.001)
    assert asyncio.run(errors(is_scheduled=False)) == ["cannot start the agent (no answer in 0.001 s)"]
    assert asyncio.run(errors(is_scheduled=True)) == []


def test_every_module_that_is_sent_to_a_host_has_the_syntax_of_python_3_8(tmp_path):
    sources = channel._collect_sources(main.__name__, {}) | sitehook.files()
    assert "paceline.runtime.ranks" in sources
    for name, source in sources.items():
        (tmp_path / f"{name}.py").write_text(source)
    check = [sys.executable, "-m", "ruff", "check", "--isolated", "--target-version=py38", "--select=E9", tmp_path]
    result = subprocess.run([*check, "--no-cache"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_prepare_finds_a_working_newer_python_beside_an_old_python3(monkeypatch, tmp_path):
    monkeypatch.setattr(environment, "sys", SimpleNamespace(version_info=(3, 10), version="3.10.12"))
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "python3.11").symlink_to("/bin/false")
    with pytest.raises(protocol.AgentError, match=r"needs 3\.11 or newer"):
        environment._find_new_python()
    (tmp_path / "python3.12").symlink_to(sys.executable)
    assert environment._find_new_python() == str(tmp_path / "python3.12")
