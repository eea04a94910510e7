"""Whatever goes wrong on the way, nothing is left, and nothing else is touched."""

import base64
import json
import os
import re
import signal
import subprocess
import time
from datetime import UTC, datetime, timedelta

import pytest

from paceline.errors import PacelineError
from paceline.launch.jobs import JobFolder
from paceline.launch.platforms.ec2 import access
from paceline.launch.platforms.ec2.access import Keys, user_data
from paceline.launch.platforms.ec2.aws import Aws, ClusterTags
from tests.launch.platforms.ec2.cloud import AMI, SECRET_KEY, Refusal
from tests.launch.runs import wait_until
from tests.support import needs

pytestmark = pytest.mark.slow

SET_UP = [
    "ImportKeyPair",
    "CreateSecurityGroup",
    "AuthorizeSecurityGroupIngress",
    "CreatePlacementGroup",
    "RunInstances",
    "RunInstances",
    "DescribeInstances",
]


def set_up_calls(cloud):
    """Those from the first that creates something, with botocore's repeats of a request left out."""
    first = next((index for index, call in enumerate(cloud.calls) if call.changes_something), len(cloud.calls))
    calls = cloud.calls[first:]
    return [call for index, call in enumerate(calls) if not index or call != calls[index - 1]]


def at_step(cloud, step, fault):
    return lambda call: len(set_up_calls(cloud)) == step + 1 and fault()


def fail(code, status):
    raise Refusal(code, status)


def test_what_is_made_is_tagged_closed_and_mortal(launch, cloud):
    launch("--yes", "-s", 1, "--max-hours", 2)
    calls = set_up_calls(cloud)
    assert [call.action for call in calls[: len(SET_UP) + 1]] == [*SET_UP, "TerminateInstances"]
    _, _, rules, group, workers, servers = (call.parameters for call in calls[:6])
    name = group["GroupName"]
    tagged = set()
    for _, parameters in calls[:6]:
        for key in filter(re.compile(r"TagSpecification\.\d\.ResourceType").fullmatch, parameters):
            assert name in [value for other, value in parameters.items() if other.startswith(key[:19])]
            tagged.add(parameters[key])
    assert tagged == {
        *("key-pair", "security-group", "security-group-rule", "placement-group"),
        *("instance", "volume", "network-interface"),
    }
    assert {key.removeprefix("IpPermissions."): value for key, value in rules.items() if key.startswith("Ip")} == {
        "1.IpProtocol": "-1",
        "1.Groups.1.GroupId": rules["GroupId"],
        "2.IpProtocol": "tcp",
        "2.FromPort": "22",
        "2.ToPort": "22",
        "2.IpRanges.1.CidrIp": "203.0.113.7/32",
    }
    for order, count in (workers, "2"), (servers, "1"):
        expected = {
            "MinCount": count,
            "MaxCount": count,
            "KeyName": name,
            "Placement.GroupName": name,
            "NetworkInterface.1.SecurityGroupId.1": rules["GroupId"],
            "InstanceInitiatedShutdownBehavior": "stop",
            "BlockDeviceMapping.1.Ebs.DeleteOnTermination": "true",
        }
        assert {key: order.get(key) for key in expected} == expected
        text = base64.b64decode(order["UserData"]).decode()
        assert SECRET_KEY not in text
        assert int(re.search(r"deadline=(\d+)", text)[1]) == pytest.approx(time.time() + 2.5 * 3600, abs=600)
    assert cloud.resources() == []


def test_spot_instances_keep_their_disks_when_taken_back_and_their_requests_are_cancelled_first(launch, cloud):
    assert "waiting for the instances to boot" in launch("--yes", "--spot").stderr
    ((_, order),) = cloud.changes("RunInstances")
    assert order["InstanceMarketOptions.SpotOptions.SpotInstanceType"] == "persistent"
    assert order["InstanceMarketOptions.SpotOptions.InstanceInterruptionBehavior"] == "stop"
    assert "spot-instances-request" in order.values()
    actions = [call.action for call in cloud.changes()]
    assert actions.index("CancelSpotInstanceRequests") < actions.index("TerminateInstances")
    assert cloud.resources() == []


@pytest.mark.parametrize("step", range(len(SET_UP)))
@pytest.mark.parametrize("fault", ["refused", "done but answered with an error", "SIGINT"])
def test_a_failure_at_any_step_of_the_set_up_leaves_nothing(launch, cloud, user, monkeypatch, step, fault):
    if fault == "refused":
        cloud.before = at_step(cloud, step, lambda: fail("InvalidParameterValue", 400))
    elif fault == "SIGINT":
        # The call is still under way when the launcher hears of it.
        aws = Aws()
        monkeypatch.setattr("paceline.launch.platforms.ec2.Aws", lambda: aws)
        cloud.before = at_step(cloud, step, lambda: (os.kill(os.getpid(), signal.SIGINT), aws.interruption.wait(50)))
    else:
        cloud.after = at_step(cloud, step, lambda: fail("InternalError", 500))
    result = launch("--yes", "-s", 1)
    assert result.status == 1
    assert JobFolder.find("1").state() == ("stopped" if fault == "SIGINT" else "failed (1)")
    assert fault == "SIGINT" or f"ec2:{SET_UP[step]} failed" in result.stderr
    assert cloud.resources() == []
    assert "may be left" not in result.stderr
    assert list(user.jobs.glob("*/paceline-*")) == []


def test_a_fault_of_the_launchers_own_leaves_nothing(launch, cloud, monkeypatch):
    monkeypatch.setattr("paceline.launch.platforms.ec2.address_of", None)
    with pytest.raises(TypeError):
        launch("--yes")
    assert cloud.changes("RunInstances")
    assert cloud.resources() == []


def test_a_full_disk_here_does_not_stop_a_slow_removal(launch, cloud, monkeypatch):
    def fill_the_disk(call):
        if call.action == "TerminateInstances" and not call.is_dry and len(cloud.changes(call.action)) < 9:
            monkeypatch.setattr(JobFolder, "notify", no_room)
            raise Refusal("InvalidInstanceID.NotFound")

    def no_room(job, text):
        raise PacelineError("No space left on device")

    cloud.before = fill_the_disk
    assert launch("--yes").status == 1
    assert (len(cloud.changes("TerminateInstances")), cloud.resources()) == (9, [])


def test_the_whole_job_moves_to_a_zone_with_room(launch, cloud):
    def shortage(call):
        if call.action == "RunInstances" and not call.is_dry:
            zone = cloud.backend.get_subnet(call.parameters["NetworkInterface.1.SubnetId"]).availability_zone[-1]
            is_server, grouped = call.parameters["MaxCount"] == "1", "Placement.GroupName" in call.parameters
            tries.append((zone, "server" if is_server else "workers", grouped, len(cloud.instances())))
            if zone == "a" or (is_server and (zone == "b" or grouped)):
                raise Refusal("InsufficientInstanceCapacity", 500)

    tries, cloud.before = [], shortage
    result = launch("--yes", "-s", 1)
    assert list(dict.fromkeys(tries)) == [
        ("a", "workers", True, 0),
        *[("b", "workers", True, 0), ("b", "server", True, 2), ("b", "server", False, 2)],
        *[("c", "workers", True, 0), ("c", "server", True, 2), ("c", "server", False, 2)],
    ]
    assert "waiting for the instances to boot" in result.stderr
    assert cloud.resources() == []


def test_from_inside_a_vpc_a_job_stays_in_its_subnet_and_uses_private_addresses(launch, cloud):
    subnet = cloud.backend.get_default_subnets()["us-east-1c"].id
    result = launch("--yes", "-n", 1, "--ssh-from", "172.31.0.0/16", "--subnet", subnet)
    ((_, order),) = cloud.changes("RunInstances")
    assert order["NetworkInterface.1.SubnetId"] == subnet
    assert "NetworkInterface.1.AssociatePublicIpAddress" not in order
    assert "error: ubuntu@172.31." in result.stderr


def test_no_room_anywhere_is_reported(launch, cloud):
    cloud.before = lambda call: call.action == "RunInstances" and fail("InsufficientInstanceCapacity", 500)
    result = launch("--yes", "--spot")
    assert "error: EC2 has no room for 2 x c5.large now" in result.stderr
    assert "us-east-1f has no room: InsufficientInstanceCapacity" in result.stderr
    assert cloud.resources() == []


def test_removal_outlasts_a_passing_outage(launch, cloud):
    def outage(call):
        if len(set_up_calls(cloud)) > len(SET_UP) and len(failures) < 30:
            failures.append(call)
            raise Refusal("Unavailable", 503)

    failures, cloud.before = [], outage
    assert "may be left" not in launch("--yes", "-s", 1).stderr
    assert (len(failures), cloud.resources()) == (30, [])


def make_cluster(aws, tags):
    """An instance, a key pair and a security group with these tags. Returns their ids."""

    def tagged(kind):
        return {"TagSpecifications": [{"ResourceType": kind, "Tags": tags}]}

    name = f"{tags[0]['Value']}-{len(tags)}"
    (instance,) = aws.call("run_instances", ImageId=AMI, MinCount=1, MaxCount=1, **tagged("instance"))["Instances"]
    return [
        instance["InstanceId"],
        aws.call("create_key_pair", KeyName=name, KeyType="ed25519", **tagged("key-pair"))["KeyPairId"],
        aws.call("create_security_group", GroupName=name, Description="-", **tagged("security-group"))["GroupId"],
    ]


def test_leftovers_are_named_listed_and_removed_and_nothing_else_is(launch, paceline, cloud, user):
    cloud.before = lambda call: call.action == "TerminateInstances" and not call.is_dry and fail("AuthFailure", 401)
    result = launch("--yes")
    mine = re.search(r"instance i-.* may be left: .*`AWS_REGION=us-east-1 paceline ec2 remove (.*)`", result.stderr)[1]
    assert cloud.backend.key_pairs == {}
    cloud.before = lambda call: None

    aws, running_job = Aws(), JobFolder.create(["true"], 1)
    expired, elsewhere, running, unknown = (ClusterTags.new(timedelta(hours=hours)) for hours in (-1, 1, -1, -1))
    Keys(running_job, running.name).make()
    tags = {label: label.specifications("")[0]["Tags"] for label in (expired, elsewhere, running, unknown)}
    tags[expired][2]["Value"] = "1"  # An older format.
    tags[unknown][2]["Value"] = "3"  # The format.
    ids = {label: make_cluster(aws, tags[label]) for label in tags}
    strangers = [*make_cluster(aws, tags[expired][:1]), *ids[unknown], *ids[running]]

    listing = paceline("ec2", "list")
    assert f"leaving out {ids[unknown][0]}, whose tags are not in format 2" in listing.stderr
    rows = {line.split()[0]: line for line in listing.stdout.splitlines()[1:]}
    states = {mine: "left over", expired.name: "holds results"}
    states |= {elsewhere.name: "launched elsewhere", running.name: "used by job 2"}
    assert {name: row[20:40].strip() for name, row in rows.items()} == states
    assert rows[mine].endswith("2 instances, 1 security group, 1 placement group")

    everything = cloud.resources()
    assert "Add --yes" in paceline("ec2", "remove").stderr
    assert "`paceline stop 2`" in paceline("ec2", "remove", "--yes", mine, running.name).stderr
    assert "has no cluster '*'" in paceline("ec2", "remove", "--yes", "*").stderr
    assert cloud.resources() == everything
    assert "--discard-results" in paceline("ec2", "remove", "--yes", elsewhere.name).stderr
    assert "who has its keys" in paceline("ec2", "fetch", expired.name).stderr
    assert cloud.resources() == everything
    assert paceline("ec2", "remove", "--yes").status == 0
    assert sorted(cloud.resources()) == sorted([*strangers, *ids[elsewhere], *ids[expired]])
    assert paceline("ec2", "remove", "--yes", "--discard-results").status == 0
    assert sorted(cloud.resources()) == sorted([*strangers, *ids[elsewhere]])
    assert paceline("ec2", "remove", "--yes", "--discard-results", elsewhere.name).status == 0
    assert sorted(cloud.resources()) == sorted(strangers)
    assert not (user.jobs / "1" / mine).exists()
    running_job.unlock()


def test_an_instance_powers_itself_off_when_its_lease_ends_or_at_its_deadline(tmp_path, monkeypatch):
    monkeypatch.setattr(access, "LEASE_FOLDER", str(tmp_path))
    monkeypatch.setattr(access, "LEASE_SECONDS", 3)
    needs.programs("ssh-keygen")
    keys = Keys(JobFolder(tmp_path), "keys")
    keys.make()
    header, _, text = user_data(keys, datetime.fromtimestamp(1010, UTC)).partition("\n")
    ((shell, *arguments),) = json.loads(text)["bootcmd"]
    assert (header, shell) == ("#cloud-config", "sh")
    # These are all that is on PATH, so that the real poweroff cannot be reached. Each sleep is a second.
    programs = {
        "mkdir": "",
        "date": "read -r now < clock; echo $now",
        "sleep": "echo $(($(date) + 1)) > next; /bin/mv next clock",
        "poweroff": "date > ending; /bin/mv ending ended",
    }
    for name, script in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    for booted, renewal, ended in (1000, "", 1003), (1000, "1006\n", 1006), (1000, "5000\n", 1010), (2000, "", 2003):
        (tmp_path / "lease").write_text(renewal)
        (tmp_path / "clock").write_text(f"{booted}\n")
        subprocess.run(["/bin/sh", *arguments], cwd=tmp_path, env={"PATH": str(tmp_path)}, check=True, timeout=30)
        wait_until((tmp_path / "ended").exists)
        assert int((tmp_path / "ended").read_text()) == ended
        (tmp_path / "ended").unlink()
