"""Throttling, pages, short capacity and stale lists, as AWS documents them and moto does not show them."""

from datetime import timedelta
from types import SimpleNamespace

import pytest
from botocore.stub import Stubber

from paceline.errors import PacelineError
from paceline.launch.hosts import placeholder_hosts
from paceline.launch.platforms.ec2.aws import (
    INSTANCE,
    LAG_SECONDS,
    SECURITY_GROUP,
    Aws,
    ClusterTags,
    Removal,
    find_resources,
)
from paceline.launch.platforms.ec2.creation import CreateRequests, Creation
from paceline.launch.platforms.ec2.planning import InstanceGroup, Plan, check_quotas

pytestmark = pytest.mark.slow

LABEL = ClusterTags.new(timedelta(hours=1))
TAGS = LABEL.specifications("")[0]["Tags"]
GROUP = {"SecurityGroups": [{"GroupId": "sg-1", "Tags": TAGS}]}
PLAN = Plan(
    SimpleNamespace(ssh_range="203.0.113.7/32", is_inside_vpc=False, spot=False, instance_profile=None),
    placeholder_hosts(2, 0),
    [InstanceGroup("worker", 2, "c5.large", "x86_64", vcpus=2, gpus=0, can_cluster=True)],
    ami={"ImageId": "ami-1", "RootDeviceName": "/dev/sda1", "BlockDeviceMappings": []},
    disk_gib=9,
    subnets=[{"SubnetId": f"subnet-{zone}", "VpcId": "vpc-1", "AvailabilityZone": zone} for zone in "ab"],
    placement_group=False,
)


def listed(*states, reason="", **more):
    """A reply that lists instances i-0, i-1... in these states. `None` leaves one out."""
    fields = {"Tags": TAGS, "PublicIpAddress": "127.0.0.1", "StateReason": {"Code": reason, "Message": reason}}
    found = [{"InstanceId": f"i-{n}", "State": {"Name": state}, **fields} for n, state in enumerate(states) if state]
    return {"Reservations": [{"Instances": found}], **more}


@pytest.fixture
def aws(served, pauses):
    return Aws()


@pytest.fixture
def script(aws):
    """Sets the calls that must follow, each with its reply or its error's code."""

    def expect(*calls):
        for operation, reply in calls:
            if isinstance(reply, str):
                stubber.add_client_error(operation, reply, http_status_code=500 if "Insufficient" in reply else 400)
            else:
                stubber.add_response(operation, reply)
        return sent

    sent = []
    aws.client("ec2").meta.events.register("provide-client-params", lambda params, **_: sent.append(dict(params)))
    with Stubber(aws.client("ec2")) as stubber:
        yield expect
        stubber.assert_no_pending_responses()


@pytest.fixture
def create(aws):
    creation = Creation(aws, CreateRequests(PLAN, LABEL), Removal(aws, LABEL.name, [], print))
    return lambda: [instance["InstanceId"] for instance in creation.run("key", "data")]


FIRST_STEPS = [("import_key_pair", {}), ("create_security_group", {"GroupId": "sg-1"})]
OPENED = [*FIRST_STEPS, ("authorize_security_group_ingress", {})]
STARTED = ("run_instances", {"Instances": [{"InstanceId": "i-0"}, {"InstanceId": "i-1"}]})


def test_every_page_is_read_though_one_is_empty_and_one_is_throttled(aws, script):
    sent = script(
        ("describe_instances", listed("running", NextToken="second")),
        ("describe_instances", {"NextToken": "third"}),
        ("describe_instances", "RequestLimitExceeded"),
        ("describe_instances", listed(None, "stopped")),
    )
    assert [found.reference.id for found in find_resources(aws, INSTANCE)] == ["i-0", "i-1"]
    assert [parameters.get("NextToken") for parameters in sent] == [None, "second", "third", "third"]


def test_throttling_is_met_with_growing_pauses_and_has_an_end(aws, script, pauses):
    script(*[("describe_key_pairs", "RequestLimitExceeded")] * 24)
    with pytest.raises(PacelineError, match=r"RequestLimitExceeded.*Try again later"):
        aws.call("describe_key_pairs")
    assert pauses[:4] == sorted(pauses[:4])
    assert sum(pauses) == pytest.approx(LAG_SECONDS, rel=0.25)


def test_what_was_just_made_is_waited_for_and_started_once(script, create):
    sent = script(
        *FIRST_STEPS,
        ("authorize_security_group_ingress", "InvalidGroup.NotFound"),
        ("authorize_security_group_ingress", {}),
        ("run_instances", "InvalidKeyPair.NotFound"),
        ("run_instances", "RequestLimitExceeded"),
        STARTED,
        ("describe_instances", listed()),
        ("describe_instances", listed(None, "running")),
        ("describe_instances", listed("pending", "running")),
        ("describe_instances", listed("running", "running")),
    )
    assert create() == ["i-0", "i-1"]
    assert len({parameters["ClientToken"] for parameters in sent if "MinCount" in parameters}) == 1


@pytest.mark.parametrize(
    "shortage",
    [
        [("run_instances", "InsufficientInstanceCapacity")],
        [("run_instances", "Unsupported")],
        [("run_instances", "InvalidPlacementGroup.InUse")],
        [
            STARTED,
            ("describe_instances", listed("running", "terminated", reason="Server.InsufficientInstanceCapacity")),
            ("terminate_instances", {}),
            ("describe_instances", listed("shutting-down", "terminated")),
            ("describe_instances", listed("terminated", "terminated")),
        ],
    ],
)
def test_short_capacity_leads_to_the_next_zone_with_a_new_token(script, create, shortage):
    sent = script(
        *OPENED,
        *shortage,
        ("run_instances", {"Instances": [{"InstanceId": "i-2"}, {"InstanceId": "i-3"}]}),
        ("describe_instances", listed("terminated", "terminated", "running", "running")),
    )
    assert create() == ["i-2", "i-3"]
    first, second = (parameters for parameters in sent if "MinCount" in parameters)
    assert [order["NetworkInterfaces"][0]["SubnetId"] for order in (first, second)] == ["subnet-a", "subnet-b"]
    assert first["ClientToken"] != second["ClientToken"]


@pytest.mark.parametrize(
    ("calls", "cause"),
    [
        ([("run_instances", "VcpuLimitExceeded")], "VcpuLimitExceeded.*Service Quotas"),
        (
            [STARTED, ("describe_instances", listed("running", "terminated", reason="Client.VolumeLimitExceeded"))],
            r"i-1 is terminated \(Client.VolumeLimitExceeded\)",
        ),
        ([STARTED, *[("describe_instances", listed("running", "pending"))] * 44], "i-1 is not running"),
    ],
)
def test_what_no_other_zone_would_mend_is_reported_with_its_reason(script, create, calls, cause):
    script(*OPENED, *calls)
    with pytest.raises(PacelineError, match=cause):
        create()


def test_running_instances_of_the_same_family_and_market_count_against_the_quota(aws, script, cloud):
    cpus = {"CpuOptions": {"CoreCount": 2, "ThreadsPerCore": 2}}
    running = [{"InstanceType": name, **cpus} for name in ("m7i-flex.xlarge", "g5.xlarge", "inf2.xlarge")]
    running.append({"InstanceType": "c5.xlarge", "InstanceLifecycle": "spot", **cpus})
    script(("describe_instances", {"Reservations": [{"Instances": running}]}))
    cloud.vcpu_quota = 7
    with pytest.raises(PacelineError, match=r"needs 4 vCPUs, 4 are in use.*L-1216C47A"):
        check_quotas(aws, PLAN)


def test_removal_waits_for_what_is_not_listed_yet_and_for_what_is_in_use(aws, script):
    script(
        ("terminate_instances", "InvalidInstanceID.NotFound"),
        *[("describe_instances", listed()), ("describe_security_groups", {})],
        *[("describe_instances", listed("pending")), ("terminate_instances", "InvalidInstanceID.NotFound")],
        ("describe_security_groups", {}),
        *[("describe_instances", listed("running")), ("terminate_instances", {})],
        *[("describe_security_groups", GROUP), ("delete_security_group", "DependencyViolation")],
        ("describe_instances", listed("terminated")),
        *[("describe_security_groups", GROUP), ("delete_security_group", "DependencyViolation")],
        ("describe_instances", listed("running")),  # From a list that lags.
        *[("describe_security_groups", GROUP), ("delete_security_group", {})],
    )
    cleaner = Removal(aws, LABEL.name, [INSTANCE, SECURITY_GROUP], print)
    cleaner.expect(INSTANCE, "i-0")
    cleaner.expect(SECURITY_GROUP, "sg-1")
    cleaner.remove_all()


def test_an_instance_whose_reply_was_lost_is_ended_when_it_shows(aws, script):
    sent = script(
        *[("describe_instances", listed())] * 3,
        *[("describe_instances", listed("pending")), ("terminate_instances", {})],
        *[("describe_instances", listed("terminated"))] * 4,
    )
    cleaner = Removal(aws, LABEL.name, [INSTANCE], print)
    cleaner.expect_the_unknown()
    cleaner.remove_all()
    assert {"InstanceIds": ["i-0"]} in sent


def test_an_instance_that_ended_hours_ago_is_not_waited_for(aws, script, pauses, monkeypatch):
    script(("terminate_instances", "InvalidInstanceID.NotFound"), ("describe_instances", listed()))
    cleaner = Removal(aws, LABEL.name, [INSTANCE], print)
    cleaner.expect(INSTANCE, "i-0")
    monkeypatch.setattr("paceline.launch.platforms.ec2.aws.LAG_SECONDS", 0)
    cleaner.remove_all()
    assert pauses == []
