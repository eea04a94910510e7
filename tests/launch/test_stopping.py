"""A job that is told to stop gives its workers time to save, but not for ever."""

import os
import signal
import subprocess
import sys

import pytest

from tests.launch.runs import finish, lockstep, parent_of, read_until, wait_until


def on_sigterm(action):
    return lockstep(rank=0, step=3, fault=f"def act(*_): {action}\nsignal.signal(signal.SIGTERM, act); hang_here()")


@pytest.mark.slow
def test_stop_waits_for_a_worker_under_a_wrapper_and_spares_its_loader_meanwhile(user):
    loader = "loader = subprocess.Popen(['sleep', '300'])"
    save = "lambda *_, loader=loader: time.sleep(5) or sys.exit(print('saved; loader:', loader.poll()))"
    worker = lockstep(rank=0, step=3, fault=f"{loader}; signal.signal(signal.SIGTERM, {save}); hang_here()")
    launcher = user.start("launch", "-n", 1, "--max-restarts", 1, "sh", "-c", '"$@"; echo next', "sh", *worker)
    read_until(launcher.stdout, "hanging")
    assert user.run("stop", 1).stdout == "job 1: stopped\n"
    assert finish(launcher).stdout == "[localhost rank 0] saved; loader: None\n"
    assert user.processes() == {}


@pytest.mark.slow
def test_a_worker_gets_the_stop_timeout_and_longer_only_while_it_writes_a_checkpoint(user):
    mark = "os.environ['PACELINE_WORKER_FOLDER'] + '/saving-1'"
    action = f"open({mark}, 'w'); signal.signal(15, signal.SIG_DFL); time.sleep(2); os.remove({mark}); print('saved')"
    launcher = user.start("launch", "-n", 1, "--stop-timeout", 1, *on_sigterm(action))
    read_until(launcher.stdout, "hanging")
    launcher.terminate()
    result = finish(launcher, 20)
    assert result.stdout == "[localhost rank 0] saved\n"
    assert "raise --stop-timeout" in result.stderr
    assert user.processes() == {}


def test_a_second_sigterm_changes_nothing_but_ctrl_c_ends_the_wait(user):
    action = "signal.signal(15, signal.SIG_DFL); print('saving')"
    launcher = user.start("launch", "-n", 1, "--stop-timeout", 300, *on_sigterm(action))
    read_until(launcher.stdout, "hanging")
    launcher.terminate()
    read_until(launcher.stdout, "saving")
    launcher.terminate()
    read_until(launcher.stderr, "waiting for the workers to save")
    launcher.send_signal(signal.SIGINT)
    assert launcher.wait(10) == 1
    wait_until(lambda: not user.processes(), 10)


def test_a_worker_that_fails_to_save_is_heard(user):
    launcher = user.start("launch", "-n", 2, *on_sigterm("raise OSError('disk full')"))
    read_until(launcher.stdout, "hanging")
    launcher.terminate()
    assert finish(launcher).stderr.count("OSError: disk full\n") == 1


# The agent is held up after each signal, as on a busy host. The loop spreads the ids, so that no order of them helps.
STOP_WRAPPERS = """
import os, pathlib, sys, time
from paceline.launch.agent.workers import Workers
wrapper = '''trap 'touch saved-$RANK; exit' TERM; for i in $(seq $RANK); do env true; done
sleep 300 & echo $! > $PACELINE_WORKER_FOLDER/pid; touch ready-$RANK; wait'''
workers = Workers(pathlib.Path.cwd(), {}, lambda message: None)
workers.start(["sh", "-c", wrapper], [[rank, 16, rank, 16] for rank in range(16)], {})
while len(list(pathlib.Path().glob("ready-*"))) < 16:
    time.sleep(0.05)
os.kill = lambda *arguments, kill=os.kill: kill(*arguments) or time.sleep(0.01)
getattr(workers, sys.argv[1])()
while workers.stop_status()["running"]:
    time.sleep(0.05)
"""


@pytest.mark.parametrize("method", ["request_stop", "end"])
def test_a_script_that_would_exit_with_its_child_gets_to_save(tmp_path, method):
    subprocess.run([sys.executable, "-c", STOP_WRAPPERS, method], cwd=tmp_path, check=True, timeout=60)
    assert {path.name for path in tmp_path.glob("saved-*")} == {f"saved-{rank}" for rank in range(16)}


# It takes longer than a failed job's workers get, and prints more than the pipes to an absent launcher hold.
SAVE_SLOWLY = """
import os, signal, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
while not os.path.exists("server"):
    time.sleep(0.05)
print(os.getppid())
signal.sigwait([signal.SIGTERM])
print(("." * 999 + "\\n") * 5000)
time.sleep(5)
os.kill(int(open("server").read()), 0)
open("saved", "w").close()
"""
# Like the real one, it leaves when the workers have.
SERVER = """
import os, time
open("server.new", "w").write(str(os.getpid()))
os.rename("server.new", "server")
while not os.path.exists("saved"):
    time.sleep(0.05)
"""


def start_slow_saver(user, *flags):
    """Return the launcher, and the id of the worker's agent."""
    (user.folder / "mock/paceline").mkdir(parents=True)
    (user.folder / "mock/paceline/__init__.py").write_text(SERVER + "os._exit(0)")
    server = ["-s", 1, "--env-server", f"PYTHONPATH:{user.folder}/mock"]
    launcher = user.start("launch", "-n", 1, *server, *flags, "python", "-c", SAVE_SLOWLY)
    return launcher, int(launcher.stdout.readline().split()[-1])


@pytest.mark.slow
def test_an_agent_that_gets_sigterm_lets_its_workers_save(user):
    launcher, agent = start_slow_saver(user)
    os.kill(parent_of(agent), signal.SIGTERM)
    assert "its agent got SIGTERM" in finish(launcher).stderr
    assert (user.folder / "saved").exists()
    wait_until(lambda: not user.processes(), 10)


def test_past_the_outage_timeout_workers_save_however_long_it_takes_and_another_host_serves(ssh_user, cluster):
    launcher, _ = start_slow_saver(ssh_user, *cluster.flags(), "--outage-timeout", 5, "--stop-timeout", 0)
    launcher.send_signal(signal.SIGSTOP)
    wait_until((ssh_user.folder / "saved").exists, 60)
    launcher.send_signal(signal.SIGCONT)
    result = finish(launcher)
    assert result.returncode == 1
    assert "stopped the job, since the launcher was suspended for" in result.stderr
    assert "lost this host" not in result.stderr
    wait_until(lambda: not ssh_user.processes(), 10)
