"""A silent host or launcher is named, and costs the job nothing until `--outage-timeout`."""

import os
import signal
import time

import pytest

from tests.launch import counting_loop
from tests.launch.runs import by_rank, finish, lockstep, parent_of, read_until, wait_until

# More than the pipes to an absent launcher hold, in lines that show any loss or repetition.
PRINT_WHEN_TOLD = """
import os, time
print("ready")
while not os.path.exists("go"):
    time.sleep(0.05)
for number in range(3000):
    print(number, "." * 999)
open(f"printed{os.environ['RANK']}", "w").close()
while not os.path.exists("finish"):
    time.sleep(0.05)
"""
PRINTED = [f"{number} {'.' * 999}" for number in range(3000)]
HANG = lockstep(rank=1, step=3, fault="hang_here()")


def elsewhere(ssh_user, cluster):
    """Flags for a job on the two hosts that the launcher is not on."""
    (ssh_user.folder / "hosts").write_text("\n".join(cluster.hosts[1:]))
    return cluster.flags("hosts")


def start_printers(user, workers, *flags):
    launcher = user.start("launch", "-n", workers, *flags, "python", "-c", PRINT_WHEN_TOLD)
    for _ in range(workers):
        read_until(launcher.stdout, "ready")
    return launcher


def print_meanwhile(user, workers):
    (user.folder / "go").touch()
    wait_until(lambda: all((user.folder / f"printed{rank}").exists() for rank in range(workers)))


def logged_lines(user, rank):
    (log,) = user.jobs.glob(f"1/rank-{rank}-of-*.log")
    return log.read_text().splitlines()[1:]


def ssh_clients(cluster):
    return [pid for pid, command in cluster.processes().items() if command.startswith("ssh ")]


def test_training_with_a_server_goes_on_after_its_host_was_unplugged(ssh_user, cluster):
    _, b, c = cluster.hosts
    flags = [*cluster.flags(), "-n", 2, "-s", 1, "--stall-timeout", 20, "--max-restarts", 1]
    launcher = ssh_user.start("launch", *flags, *counting_loop.command(cluster, "--hold", 5))
    read_until(launcher.stdout, "step 5 ")
    cluster.cut(2)
    for name in "finish", "go":
        (ssh_user.folder / name).touch()
    assert f"warning: {c} has been silent for 10 s. Waiting up to 300 s." in read_until(launcher.stderr, "silent")
    time.sleep(12)  # Past the time for which workers and servers wait for each other without a launcher.
    cluster.mend(2)
    result = finish(launcher)
    assert result.returncode == 0, result.stderr
    assert f"in contact with {c} again" in result.stderr
    assert b not in result.stderr and "restart" not in result.stderr
    assert f"{counting_loop.ALL_COUNTED}: 1 epochs, 20 steps" in result.stdout
    assert ssh_user.processes() == {}


def test_past_the_timeout_the_job_ends_and_the_unplugged_host_cleans_itself(ssh_user, cluster):
    launcher = ssh_user.start("launch", *cluster.flags(), "--outage-timeout", 5, *HANG)
    read_until(launcher.stdout, "hanging")
    cluster.cut(2)
    result = finish(launcher, 30)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith(f"paceline: error: {cluster.hosts[2]}: lost this host (silent")
    wait_until(lambda: not ssh_user.processes(), 10)


def test_a_dropped_vpn_loses_no_output_though_every_connection_must_be_made_again(ssh_user, cluster):
    launcher = start_printers(ssh_user, 2, *elsewhere(ssh_user, cluster))
    clients = ssh_clients(cluster)
    cluster.cut(0)
    print_meanwhile(ssh_user, 2)
    warning = read_until(launcher.stderr, "warning")
    assert f"{cluster.hosts[0]}, where the launcher runs, has lost contact with" in warning
    for pid in clients:
        os.kill(pid, signal.SIGKILL)
    cluster.mend(0)
    (ssh_user.folder / "finish").touch()
    result = finish(launcher)
    assert result.returncode == 0, result.stderr
    assert [logged_lines(ssh_user, rank) for rank in range(2)] == [PRINTED] * 2
    wait_until(lambda: not ssh_user.processes(), 10)


@pytest.mark.slow
def test_a_suspended_launcher_holds_up_no_worker_and_blames_no_host(user):
    launcher = start_printers(user, 1, "--stall-timeout", 4)
    launcher.send_signal(signal.SIGSTOP)
    print_meanwhile(user, 1)
    time.sleep(3)
    launcher.send_signal(signal.SIGCONT)
    (user.folder / "finish").touch()
    result = finish(launcher)
    assert (result.returncode, "warning" in result.stderr) == (0, False), result.stderr
    assert logged_lines(user, 0) == PRINTED


def test_a_host_that_rebooted_during_an_outage_ends_the_wait(ssh_user, cluster):
    launcher = ssh_user.start("launch", *cluster.flags(), "sh", "-c", "echo ready; exec sleep 300")
    for _ in range(3):
        read_until(launcher.stdout, "ready")
    cluster.cut(2)
    cluster.crash(2)
    time.sleep(4)
    cluster.boot(2)
    cluster.mend(2)
    result = finish(launcher, 30)
    assert result.stderr.splitlines()[-1].startswith(f"paceline: error: {cluster.hosts[2]}: lost this host")
    assert ssh_user.processes() == {}


@pytest.mark.parametrize("error", ["KeyError('shelf')", "OSError('Connection reset by peer')"])
def test_a_worker_that_fails_during_an_outage_ends_the_job_without_the_wait(ssh_user, cluster, error):
    fault = f"print('waiting')\nwhile not os.path.exists('go'): time.sleep(0.05)\nraise {error}"
    launcher = ssh_user.start(
        "launch", *cluster.flags(), "--outage-timeout", 12, *lockstep(rank=1, step=3, fault=fault)
    )
    read_until(launcher.stdout, "waiting")
    cluster.cut(2)
    (ssh_user.folder / "go").touch()
    cause = "rank 1 on" if "shelf" in error else f"{cluster.hosts[2]}: lost this host"
    error = finish(launcher, 30).stderr.splitlines()[-1]
    assert error.startswith(f"paceline: error: {cause}") and "--outage-timeout" not in error
    cluster.mend(2)
    wait_until(lambda: not ssh_user.processes(), 30)


def test_a_restart_ends_what_the_last_start_left_on_a_host_that_was_silent(ssh_user, cluster):
    script = 'echo "$PACELINE_RESTART" $$; [ $RANK$PACELINE_RESTART = 0 ] || exec sleep 300; '
    script += "until [ -e go ]; do sleep 0.1; done; false"
    launcher = ssh_user.start("launch", *elsewhere(ssh_user, cluster), "--max-restarts", 1, "sh", "-c", script)
    earlier = int(by_rank(launcher.stdout.readline() + launcher.stdout.readline())[1][0])
    # Only the connection that exists goes silent, for good, so the agent never learns that the job has ended.
    sshd = parent_of(parent_of(parent_of(earlier)))
    os.kill(sshd, signal.SIGSTOP)
    (ssh_user.folder / "go").touch()
    try:
        read_until(launcher.stdout, "rank 1] 1")
        assert earlier not in ssh_user.processes()
    finally:
        os.kill(sshd, signal.SIGKILL)
    launcher.terminate()
    finish(launcher)


@pytest.mark.slow
def test_a_frozen_server_or_worker_is_named_long_before_the_job_counts_as_stalled(user):
    user.shorten("outages", "WARNING_SECONDS", 1)
    launcher = user.start("launch", "-n", 2, *lockstep(rank=1, step=3, fault="die_of('SIGSTOP')"))
    assert "rank 1 on localhost is frozen after step 3" in read_until(launcher.stderr, "warning")


@pytest.mark.parametrize("seconds", ["-1", "nan", "inf"])
def test_an_outage_timeout_that_is_no_time_is_refused(command, seconds):
    status, said = command("launch", "-n", 1, "--outage-timeout", seconds, "true")
    assert (status, "--outage-timeout must be from 0 to 86,400 seconds" in said) == (2, True)
