"""What is shown, asked and refused before anything is created."""

import os
import pty
import sys
from pathlib import Path

import pytest

from paceline.launch.jobs import JobFolder
from paceline.launch.platforms.ec2.access import Keys
from paceline.launch.platforms.ec2.options import collect_uploads, value_of
from tests.launch.platforms.ec2.cloud import AMI, SECRET_KEY, Refusal
from tests.support.images import make_tree

RECIPE = ["paceline", "train", "classify"]


def refuse(action, code="UnauthorizedOperation", status=403):
    def fault(call):
        if call.action == action:
            raise Refusal(code, status)

    return fault


def test_a_dry_run_shows_the_plan_and_creates_nothing(launch, cloud, user):
    flags = ["--instance-type", " G4dn.12XLarge", "--server-instance-type", "c5n.large", "--workers-per-host", 4]
    result = launch(*flags, "-n", 6, "-s", 3, "--spot", "--ssh-from", "203.0.113.7/24", "--dry-run", "--yes")
    assert result.status == 0, result.stderr
    for promise in [
        "6 on 2 x g4dn.12xlarge (48 vCPUs and 4 GPUs each)",
        "3 on 3 x c5n.large",
        "spot",
        AMI,
        "ssh from 203.0.113.0/24",
        "stopped after 12 h",
    ]:
        assert promise in result.stdout
    assert cloud.changes() == []
    assert not user.jobs.exists()


@pytest.mark.parametrize(("answer", "goes_on"), [("Y\n", True), ("\n", False), ("no\n", False), ("\x04", False)])
def test_it_asks_first(launch, cloud, monkeypatch, answer, goes_on):
    keyboard, terminal = pty.openpty()
    with os.fdopen(keyboard, "w") as keys, os.fdopen(terminal) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        print(answer, end="", file=keys, flush=True)
        result = launch()
    assert result.stderr.index("2 x c5.large") < result.stderr.index("Start them? [y/N]")
    assert bool(cloud.changes()) == goes_on
    assert result.status == 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "Add --yes"),
        (["--instance-type", ""], "needs --instance-type"),
        (["--instance-type", "c5.*"], "no instance type 'c5.*'"),
        (["-s", 1, "--server-instance-type", "c6g.large"], "c6g.large is arm64"),
        (["--ssh-from", ""], "needs --ssh-from"),
        (["--ssh-from", "my.laptop"], "is not an IPv4 address"),
        (["--ssh-from", "127.0.0.1"], "no connection reaches EC2"),
        (["--ssh-from", "192.168.1.5"], "192.168.1.5 is private"),
        (["--ssh-command", "no-such-ssh"], "cannot find the program"),
        (["--ami", "ami-12345678"], "no AMI 'ami-12345678'"),
        (["--subnet", "subnet-12345678"], "no subnet 'subnet-12345678'"),
        (["--instance-type", "p3dn.24xlarge"], "driver does not support the GPUs of p3dn.24xlarge"),
        (["--disk-gib", 1], "less than the 15 GiB"),
        (["--max-hours", "nan"], "at most 2160, but got nan"),
        (["--max-hours", 0], "at most 2160, but got 0"),
        (["-n", 1025], "1025 instances"),
        (["-n", 501], "needs 1002 vCPUs, 0 are in use"),
        (["--instance-profile", "nobody"], "EC2 would not start these instances"),
        (["--image", "--privileged"], "--image must be a name"),
        (["--image", "123456789012.dkr.ecr.us-east-1.amazonaws.com/mine"], "Add --instance-profile"),
        (["--send", "absent"], "--send absent is not in the working folder"),
        (["--env", "AWS_SECRET_ACCESS_KEY"], "AWS_SECRET_ACCESS_KEY holds AWS credentials"),
        (["--env-worker", f"URL:s3://me:{SECRET_KEY}@bucket"], "URL holds AWS credentials"),
        (["-H", "hosts"], "does not take -H"),
    ],
)
def test_bad_flags_are_named(launch, cloud, flags, cause):
    result = launch(*flags)
    assert (result.status, cloud.changes()) == (2, [])
    assert cause in result.stderr
    assert SECRET_KEY not in result.stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--gpus=0,1"], "--gpus 0,1 names a GPU that g4dn.xlarge lacks"),
        (["--key", SECRET_KEY], "the command holds AWS credentials"),
    ],
)
def test_a_command_that_cannot_work_there_is_refused(launch, cloud, words, cause):
    result = launch("--yes", "--instance-type", "g4dn.xlarge", command=[*RECIPE, *words])
    assert (result.status, cloud.changes()) == (2, [])
    assert cause in result.stderr


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("AWS_ACCESS_KEY_ID", None, "no AWS credentials"),
        ("AWS_REGION", None, "Set AWS_REGION"),
        ("AWS_REGION", "us east", "Check AWS_REGION"),
        ("AWS_PROFILE", "absent", "(absent) could not be found"),
    ],
)
def test_missing_credentials_and_regions_are_named(launch, cloud, monkeypatch, name, value, cause):
    monkeypatch.setenv(name, value) if value else monkeypatch.delenv(name)
    result = launch("--yes")
    assert (result.status, cloud.calls) == (2, [])
    assert cause in result.stderr


def test_a_missing_program_or_extra_is_named(launch, cloud, monkeypatch, user):
    without_boto3 = "import sys; sys.modules['boto3'] = None; from paceline.cli import main; main()"
    user.program = [sys.executable, "-c", without_boto3]
    result = user.run("ec2", "list")
    assert result.returncode == 2
    assert "pip install 'paceline[ec2]'" in result.stderr
    monkeypatch.setenv("PATH", str(user.folder))
    assert "needs ssh-keygen" in launch("--ssh-command", sys.executable).stderr
    assert cloud.calls == []


def test_every_missing_permission_is_named_at_once(launch, cloud):
    needed = ["ImportKeyPair", "CreateSecurityGroup", "AuthorizeSecurityGroupIngress", "RunInstances"]
    needed += ["DescribeInstances", "DescribeKeyPairs", "DescribeSecurityGroups"]
    needed += ["TerminateInstances", "DeleteSecurityGroup", "DeleteKeyPair"]
    cloud.before = lambda call: call.action in needed and refuse(call.action)(call)
    result = launch("--yes")
    assert (result.status, cloud.changes()) == (2, [])
    assert f"lack {', '.join(f'ec2:{action}' for action in needed)}." in result.stderr


def test_the_documented_policy_allows_every_call(launch, cloud):
    launch("--yes", "-s", 1)
    launch("--yes", "--spot")
    policy = (Path(__file__).parents[4] / "docs/ec2.md").read_text()
    assert cloud.changes("DeletePlacementGroup")
    assert cloud.changes("CancelSpotInstanceRequests")
    assert [call.action for call in cloud.calls if f':{call.action}"' not in policy] == []


def test_rejected_credentials_are_named(launch, cloud):
    cloud.before = refuse("DescribeInstanceTypes", "AuthFailure", 401)
    result = launch("--yes")
    assert result.status == 2
    assert "aws sso login" in result.stderr


@pytest.mark.parametrize("action", ["GetServiceQuota", "CreatePlacementGroup", "DeletePlacementGroup"])
def test_a_job_goes_on_without_what_is_optional(launch, cloud, action):
    cloud.before = refuse(action)
    result = launch("--yes")
    assert f":{action} failed with UnauthorizedOperation" in result.stderr
    assert cloud.changes("RunInstances")
    assert cloud.resources() == []


def test_what_is_risky_but_works_is_a_warning(launch, cloud, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_SERVICE_QUOTAS", "http://127.0.0.1:1")
    cloud.before = refuse("StartInstances")
    result = launch("--dry-run", "--ssh-from", "203.0.113.7/0")
    assert result.status == 0, result.stderr
    for warning in "Service Quotas cannot be reached", "lack ec2:StartInstances", "ssh to 4,294,967,296 addresses":
        assert warning in result.stdout


def test_the_disk_suits_the_data_and_the_gpus(launch, cloud, user):
    with (user.folder / "train.rec").open("wb") as file:
        file.write(b"\0")
        file.truncate(140 << 30)
    assert "cannot hold the AMI's 15 GiB and the 140 GiB" in launch("--dry-run", "--disk-gib", 150).stderr
    cloud.calls.clear()
    assert launch("--dry-run", "--instance-type", "g4dn.12xlarge").status == 0
    (order,) = (call.parameters for call in cloud.calls if call.action == "RunInstances")
    disk = [order[f"BlockDeviceMapping.1.Ebs.{key}"] for key in ("VolumeSize", "Throughput", "Iops", "Encrypted")]
    assert disk == ["255", "1000", "4000", "true"]


def test_a_recipe_is_sent_the_files_that_it_reads_without_naming_them(launch, user):
    make_tree(user.folder, {".gitignore": b"run\nm", "run/checkpoints/a": b"", "m/a-0003.safetensors": b""})
    assert "with run, which git ignores" in launch("--dry-run", command=[*RECIPE, "--resume"]).stdout
    words = ["--out", "b", "--model-prefix", "m/a", "--load-epoch=3"]
    assert "with m/a-0003.safetensors, which git" in launch("--dry-run", command=[*RECIPE, *words]).stdout
    make_tree(user.folder, dict.fromkeys(["m/a.rec", "m/a.classes.txt", "m/a.lst", "m/b.rec", "m/b.lst"], b""))
    plan = launch("--dry-run", command=[*RECIPE, "--data-train", "m/a.rec", "--data-val=m/b.rec"]).stdout
    assert [name in plan for name in ("m/a.classes.txt", "m/a.lst", "m/b.lst")] == [True, False, True]


def test_two_jobs_cannot_fetch_their_runs_into_one_folder(launch):
    first = JobFolder.create([*RECIPE, "--out", "./run"], 1)
    Keys(first, "paceline-0123456789").make()
    assert "job 1 is fetching its run into run" in launch("--dry-run", command=RECIPE).stderr
    assert launch("--dry-run", command=[*RECIPE, "--out", "other"]).status == 0
    first.unlock()
    assert launch("--dry-run", command=RECIPE).status == 0


@pytest.mark.parametrize("name", [".aws/credentials", "deploy/.ssh/id_ed25519", "keys.ini", "setup.sh"])
def test_credentials_in_the_working_folder_are_not_sent(launch, cloud, user, monkeypatch, name):
    make_tree(user.folder, {name: f"{'#' * 100_000}\nKEY={SECRET_KEY}".encode() if name == "setup.sh" else b""})
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", "keys.ini")
    result = launch("--yes", "--send", name)
    assert (result.status, cloud.changes()) == (2, [])
    assert f"{name} would be sent" in result.stderr


def test_ignored_files_are_sent_only_if_named(launch, user, tmp_path, monkeypatch):
    names = ["train.py", "data/a.rec", "data/b.rec", "out/checkpoints/1", "more/c", ".env"]
    make_tree(user.folder, {".gitignore": b"data\nout\nmore\n.env\nlinked\n"} | dict.fromkeys(names, b""))
    make_tree(tmp_path, {"elsewhere/d": b""})
    (user.folder / "linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/loop").symlink_to(".")
    packed = []
    monkeypatch.setattr(
        "paceline.launch.platforms.ec2.collect_uploads",
        lambda *given: packed.append(collect_uploads(*given)) or packed[0],
    )
    command = ["python", "train.py", "--data=./data/a.rec", "--out", "out/", "linked", ".", "", tmp_path]
    result = launch("--dry-run", "--send", "more", command=command)
    assert sorted(packed[0].tracked) == [".gitignore", "train.py"]
    assert packed[0].extra == ["data/a.rec", "out/checkpoints/1", "linked/d", "more/c"]
    assert f"Warning: {tmp_path} is not a relative path" in result.stdout
    (user.folder / ".gitignore").unlink()
    assert "linked would arrive as a link to nothing" in launch("--dry-run", command=["cat", "linked/d"]).stderr


def test_a_flag_in_the_command_is_read_as_its_parser_would():
    assert value_of("--out", ["x", "--out", "a", "--out=b=c", "--output", "d"]) == "b=c"
    assert value_of("--out", ["x", "--out"]) is None
