"""`--max-restarts` and `--min-workers`, with hosts that really die and disks that go with them."""

import json
import subprocess

import pytest
import torch

from paceline.data.recordio import write_records
from paceline.data.shapes import draw_shapes
from tests.launch import counting_loop, own_loop
from tests.launch.runs import by_rank, finish, lockstep, read_until, wait_until
from tests.support import needs
from tests.support.cluster import ssh_cluster

HISTORY = "echo $(hostname) $WORLD_SIZE $PACELINE_RESTART $PACELINE_FIRST_WORLD_SIZE"


@pytest.fixture
def cluster(tmp_path):
    """A new one for each test, since a crashed host stays down."""
    with ssh_cluster(3, tmp_path / "cluster") as cluster:
        yield cluster


@pytest.fixture
def launch(ssh_user, cluster):
    """Starts a job whose first host is not the launcher's."""
    a, b, c = cluster.hosts
    (ssh_user.folder / "hosts").write_text(f"{b}\n{c}\n{a}\n")
    return lambda *arguments: ssh_user.start("launch", *cluster.flags("hosts"), *arguments)


def next_start(launcher, workers):
    """What each worker prints first."""
    return [line for (line,) in by_rank("".join(launcher.stdout.readline() for _ in range(workers))).values()]


@pytest.mark.parametrize(
    ("ending", "status", "tries"),
    [('[ "$PACELINE_RESTART" ]', 0, 2), ("kill -9 $$", 137, 3), ("exit 2", 2, 1)],
)
def test_a_failed_job_runs_again_as_often_as_allowed_unless_its_usage_is_bad(user, ending, status, tries):
    result = user.run("launch", "-n", 1, "--max-restarts", 2, "sh", "-c", f"{HISTORY}; sleep 300 & {ending}")
    assert result.returncode == status
    assert [line.split()[2:] for line in by_rank(result.stdout)[0]] == [[], ["1", "1"], ["2", "1"]][:tries]
    assert result.stderr.count("paceline: warning: rank 0 on localhost") == tries - 1
    assert user.processes() == {}


def test_an_idle_host_stands_in_and_each_restart_waits_for_enough_hosts(ssh_user, cluster, launch):
    a, b, c = cluster.hosts
    launcher = launch("-n", 2, "--max-restarts", 4, "--outage-timeout", 5, "sh", "-c", f"{HISTORY}; sleep 300")
    assert next_start(launcher, 2) == [f"{b} 2", f"{c} 2"]
    cluster.crash(1)
    assert next_start(launcher, 2) == [f"{c} 2 1 2", f"{a} 2 1 2"]
    cluster.crash(2)
    read_until(launcher.stderr, "restart 3 of 4")  # The second has waited in vain.
    read_until(launcher.stderr, f"waiting up to 5 s for {b}, {c}")
    cluster.boot(1)
    assert next_start(launcher, 2) == [f"{a} 2 2 2", f"{b} 2 2 2"]
    cluster.crash(1)
    result = finish(launcher)
    assert result.returncode == 1
    assert f"leaving out {b}: cannot start the agent" in result.stderr
    assert "have room for 1 worker, and --min-workers is 2" in result.stderr.splitlines()[-1]
    assert ssh_user.processes() == {}


def test_a_short_job_takes_in_a_new_line_of_the_hostfile_once_that_host_has_the_data(ssh_user, cluster, launch):
    a, b, c = cluster.hosts
    (ssh_user.folder / "hosts").write_text(f"{b}\n{c}\n")
    data = cluster.scratch / "train.rec"
    for index in 1, 2:
        subprocess.run(cluster.on(index, "touch", data), check=True)
    launcher = launch("--max-restarts", 1, "--min-workers", 1, "sh", "-c", f"{HISTORY}; sleep 300", data)
    next_start(launcher, 2)
    cluster.crash(1)
    assert next_start(launcher, 1) == [f"{c} 1 1 2"]
    (ssh_user.folder / "hosts").write_text(f"{b}\n{c}\n{a} slot=1\n")
    assert "line 3: expected" in read_until(launcher.stderr, "keeping the hosts that are known")
    (ssh_user.folder / "hosts").write_text(f"{b}\n{c}\n{a}\n")
    assert f"it lacks {data}" in read_until(launcher.stderr, f"{a} answers, but cannot join")
    subprocess.run(cluster.on(0, "touch", data), check=True)
    assert next_start(launcher, 2) == [f"{c} 2 2 2", f"{a} 2 2 2"]
    launcher.terminate()
    assert "restart 2" not in finish(launcher).stderr
    assert ssh_user.processes() == {}


def test_a_rebooted_host_is_taken_back_with_no_step_lost_or_repeated(ssh_user, cluster, launch):
    _, b, c = cluster.hosts
    (ssh_user.folder / "hosts").write_text(f"{b}\n{c}\n")
    launcher = launch("--max-restarts", 1, "--min-workers", 1, *counting_loop.command(cluster, "--save-every", 1000))
    read_until(launcher.stdout, "step 3 on 2 workers")
    cluster.crash(1)
    read_until(launcher.stdout, "step 3 on 1 workers")
    cluster.boot(1)
    steps = [3]
    while "on 2 workers" not in (line := launcher.stdout.readline()):
        steps.append(int(line.split()[4]))
    assert [*steps, int(line.split()[4])] == list(range(3, len(steps) + 4))
    (ssh_user.folder / "finish").touch()
    result = finish(launcher)
    assert result.returncode == 0, result.stderr
    assert f"{b} is ready to join, so the workers save" in result.stderr
    assert counting_loop.ALL_COUNTED in result.stdout
    assert ssh_user.processes() == {}


def test_a_host_that_comes_back_behind_a_firewall_does_not_disturb_the_job(ssh_user, cluster, launch):
    needs.programs("iptables")
    _, b, c = cluster.hosts
    (ssh_user.folder / "hosts").write_text(f"{b}\n{c}\n")
    launcher = launch("--max-restarts", 1, "--min-workers", 1, "sh", "-c", f"{HISTORY}; sleep 300")
    next_start(launcher, 2)
    block = "iptables -A INPUT -p tcp --syn ! --dport 22 -j REJECT"
    subprocess.run(cluster.on(1, *block.split()), check=True)
    cluster.crash(1)
    assert next_start(launcher, 1) == [f"{c} 1 1 2"]
    cluster.boot(1)
    assert f"{c} cannot connect to {b}" in read_until(launcher.stderr, f"{b} answers, but cannot join")
    subprocess.run(cluster.on(1, "iptables", "--flush"), check=True)
    assert next_start(launcher, 2) == [f"{c} 2 2 2", f"{b} 2 2 2"]
    launcher.terminate()
    assert "restart 2" not in finish(launcher).stderr


def test_a_script_that_would_lose_steps_is_not_restarted_for_a_host(ssh_user, cluster, launch):
    _, b, c = cluster.hosts
    (ssh_user.folder / "hosts").write_text(f"{b}\n{c}\n")
    pause = "print('paused')\nwhile not os.path.exists('go'): time.sleep(0.05)"
    launcher = launch("--max-restarts", 1, "--min-workers", 1, *lockstep(rank=0, step=3, fault=pause))
    read_until(launcher.stdout, "paused")
    cluster.crash(1)
    read_until(launcher.stdout, "paused")
    cluster.boot(1)
    assert "save_if_stopped" in read_until(launcher.stderr, "does not handle SIGTERM")
    (ssh_user.folder / "go").touch()
    assert by_rank(finish(launcher).stdout) == {0: ["finished"]}


def test_a_users_loop_survives_its_first_host_and_ends_as_one_process_would(ssh_user, cluster, launch):
    _, b, c = cluster.hosts
    (ssh_user.folder / "hosts").write_text(f"{b}\n{c}\n")
    launcher = launch("--max-restarts", 1, "--min-workers", 1, "python", own_loop.__file__, cluster.scratch / "run")
    read_until(launcher.stdout, "ready for the fault")
    cluster.crash(1)
    result = finish(launcher)
    assert result.returncode == 0, result.stderr
    assert "the number of workers has changed from 2 to 1" in result.stderr
    model, optimizer = own_loop.make_model()
    for step in range(1, own_loop.STEPS + 1):
        own_loop.take_step(model, optimizer, step)
    outcome = json.loads(result.stdout.removeprefix(f"[{c} rank 0] "))
    assert outcome["resumed"] == 4
    torch.testing.assert_close(torch.tensor(outcome["weight"]), model.weight.detach())


def test_the_recipe_survives_a_power_cut_on_its_first_host_and_saves_when_stopped(ssh_user, cluster, launch):
    _, b, c = cluster.hosts
    (ssh_user.folder / "hosts").write_text(f"{b}\n{c}\n")
    write_records(ssh_user.folder / "train.rec", draw_shapes(24, seed=0))
    out = cluster.scratch / "run"
    flags = "--data-train train.rec --network resnet8 --image-shape 3,8,8 --data-nthreads 0 --disp-batches 1"
    flags += f" --batch-size 4 --num-epochs 10000 --checkpoint-steps 2 --out {out}"
    restarts = "--max-restarts", 1, "--min-workers", 1, "--outage-timeout", 5
    launcher = launch(*restarts, "paceline", "train", "classify", *flags.split())

    def on_survivor(*command):
        return subprocess.run(cluster.on(2, *command), capture_output=True, text=True).stdout

    def newest_step():
        names = on_survivor("ls", out / "checkpoints").split()
        return max((int(name.split("-")[1]) for name in names), default=0)

    wait_until(lambda: newest_step() >= 4, 90)
    cluster.cut(1)
    cluster.crash(1)
    read_until(launcher.stderr, "restart 1 of 1")
    saved = newest_step()
    wait_until(lambda: newest_step() >= saved + 4, 90)
    launcher.terminate()
    assert f"leaving out {b}" in launcher.stderr.read()
    events = [json.loads(line) for line in on_survivor("cat", out / "metrics.jsonl").splitlines()]
    # An epoch still takes three steps, so the global batch is still 8.
    expected = [((step - 1) // 3, step) for step in range(1, newest_step() + 1)]
    assert [(event["epoch"], event["step"]) for event in events if event["event"] == "train"] == expected
    launcher.wait(10)
    assert ssh_user.processes() == {}
