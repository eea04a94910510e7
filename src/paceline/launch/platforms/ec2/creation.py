"""Creates what a plan asks for, in whichever zone has room."""

import secrets
from dataclasses import dataclass

from paceline.errors import PacelineError
from paceline.launch.platforms.ec2.aws import (
    INSTANCE,
    KEY_PAIR,
    PLACEMENT_GROUP,
    SECURITY_GROUP,
    SPOT_REQUEST,
    Aws,
    AwsError,
    ClusterTags,
    Removal,
    Reply,
)
from paceline.launch.platforms.ec2.options import Ec2Options
from paceline.launch.platforms.ec2.planning import InstanceGroup, Plan

START_SECONDS = 600.0

_NOT_KNOWN_YET = {
    "InvalidGroup.NotFound",
    "InvalidSecurityGroupID.NotFound",
    "InvalidKeyPair.NotFound",
    "InvalidPlacementGroup.Unknown",
}
_NO_CAPACITY = {
    "InsufficientInstanceCapacity",
    "InsufficientHostCapacity",
    "InsufficientCapacity",
    "InsufficientFreeAddressesInSubnet",
    "InvalidPlacementGroup.InUse",  # EC2 still ties the group to the zone that was tried before.
    "UnfulfillableCapacity",
    "SpotMaxPriceTooLow",
    "Unsupported",
    "Server.InsufficientInstanceCapacity",  # These three are why an instance ended before it ran.
    "Server.SpotInstanceShutdown",
    "Server.SpotInstanceTermination",
}


def ssh_rule(options: Ec2Options) -> Reply:
    return {"IpProtocol": "tcp", "FromPort": 22, "ToPort": 22, "IpRanges": [{"CidrIp": str(options.ssh_range)}]}


@dataclass(frozen=True)
class CreateRequests:
    """The parameters of each call that creates something. The dry run and the real call share them."""

    plan: Plan
    tags: ClusterTags

    @property
    def name(self) -> str:
        return self.tags.name

    def key_pair(self, public_key: str) -> Reply:
        tags = self.tags.specifications("key-pair")
        return {"KeyName": self.name, "PublicKeyMaterial": public_key.encode(), "TagSpecifications": tags}

    def security_group(self) -> Reply:
        return {
            "GroupName": self.name,
            "Description": "One paceline job",
            "VpcId": self.plan.subnets[0]["VpcId"],
            "TagSpecifications": self.tags.specifications("security-group"),
        }

    def rules(self, group_id: str) -> Reply:
        itself = {"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": group_id}]}
        tags = self.tags.specifications("security-group-rule")
        return {"GroupId": group_id, "IpPermissions": [itself, ssh_rule(self.plan.options)], "TagSpecifications": tags}

    def placement_group(self) -> Reply:
        tags = self.tags.specifications("placement-group")
        return {"GroupName": self.name, "Strategy": "cluster", "TagSpecifications": tags}

    def instances(self, group: InstanceGroup, subnet: Reply, group_id: str | None = None) -> Reply:
        options = self.plan.options
        card = {"DeviceIndex": 0, "SubnetId": subnet["SubnetId"], "DeleteOnTermination": True}
        if group_id:
            card["Groups"] = [group_id]
        if not options.is_inside_vpc:
            card["AssociatePublicIpAddress"] = True
        tagged = ["instance", "volume", "network-interface", *["spot-instances-request"] * options.spot]
        parameters = {
            "ImageId": self.plan.ami["ImageId"],
            "InstanceType": group.type,
            "MinCount": group.count,
            "MaxCount": group.count,
            "NetworkInterfaces": [card],
            "BlockDeviceMappings": self._disks(group),
            "InstanceInitiatedShutdownBehavior": "stop",  # The disk may hold the only copy of the results.
            "MetadataOptions": {"HttpTokens": "required"},
            "TagSpecifications": self.tags.specifications(*tagged, role=group.role),
        }
        if options.spot:
            # Only the instance of a persistent request can be stopped.
            spot = {"SpotInstanceType": "persistent", "InstanceInterruptionBehavior": "stop"}
            parameters["InstanceMarketOptions"] = {"MarketType": "spot", "SpotOptions": spot}
        if profile := options.instance_profile:
            parameters["IamInstanceProfile"] = {"Arn" if profile.startswith("arn:") else "Name": profile}
        return parameters

    def _disks(self, group: InstanceGroup) -> list[Reply]:
        """An AMI may ask for its volumes to outlive the instance."""
        ami = self.plan.ami
        disks: Reply = {disk["DeviceName"]: {} for disk in ami["BlockDeviceMappings"] if "Ebs" in disk}
        # gp3 allows 1 MiB/s for every 4 IOPS.
        speed = {"Throughput": group.disk_mib_per_second, "Iops": max(3000, 4 * group.disk_mib_per_second)}
        disks[ami["RootDeviceName"]] = {"VolumeSize": self.plan.disk_gib, "VolumeType": "gp3", **speed}
        common = {"DeleteOnTermination": True, "Encrypted": True}
        return [{"DeviceName": name, "Ebs": disk | common} for name, disk in disks.items()]


class _NoCapacity(Exception):
    pass


class Creation:
    """However `run` ends, `removal` knows of all that it may have made."""

    def __init__(self, aws: Aws, requests: CreateRequests, removal: Removal) -> None:
        self._aws, self._requests, self._removal, self._notify = aws, requests, removal, removal.notify
        self._plan = requests.plan
        self._group_id = ""
        self._boot: Reply = {}

    def run(self, public_key: str, user_data: str) -> list[Reply]:
        """The running instances, the workers' first."""
        requests = self._requests
        self._create("import_key_pair", requests.key_pair(public_key))
        self._removal.expect(KEY_PAIR, requests.name)
        self._group_id = self._create("create_security_group", requests.security_group())["GroupId"]
        self._removal.expect(SECURITY_GROUP, self._group_id)
        self._aws.call("authorize_security_group_ingress", retry_on=_NOT_KNOWN_YET, **requests.rules(self._group_id))
        self._boot = {"KeyName": requests.name, "UserData": user_data}
        for grouped in [True, False] if self._make_placement_group() else [False]:
            for subnet in self._plan.subnets:
                try:
                    return self._start_all(subnet, grouped)
                except _NoCapacity as shortage:
                    where = " in a placement group" * grouped
                    self._notify(f"{subnet['AvailabilityZone']} has no room{where}: {shortage}")
                    self._removal.end_instances()
        raise PacelineError(
            f"EC2 has no room for {self._plan} now. Try later, or with fewer instances, another type or another "
            f"region{', or without --spot' * self._plan.options.spot}."
        )

    def _make_placement_group(self) -> bool:
        if not self._plan.placement_group:
            return False
        try:
            self._create("create_placement_group", self._requests.placement_group())
        except AwsError as error:
            self._notify(f"warning: going on without a placement group. {error}")
            return False
        self._removal.expect(PLACEMENT_GROUP, self._requests.name)
        return True

    def _start_all(self, subnet: Reply, grouped: bool) -> list[Reply]:
        workers, *others = self._plan.groups
        ids = self._start(workers, subnet, grouped)
        for servers in others:
            try:
                ids += self._start(servers, subnet, grouped and servers.can_cluster)
            except _NoCapacity:
                if not (grouped and servers.can_cluster):
                    raise
                # Capacity for the workers is scarce, so keep them. The same zone is close enough for the servers.
                self._notify("the placement group has no room for the servers, which go beside it")
                ids += self._start(servers, subnet, grouped=False)
        self._notify(f"waiting for {self._plan} in {subnet['AvailabilityZone']}")
        return self._wait_until_running(ids)

    def _start(self, group: InstanceGroup, subnet: Reply, grouped: bool) -> list[str]:
        # With the token, a request that is sent again starts nothing more.
        parameters = self._requests.instances(group, subnet, self._group_id) | self._boot
        parameters["ClientToken"] = secrets.token_hex(16)
        if grouped:
            parameters["Placement"] = {"GroupName": self._requests.name}
        try:
            started = self._create("run_instances", parameters)["Instances"]
        except AwsError as error:
            if error.code in _NO_CAPACITY:
                raise _NoCapacity(f"{error.code} for {group}") from error
            raise
        ids = [instance["InstanceId"] for instance in started]
        self._removal.expect(INSTANCE, *ids)
        self._removal.expect(SPOT_REQUEST, *filter(None, (instance.get(SPOT_REQUEST.id_key) for instance in started)))
        return ids

    def _wait_until_running(self, ids: list[str]) -> list[Reply]:
        for _ in self._aws.attempts(START_SECONDS):
            listed = self._aws.instances_of(self._requests.name)
            ours = [listed[instance_id] for instance_id in ids if instance_id in listed]
            for instance in ours:
                if ending := why_ended(instance):
                    if instance.get("StateReason", {}).get("Code") in _NO_CAPACITY:
                        raise _NoCapacity(ending)
                    raise PacelineError(f"{ending}, before it ran. Fix that, and launch again.")
            late = set(ids) - {found["InstanceId"] for found in ours if self._is_up(found)}
            if not late:
                return ours
        raise PacelineError(f"{min(late)} is not running with an address after {START_SECONDS:g} s. Launch again.")

    def _is_up(self, instance: Reply) -> bool:
        return instance["State"]["Name"] == "running" and bool(address_of(instance, self._plan.options.is_inside_vpc))

    def _create(self, operation: str, parameters: Reply) -> Reply:
        try:
            return self._aws.call(operation, retry_on=_NOT_KNOWN_YET, **parameters)
        except AwsError as error:
            # A duplicate is our own, from a try whose reply was lost.
            if error.code.endswith(".Duplicate") or (error.is_server_fault and error.code not in _NO_CAPACITY):
                self._removal.expect_the_unknown()
            raise
        except PacelineError:
            self._removal.expect_the_unknown()
            raise


def address_of(instance: Reply, private: bool) -> str:
    return str(instance.get("PrivateIpAddress" if private else "PublicIpAddress") or "")


def why_ended(instance: Reply) -> str | None:
    if (state := instance["State"]["Name"]) in ("pending", "running"):
        return None
    reason = instance.get("StateReason", {}).get("Message") or "no error message"
    return f"{instance['InstanceId']} is {state} ({reason.rstrip('.')})"
