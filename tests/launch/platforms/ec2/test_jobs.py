"""Whole jobs, from the first test host, with a real sshd on each of the others as an instance."""

import asyncio
import json
import os
import re
import shutil
import signal
import subprocess
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path
from unittest.mock import Mock

import pytest
from botocore.credentials import RefreshableCredentials

from paceline.checkpoint.folder import Folder
from paceline.data.recordio import write_records
from paceline.data.shapes import draw_shapes
from paceline.launch import agent_group
from paceline.launch.blame import Output
from paceline.launch.platforms import ec2
from paceline.launch.platforms.ec2 import results
from tests.launch.platforms.ec2.cloud import SECRET_KEY, serve
from tests.launch.platforms.ec2.instances import ADDRESSES, Instances, on_the_network_of
from tests.launch.runs import LOCKSTEP, by_rank, wait_until
from tests.support.cluster import ssh_cluster
from tests.support.images import make_tree

pytestmark = pytest.mark.platform

SSH = ["--yes", "--ssh-command", "ssh -F /dev/null"]
IMAGE = [*SSH, "--image", "example/paceline:1"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ssh_cluster(1 + len(ADDRESSES), tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def served(cluster):
    with ExitStack() as stack:
        with on_the_network_of(cluster.hosts[0]):
            cloud = stack.enter_context(serve(ADDRESSES))
        yield cloud


@pytest.fixture(scope="module")
def instances(cluster):
    return Instances(cluster)


@pytest.fixture(autouse=True)
def leaves_nothing(cluster, cloud, instances, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)  # It would be forwarded, and hide the instances' packages.
    instances.wipe()
    cloud.after = instances.boot
    with on_the_network_of(cluster.hosts[0]):
        yield
    assert cloud.resources() == []


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def states(cloud):
    return [instance.state for instance in cloud.instances()]


def test_classify_trains_with_a_server_in_a_prepared_environment_and_its_results_come_back(launch, user, monkeypatch):
    monkeypatch.setattr(agent_group, "environment_spec", recipe := Mock(wraps=agent_group.environment_spec))
    (user.folder / ".gitignore").write_text("*.rec\n*.idx\nout\n")
    write_records(user.folder / "train.rec", draw_shapes(26, seed=0))
    flags = "--data-train train.rec --data-val train.rec --network resnet8 --image-shape 3,8,8 --data-nthreads 0"
    command = f"paceline train classify {flags} --batch-size 4 --num-epochs 1 --out out".split()
    result = launch(*SSH, "-s", 1, command=command)
    assert result.status == 0, result.stderr
    assert "2 workers and 1 server on 3 hosts" in result.stderr
    assert "warning" not in result.stderr.lower()
    recipe.assert_called_once_with("paceline[all]\n")
    last = json.loads((user.folder / "out/metrics.jsonl").read_text().splitlines()[-1])
    assert (last["event"], last["examples"]) == ("validation", 26)
    assert (user.folder / "out/model.safetensors").stat().st_size > 1000
    assert list(user.folder.glob("out/checkpoints/step-*"))


def test_a_workers_exception_in_an_image_is_reported_with_its_status(launch, user, instances, cluster):
    shutil.copy(LOCKSTEP, user.folder)
    fault = "open('evidence', 'w').write(str(os.environ)); raise ValueError('no such label')"
    command = ["sh", "-c", '"$@" || exit $((RANK == 2 ? 7 : 1))', "sh", "python", "lockstep.py", 9, 2, 3, fault]
    shape = ["--instance-type", "g4dn.12xlarge", "--server-instance-type", "c5.large", "--workers-per-host", 2]
    result = launch(*IMAGE, *shape, "-n", 3, command=command)
    assert result.status == 7, result.stderr
    assert f"rank 2 on ubuntu@{ADDRESSES[1]} failed with status 7" in result.stderr
    assert result.stderr.count("ValueError: no such label") == 1
    variables = (user.folder / "evidence").read_text()
    assert "'RANK': '2'" in variables
    assert SECRET_KEY not in variables
    pull, *_, run = re.findall("^(?:pull|run) .*", instances.docker_log.read_text(), re.MULTILINE)
    assert instances.docker_log.read_text().count("cuda.init()") == 2
    folder = cluster.scratch / "paceline-job"
    assert pull == "pull --quiet example/paceline:1"
    assert {"--network=host", "--gpus=all", f"--volume={folder}:{folder}", "example/paceline:1"} < set(run.split())
    assert "--rm" not in run.split()


def test_fetching_takes_only_what_the_job_wrote_and_destroys_nothing(launch, user, cluster, instances, tmp_path):
    instances.chatter.write_text("Welcome, says .bashrc")
    awkward = "a 'b' $c\né"
    make_tree(user.folder, dict.fromkeys(["edited", "deleted", "changed", "ignored"], b"before"))
    (user.folder / ".gitignore").write_text("ignored\nlinked\n")
    (tmp_path / "large disk").mkdir()
    (user.folder / "linked").symlink_to(tmp_path / "large disk")
    script = """
    for name in both "$1" changed ignored; do echo $RANK > "$name"; done; mkdir -p by/rank linked
    echo $RANK > by/rank/$RANK; echo $RANK > .lock
    echo same > same; echo $RANK > linked/$RANK; ln -s same near; ln -s /etc far
    echo "by the user" > "$2/edited"; rm -f "$2/deleted"; pwd"""
    command = ["sh", "-c", script, "sh", awkward, user.folder]
    result = launch(*IMAGE, "--sync-dst-dir", "~/my 'job'", command=command)
    assert result.status == 0, result.stderr
    assert by_rank(result.stdout)[1] == [str(cluster.scratch / "my 'job'")]
    expected = dict.fromkeys(["both", awkward, "changed", "ignored", "by/rank/0"], "0\n")
    expected |= {"by/rank/1": "1\n", "edited": "by the user\n", "same": "same\n", "near": "same\n"}
    assert contents(user.folder) == expected | {".gitignore": "ignored\nlinked\n"}
    assert contents(tmp_path / "large disk") == {"0": "0\n", "1": "1\n"}
    assert contents(user.jobs / "1/replaced") == {"changed": "before", "ignored": "before"}
    assert contents(user.jobs / "1/by-host") == {
        f"rank-1/{name}": "1\n" for name in ["both", awkward, "changed", "ignored"]
    }
    assert (user.jobs / "1/by-host/rank-0/far").readlink() == Path("/etc")
    assert str(user.jobs / "1/by-host") in result.stderr


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ("true", "cannot log in"),
        ("cloud-init", "rsync is missing"),
        ("mkdir", "cannot make paceline-job"),
        ("docker pull", "cannot pull example/paceline:1"),
        ("rsync --server", "cannot send the job's files"),
        ("docker run", "cannot start the agent"),
    ],
)
def test_a_failure_at_any_step_on_an_instance_leaves_nothing(launch, user, instances, step, cause):
    make_tree(user.folder, {".gitignore": b"data", "data": b""})
    instances.fault.write_text(step)
    result = launch(*IMAGE, "-n", 1, command=["cat", "data"])
    assert result.status == 1
    assert re.search(f"error: .*{cause}", result.stderr)


WRITES_OUTSIDE = """
mkdir -p "$1/my out" "$1/.cache" "$1/torchinductor_ubuntu"; cd "$1"
echo same > "my out/model"; echo $RANK > "my out/shard-$RANK"; echo $RANK > log; touch -d 2001-01-01 log
echo cached | tee .cache/data torchinductor_ubuntu/kernel; mkfifo pipe
"""


@pytest.mark.parametrize("flags", [SSH, IMAGE], ids=["environment", "image"])
def test_what_a_job_writes_outside_its_folder_is_fetched_without_caches(launch, user, instances, cluster, flags):
    script, expected = WRITES_OUTSIDE, {}
    if flags is SSH:
        subprocess.run(cluster.on(1, "touch", instances.disk / "from the AMI"), check=True)
        script += "mkdir ~/.runs; echo $RANK > ~/.runs/$RANK; chown nobody log"
        expected = {f"{cluster.scratch}/.runs/{rank}": f"{rank}\n" for rank in range(2)}
    result = launch(*flags, command=["sh", "-c", script, "sh", instances.disk])
    assert result.status == 0, result.stderr
    files = {"my out/model": "same\n", "my out/shard-0": "0\n", "my out/shard-1": "1\n", "log": "0\n"}
    expected |= {f"{instances.disk}/{name}": text for name, text in files.items()}
    assert {f"/{name}": text for name, text in contents(user.jobs / "1/outside").items()} == expected
    assert contents(user.jobs / "1/by-host") == {f"outside/rank-1{instances.disk}/log": "1\n"}
    assert f"from outside the job's folder into {user.jobs / '1/outside'}" in result.stderr


def test_an_instance_is_kept_while_there_is_no_room_for_what_the_job_wrote_outside(
    launch, paceline, user, instances, cloud, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(results, "FETCH_SECONDS", 0)
        patch.setattr(results, "_LARGE_BYTES", 0)
        patch.setattr(shutil, "disk_usage", lambda path: Mock(free=1))
        result = launch(*IMAGE, "-n", 1, command=["sh", "-c", 'echo trained > "$0/model"', instances.disk])
    assert (result.status, states(cloud)) == (1, ["stopped"])
    assert re.search(f"not fetched: the job wrote .* such as {instances.disk}/model, .* no room", result.stderr)
    assert paceline("ec2", "fetch", "--into", "large").status == 0
    assert contents(user.folder) == {f"large/outside{instances.disk}/model": "trained\n"}


def test_an_instance_with_no_host_key_of_its_own_is_given_nothing(launch, instances):
    instances.fault.write_text("ssh_host_ecdsa_key")
    result = launch(*IMAGE, "-n", 1)
    assert (result.status, "offers an ECDSA or RSA host key" in result.stderr) == (1, True)
    assert "run " not in instances.docker_log.read_text()


@pytest.mark.parametrize("market", [[], ["--spot"]])
def test_results_that_cannot_be_fetched_are_kept_until_they_are(
    launch, paceline, user, instances, cloud, monkeypatch, market
):
    monkeypatch.setattr(results, "FETCH_SECONDS", 0)
    instances.fault.write_text("--sender")
    result = launch(*IMAGE, *market, command=["sh", "-c", "[ $RANK = 1 ] || { echo trained > model; echo old > log; }"])
    assert (result.status, states(cloud)) == (1, ["stopped"]), result.stderr
    assert "were not fetched: cannot fetch the results (as the test wished)" in result.stderr
    name = re.search(r"paceline ec2 fetch (\S+)`", result.stderr)[1]
    assert "holds results" in paceline("ec2", "list").stdout
    assert "--discard-results" in paceline("ec2", "remove", "--yes").stderr
    assert paceline("ec2", "remove", "--yes", name).status == 2
    assert (paceline("ec2", "fetch").status, states(cloud)) == (1, ["stopped"])

    instances.fault.write_text("")
    (user.folder / "log").write_text("of a later run")
    monkeypatch.chdir("/")
    result = paceline("ec2", "fetch", name, "--ssh-from", "203.0.113.99")
    assert result.status == 0, result.stderr
    assert "203.0.113.99/32" in cloud.changes("AuthorizeSecurityGroupIngress")[-1].parameters.values()
    assert contents(user.folder) == {"model": "trained\n", "log": "of a later run"}
    assert contents(user.jobs / "1/by-host") == {"rank-0/log": "old\n"}
    policy = (Path(__file__).parents[4] / "docs/ec2.md").read_text()
    assert [call.action for call in cloud.calls if f':{call.action}"' not in policy] == []


def test_expired_credentials_cost_no_results_and_leave_nothing_running(launch, paceline, user, instances, monkeypatch):
    def expire_once_done(credentials, refresh_in=None):
        if (user.folder / "done").exists():
            os.environ["AWS_CREDENTIAL_EXPIRATION"] = "2001-01-01T00:00:00Z"
            credentials._expiry_time = datetime(2001, 1, 1, tzinfo=UTC)
        return refresh_needed(credentials, refresh_in)

    refresh_needed = RefreshableCredentials.refresh_needed
    with monkeypatch.context() as patch:
        patch.setenv("AWS_CREDENTIAL_EXPIRATION", "2999-01-01T00:00:00Z")
        patch.setattr(RefreshableCredentials, "refresh_needed", expire_once_done)
        result = launch(*IMAGE, "-n", 1, command=["touch", "result", user.folder / "done"])
    assert (user.folder / "result").exists()
    assert re.search("still expired.*aws sso login.*paceline ec2 remove.*stops itself now", result.stderr)
    assert instances.lease_seconds(1) <= 0
    assert paceline("ec2", "remove", "--yes").status == 0


def test_a_fetch_that_fails_is_tried_again_and_outlasts_a_stop(launch, user, instances, cloud):
    def interrupt_then_mend(call):
        if (user.folder / "done").exists() and call.action == "DescribeInstances":
            rounds.append(call)
            if len(rounds) == 1:
                os.kill(os.getpid(), signal.SIGINT)
            if "Ctrl-C leaves them" in (user.jobs / "1/journal.jsonl").read_text() and len(rounds) > 1:
                instances.fault.write_text("")

    rounds, cloud.before = [], interrupt_then_mend
    instances.fault.write_text("--sender")
    result = launch(*IMAGE, "-n", 1, command=["touch", "result", user.folder / "done"])
    assert "cannot fetch the results" in result.stderr
    assert "not fetched" not in result.stderr
    assert (user.folder / "result").exists()


def test_an_instance_that_cannot_prove_itself_is_given_nothing(launch, cloud, instances):
    cloud.after = lambda call: call.action == "ImportKeyPair" and instances.boot(call)
    result = launch(*IMAGE, "-n", 1)
    assert "cannot log in (Host key verification failed). Choose an --ami that runs cloud-init" in result.stderr
    assert instances.docker_log.read_text() == ""


SAVES_WHEN_STOPPED = ["sh", "-c", "trap 'echo $RANK > saved; exit' TERM; echo ready; sleep 300 & wait"]


def start(user, *flags):
    usual = ["--launcher", "ec2", "--instance-type", "c5.large", "--ssh-from", "203.0.113.7", "-n", 1]
    return user.start("launch", *usual, *IMAGE, *flags, *SAVES_WHEN_STOPPED)


def test_stopping_a_detached_job_saves_fetches_and_removes(user, paceline):
    assert start(user, "--detach").communicate(timeout=120)[0].splitlines()[-1] == "1"
    wait_until(lambda: "ready" in (user.jobs / "1/rank-0-of-1.log").read_text(), 60)
    assert "used by job 1" in paceline("ec2", "list").stdout
    assert paceline("stop", "1").stdout == "job 1: stopped\n"
    assert (user.folder / "saved").read_text() == "0\n"


def test_a_killed_launchers_instance_can_be_entered_and_its_results_fetched(user, paceline, cluster, instances):
    launcher = start(user)
    assert "ready" in launcher.stdout.readline()
    launcher.kill()
    login = re.search("log in with: (.*)", launcher.communicate(timeout=60)[1])[1]
    assert subprocess.check_output(f"{login} ls", shell=True, text=True, timeout=60) == "paceline-job\n"
    assert re.search("holds results .* 1 instance, 1 key pair, 1 security group", paceline("ec2", "list").stdout)
    (known_hosts,) = user.jobs.glob("1/paceline-*/known_hosts")
    assert known_hosts.read_text().split()[1::4] == ["ecdsa-sha2-nistp256"]  # And not the key in the user data.
    assert paceline("ec2", "fetch", "--into", "elsewhere").status == 0
    assert (user.folder / "elsewhere/saved").read_text() == "0\n"
    assert 0 < instances.lease_seconds(1) <= 900
    wait_until(lambda: not any("paceline-agent" in command for command in cluster.processes().values()), 60)


def test_the_job_is_stopped_at_its_deadline_and_its_work_is_kept(launch, user, monkeypatch):
    def expire_once_ready(output, stream, data):
        feed(output, stream, data)
        if b"ready" in data:
            timeouts[2 * 3600].reschedule(0)

    timeouts, timeout, feed = {}, asyncio.timeout, Output.feed
    monkeypatch.setattr(
        asyncio, "timeout", lambda seconds: timeouts.update({seconds: timeout(seconds)}) or timeouts[seconds]
    )
    monkeypatch.setattr(Output, "feed", expire_once_ready)
    result = launch(*IMAGE, "-n", 1, "--max-hours", 2, command=SAVES_WHEN_STOPPED)
    assert result.status == 1
    assert "error: the job was stopped at --max-hours 2" in result.stderr
    assert (user.folder / "saved").read_text() == "0\n"


SAVES_TWICE = """
save() { mkdir -p c/.unfinished-1; echo $1 > c/.unfinished-1/model; mv c/.unfinished-1 c/step-$1-save-$1; }
save 1; echo half > unfinished.pt
until [ -e "$1/c/step-1-save-1/model" ]; do sleep 0.1; done
save 2; rm -r c/step-1-save-1
while [ -e "$1/c/step-1-save-1" ]; do sleep 0.1; done
touch "$1/lost"; kill -9 $PPID
"""


def test_checkpoints_arrive_while_the_job_runs_and_outlive_a_lost_spot_instance(
    launch, paceline, cloud, instances, user, monkeypatch
):
    def take_back(call):
        instances.boot(call)
        if (user.folder / "lost").exists() and states(cloud) == ["running"]:
            (instance,) = cloud.instances()
            instance.stop()
            instance.state_reason.message = "Server.SpotInstanceShutdown: Spot instance shutdown"

    monkeypatch.setattr(results, "INTERVAL_SECONDS", 0.1)
    monkeypatch.setattr(results, "QUIET_SECONDS", 3600)
    cloud.before, cloud.after = take_back, lambda call: None
    instances.fault.write_text("-readable")  # Only the last fetch looks for unreadable files.
    result = launch(*IMAGE, "--spot", "-n", 1, command=["sh", "-c", SAVES_TWICE, "sh", user.folder])
    assert (result.status, states(cloud)) == (1, ["stopped"])
    assert f"error: ubuntu@{ADDRESSES[0]}: lost this host" in result.stderr
    assert re.search(r"not fetched: i-\w+ is stopped \(Server.SpotInstanceShutdown", result.stderr)
    assert contents(user.folder) == {"c/step-2-save-2/model": "2\n", "lost": ""}
    assert paceline("ec2", "remove", "--yes", "--discard-results").status == 0


def test_at_a_spot_notice_a_recipe_saves_and_the_next_launch_resumes_from_there(
    launch, cloud, instances, user, monkeypatch
):
    def give_notice_once_a_checkpoint_is_here(call):
        if list(user.folder.glob("run/checkpoints/step-*/paceline-manifest.json")):
            for request in cloud.spot_requests.values():
                request["status"] = "marked-for-stop"

    monkeypatch.setattr(results, "INTERVAL_SECONDS", 0.5)
    monkeypatch.setattr(ec2, "SPOT_POLL_SECONDS", 0.5)
    cloud.before = give_notice_once_a_checkpoint_is_here
    (user.folder / ".gitignore").write_text("*.rec\n*.idx\nrun\n")
    write_records(user.folder / "train.rec", draw_shapes(400, seed=0))
    flags = "--data-train train.rec --network resnet8 --image-shape 3,8,8 --data-nthreads 0 --batch-size 4"
    command = f"paceline train classify {flags} --num-epochs 1000".split()
    result = launch(*IMAGE, "--spot", "-n", 1, command=command)
    assert "error: the job was stopped, since EC2 is taking back the spot instance" in result.stderr
    assert cloud.resources() == []
    step = Folder(user.folder / "run/checkpoints").save_ids()[0].step
    instances.wipe()
    result = launch(*IMAGE, "-n", 1, command=[*command[:-1], step // 100 + 1, "--resume"])
    assert result.status == 0, result.stderr
    assert f"Resuming from the checkpoint of step {step}" in result.stdout + result.stderr


def test_a_suite_runs_on_instances_and_one_past_the_quota_is_refused(user, paceline):
    flags = ["--launcher", "ec2", "--ssh-from", "203.0.113.7", *IMAGE]
    (user.folder / "suite.toml").write_text("""
        repeats = 1
        models.mine.command = "echo '**metrics_data: speed = 5'"
        shapes.two = { workers = 2, launch = "--instance-type c5.large" }
    """)
    result = paceline("bench", "suite.toml", *flags)
    assert result.status == 0, result.stderr
    assert (user.folder / "bench-runs/suite/speed.mine.two.real.script_factor.txt").read_text() == "[5.0]\n"
    suite = Path(__file__).parents[4] / "benchmarks/suites/vgg16_cluster.toml"
    result = paceline("bench", suite, "--dry-run", "--server-instance-type", "c6in.4xlarge", *flags)
    assert "shape 7_8_7 cannot be launched: the job needs 1344 vCPUs" in result.stderr
