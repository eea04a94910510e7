"""Plans what to start, with calls to AWS that create nothing."""

import math
import re
from collections import Counter
from dataclasses import dataclass

from paceline.errors import InputError, PacelineError
from paceline.launch.hosts import MAX_HOSTS, Hostfile, placeholder_hosts
from paceline.launch.platforms.ec2.aws import (
    NOT_PERMITTED,
    Aws,
    AwsError,
    Reply,
)
from paceline.launch.platforms.ec2.options import Ec2Options
from paceline.launch.spec import JobSpec

SPARE_DISK_GIB = 100
MAX_DISK_GIB = 16384

# It has NVIDIA's driver, Docker and Python 3.12.
DEFAULT_AMI = "/aws/service/deeplearning/ami/{architecture}/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id"
_TOO_OLD_FOR_ITS_DRIVER = re.compile(r"[pg][23]\D")

# The codes for on-demand and for spot, by how a type's name begins. EC2 itself judges rarer families.
_CODES = {
    r"(a|c|d|h|i|im|is|m|r|t|z)\d": ("L-1216C47A", "L-34B43A08"),
    r"(g|gr|vt)\d": ("L-DB2E81BA", "L-3819A6DF"),
    r"p[2-4]": ("L-417A185B", "L-7212CCBC"),
    r"p\d": ("L-417A185B", None),  # Some accounts have a spot quota for P5 alone.
}


@dataclass(frozen=True)
class InstanceGroup:
    """The instances of one role, which are started together or not at all."""

    role: str
    count: int
    type: str
    architecture: str
    vcpus: int
    gpus: int
    can_cluster: bool

    @property
    def disk_mib_per_second(self) -> int:
        """gp3's default of 125 is about what one GPU reads in JPEGs."""
        return min(1000, max(125, 250 * self.gpus))

    def __str__(self) -> str:
        return f"{self.count} x {self.type}"


@dataclass(frozen=True)
class Plan:
    options: Ec2Options
    shape: Hostfile
    groups: list[InstanceGroup]
    """The workers' group is first."""
    ami: Reply
    disk_gib: int
    subnets: list[Reply]
    """The subnets, in the order in which to try them.

    The whole job goes into one, since traffic between zones is slower and is billed.
    """
    placement_group: bool

    def __str__(self) -> str:
        return " and ".join(map(str, self.groups))


def make_plan(aws: Aws, options: Ec2Options, spec: JobSpec, upload_bytes: int) -> Plan:
    shape = placeholder_hosts(spec.workers, spec.servers, options.workers_per_host or 1)
    if len(shape.hosts) > MAX_HOSTS:
        raise InputError(f"the job needs {len(shape.hosts)} instances, and the limit is {MAX_HOSTS}. Lower -n or -s.")
    workers = _instance_group(aws, options, "worker", len(shape.slots), "--instance-type", options.instance_type)
    if _TOO_OLD_FOR_ITS_DRIVER.match(workers.type) and not options.ami:
        raise InputError(
            f"the default AMI's open-source driver does not support the GPUs of {workers.type}. "
            "Choose a newer --instance-type, such as g6.xlarge, or an --ami with NVIDIA's proprietary driver."
        )
    groups = [workers]
    if count := len(shape.server_slots):
        server_type = options.server_instance_type or workers.type
        groups.append(_instance_group(aws, options, "server", count, "--server-instance-type", server_type))
    ami = _find_ami(aws, options.ami or _default_ami(aws, workers.architecture), groups)
    return Plan(
        options,
        shape,
        groups,
        ami,
        disk_gib=_disk_gib(ami, options.disk_gib, upload_bytes / 2**30),
        subnets=_find_subnets(aws, options.subnet, groups),
        # EC2 puts no spot instance in a placement group if it is to be stopped, and not terminated, when taken back.
        placement_group=workers.can_cluster and len(shape.hosts) > 1 and not options.spot,
    )


def _instance_group(
    aws: Aws, options: Ec2Options, role: str, count: int, flag: str, typed: str | None
) -> InstanceGroup:
    name = (typed or "").strip().lower()
    offered = aws.describe("describe_instance_types", "InstanceTypes", {"instance-type": [name]})
    if not (found := next((found for found in offered if found["InstanceType"] == name), None)):
        raise InputError(f"{aws.region} has no instance type {typed!r}. Correct {flag}, or change AWS_REGION.")
    market = "spot" if options.spot else "on-demand"
    if market not in found["SupportedUsageClasses"]:
        raise InputError(f"{name} is not sold as {market}. Choose another {flag}, or another market.")
    return InstanceGroup(
        role,
        count,
        name,
        architecture="arm64" if "arm64" in found["ProcessorInfo"]["SupportedArchitectures"] else "x86_64",
        vcpus=found["VCpuInfo"]["DefaultVCpus"],
        gpus=sum(gpu["Count"] for gpu in found.get("GpuInfo", {}).get("Gpus", []) if gpu["Manufacturer"] == "NVIDIA"),
        can_cluster="cluster" in found.get("PlacementGroupInfo", {}).get("SupportedStrategies", []),
    )


def _default_ami(aws: Aws, architecture: str) -> str:
    name = DEFAULT_AMI.format(architecture=architecture)
    try:
        return str(aws.call("get_parameter", "ssm", Name=name)["Parameter"]["Value"])
    except AwsError as error:
        if error.code in {"ParameterNotFound", *NOT_PERMITTED}:
            raise InputError(f"cannot look up the default AMI, {name}: {error} Or name one with --ami.") from error
        raise


def _find_ami(aws: Aws, ami_id: str, groups: list[InstanceGroup]) -> Reply:
    filters = {"image-id": [ami_id.strip()], "state": ["available"]}
    if len(found := aws.describe("describe_images", "Images", filters, IncludeDeprecated=True)) != 1:
        raise InputError(f"{aws.region} has no AMI {ami_id!r} that you may use. Give --ami an id of this region.")
    (ami,) = found
    if ami.get("Platform", "").lower() == "windows" or ami["RootDeviceType"] != "ebs":
        raise InputError(f"{ami_id} is not Linux on an EBS volume. Choose another --ami.")
    for group in groups:
        if group.architecture != ami["Architecture"]:
            raise InputError(
                f"{group.type} is {group.architecture}, and the AMI {ami_id} is {ami['Architecture']}. "
                "Give workers, servers and --ami one architecture."
            )
    return ami


def _disk_gib(ami: Reply, wanted_gib: int | None, upload_gib: float) -> int:
    disks = {disk["DeviceName"]: disk for disk in ami["BlockDeviceMappings"]}
    least_gib: int = disks[ami["RootDeviceName"]]["Ebs"]["VolumeSize"]
    if wanted_gib and wanted_gib < least_gib:
        raise InputError(f"--disk-gib {wanted_gib} is less than the {least_gib} GiB of {ami['ImageId']}. Raise it.")
    disk_gib = wanted_gib or min(MAX_DISK_GIB, least_gib + round(upload_gib) + SPARE_DISK_GIB)
    if disk_gib < least_gib + math.floor(upload_gib):
        raise InputError(
            f"a disk of {disk_gib} GiB cannot hold the AMI's {least_gib} GiB and the {upload_gib:.0f} GiB to be sent. "
            "Raise --disk-gib, or send less."
        )
    return disk_gib


def _find_subnets(aws: Aws, subnet_id: str | None, groups: list[InstanceGroup]) -> list[Reply]:
    filters = {"subnet-id": [subnet_id.strip()]} if subnet_id else {"default-for-az": ["true"]}
    subnets = aws.describe("describe_subnets", "Subnets", filters)
    if not subnets or (subnet_id and len(subnets) > 1):
        what = f"subnet {subnet_id!r}" if subnet_id else "default VPC"
        raise InputError(f"{aws.region} has no {what}. Give --subnet the id of one in this region.")
    types = sorted({group.type for group in groups})
    offers = aws.describe(
        "describe_instance_type_offerings",
        "InstanceTypeOfferings",
        {"instance-type": types},
        LocationType="availability-zone",
    )
    zones = set.intersection(*({offer["Location"] for offer in offers if offer["InstanceType"] == t} for t in types))
    if not (subnets := [subnet for subnet in subnets if subnet["AvailabilityZone"] in zones]):
        where = f"the zone of {subnet_id} does not offer" if subnet_id else "no zone with a default subnet offers"
        fix = f"Give --subnet one in {' or '.join(sorted(zones))}." if zones else "Choose another instance type."
        raise InputError(f"{where} {' and '.join(types)}. {fix}")
    count = sum(group.count for group in groups)
    if not (subnets := [subnet for subnet in subnets if subnet["AvailableIpAddressCount"] >= count]):
        raise InputError(f"no subnet has {count} free addresses. Give --subnet a larger one, or lower -n or -s.")
    return sorted(subnets, key=lambda subnet: subnet["AvailabilityZone"])


def check_quotas(aws: Aws, plan: Plan) -> list[str]:
    """Refuse a job that does not fit beside what runs already. Returns warnings."""
    spot = plan.options.spot
    wanted, used = Counter[str | None](), Counter[str | None]()
    for group in plan.groups:
        wanted[_code(group.type, spot)] += group.count * group.vcpus
    for instance in aws.instances({"instance-state-name": ["pending", "running"]}):
        if instance.get("InstanceLifecycle") == ("spot" if spot else None) and (cpus := instance.get("CpuOptions")):
            used[_code(instance["InstanceType"], spot)] += cpus["CoreCount"] * cpus["ThreadsPerCore"]
    for code in filter(None, wanted):
        try:
            quota = aws.call("get_service_quota", "service-quotas", ServiceCode="ec2", QuotaCode=code)["Quota"]
        except AwsError as error:
            return [f"the quota of vCPUs is unchecked, since {error.permission} failed with {error.code}."]
        except PacelineError:
            return ["the quota of vCPUs is unchecked, since Service Quotas cannot be reached."]
        if wanted[code] + used[code] > quota["Value"]:
            raise InputError(
                f"the job needs {wanted[code]} vCPUs, {used[code]} are in use, and the quota "
                f"{quota['QuotaName']!r} is {quota['Value']:.0f} in {aws.region}. "
                f"Ask for fewer instances, or raise {code} in Service Quotas."
            )
    return []


def _code(instance_type: str, spot: bool) -> str | None:
    return next((codes[spot] for start, codes in _CODES.items() if re.match(start, instance_type)), None)
