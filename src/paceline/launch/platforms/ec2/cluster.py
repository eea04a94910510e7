"""A job's cluster: creating it, releasing it, and listing, fetching or removing it later with `paceline ec2`."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from paceline.errors import InputError, PacelineError
from paceline.launch.hosts import Host, Hostfile
from paceline.launch.jobs import JobFolder
from paceline.launch.platforms.ec2 import access
from paceline.launch.platforms.ec2.access import USER, InstanceSsh, Keys, cancel_all, user_data
from paceline.launch.platforms.ec2.aws import (
    CLUSTER,
    FORMAT,
    INSTANCE,
    KINDS,
    NOT_PERMITTED,
    PLACEMENT_GROUP,
    SECURITY_GROUP,
    SPOT_REQUEST,
    Aws,
    AwsError,
    ClusterTags,
    Kind,
    Removal,
    Reply,
    Resource,
    find_resources,
    summarize_resources,
)
from paceline.launch.platforms.ec2.creation import (
    START_SECONDS,
    CreateRequests,
    Creation,
    Plan,
    address_of,
    instances_of,
    ssh_rule,
    why_ended,
)
from paceline.launch.platforms.ec2.destination import FetchRecord
from paceline.launch.platforms.ec2.options import MARGIN, Ec2Options
from paceline.launch.platforms.ec2.results import Results
from paceline.text import format_list

_ROW = "{:<20} {:<19} {:<24} {:<21} {}"


class Ec2Cluster:
    """The cluster of a job that this process is running."""

    def __init__(self, aws: Aws, plan: Plan, job: JobFolder) -> None:
        self._aws, self._plan, self._job = aws, plan, job
        self._tags = ClusterTags.new(timedelta(hours=plan.options.max_hours) + MARGIN)
        optional = {PLACEMENT_GROUP: plan.placement_group, SPOT_REQUEST: plan.options.spot}
        kinds = [kind for kind in KINDS if optional.get(kind, True)]
        self._removal = Removal(aws, self._tags.name, kinds, self.notify)
        self.instance_ids: dict[Host, str] = {}
        self.name = self._tags.name
        self.keys = Keys(job, self.name)
        self.ssh = InstanceSsh(plan.options, self.keys)

    async def begin(self) -> Hostfile:
        """Return once the instances run. However this ends, call `end` when its thread has."""
        self.keys.make()
        self._job.notify(f"creating {self._tags.name} in {self._aws.region}")
        creation = Creation(self._aws, CreateRequests(self._plan, self._tags), self._removal, self._job.notify)
        boot = user_data(self.keys, self._tags.deadline)
        try:
            instances = await asyncio.to_thread(creation.run, self.keys.read("user.pub"), boot)
        except asyncio.CancelledError:
            self._aws.interruption.set()
            raise
        for instance in instances:
            host = Host(address_of(instance, self._plan.options.is_inside_vpc), USER)
            self.instance_ids[host] = instance["InstanceId"]
        shape, hosts = self._plan.shape, iter(self.instance_ids)
        slots = {next(hosts): count for count in shape.slots.values()}
        return Hostfile(self._tags.name, slots, server_slots=dict.fromkeys(hosts, 1))

    def notify(self, text: str) -> None:
        with suppress(PacelineError):  # A full disk on this machine must not prevent the instances' removal.
            self._job.notify(text)

    def find_ended(self) -> dict[Host, str]:
        """The hosts that no longer run, and EC2's reasons. Empty if EC2 cannot be asked."""
        with suppress(PacelineError):
            listed = instances_of(self._aws, self._tags.name)
            endings = {
                host: why_ended(listed[instance_id]) if instance_id in listed else None
                for host, instance_id in self.instance_ids.items()
            }
            return {host: why for host, why in endings.items() if why}
        return {}

    def end(self, unfetched: Collection[str]) -> list[str]:
        self._aws.interruption.clear()
        return release_cluster(self._removal, self.ssh, self.keys, self.instance_ids, unfetched, self.notify)


def release_cluster(
    removal: Removal,
    ssh: InstanceSsh,
    keys: Keys,
    hosts: Collection[Host],
    unfetched: Collection[str],
    notify: Callable[[str], None],
) -> list[str]:
    """Remove the cluster, or else stop its `unfetched` instances and terminate the others. Returns what went wrong."""
    problems, kept = [], list(unfetched)
    try:
        kept = removal.stop_and_keep(unfetched) if unfetched else []
        if not kept:
            removal.remove_all()
            keys.delete()
            notify(f"removed {removal.name}")
    except PacelineError as error:
        were_reached = bool(hosts) and asyncio.run(access.end_leases(ssh, hosts))
        when = "now" if were_reached else f"within {access.LEASE_SECONDS // 60} minutes"
        problems.append(f"{error} Any instance that still runs stops itself {when}, and then only its disk is billed.")
    if kept:
        notify(
            f"keeping the disk of {format_list(kept)}, which is billed until you run {removal.command('fetch')}. "
            "Add --ssh-from if this machine's address has changed."
        )
    return problems


class ListedCluster(NamedTuple):
    tags: ClusterTags
    resources: list[Resource]
    job: JobFolder | None
    """Its job, if that was launched from this machine."""

    @property
    def is_left_over(self) -> bool:
        return not self.job.is_running() if self.job else self.tags.deadline < datetime.now(UTC)

    @property
    def kinds(self) -> list[Kind]:
        return [kind for kind in KINDS if any(resource.reference.kind is kind for resource in self.resources)]

    @property
    def may_hold_results(self) -> bool:
        instances = {resource.reference.id for resource in self.resources if resource.reference.kind is INSTANCE}
        if not self.job:  # Only the launcher's machine knows what was fetched.
            return bool(instances)
        record = FetchRecord.load(Keys(self.job, self.tags.name).record_file)
        return bool(record and instances.intersection(record.unfetched))

    @property
    def state(self) -> str:
        if not self.is_left_over:
            return f"used by job {self.job.name}" if self.job else "launched elsewhere"
        return "holds results" if self.may_hold_results else "left over"


def find_clusters(aws: Aws, notify: Callable[[str], None]) -> list[ListedCluster]:
    found = defaultdict(list)
    for kind in KINDS:
        try:
            for resource in find_resources(aws, kind):
                if not resource.is_gone:
                    found[resource.tags.name].append(resource)
        except AwsError as error:
            if kind not in (PLACEMENT_GROUP, SPOT_REQUEST) or error.code not in NOT_PERMITTED:
                raise
            # Whoever may not list those has made none.
            notify(f"warning: {kind.noun}s are not listed, since {error.permission} failed with {error.code}.")
    billed = aws.instances({"tag-key": [CLUSTER], "instance-state-name": ["pending", "running", "stopping", "stopped"]})
    if unread := [instance["InstanceId"] for instance in billed if not ClusterTags.read(instance)]:
        notify(f"warning: leaving out {format_list(unread)}, whose tags are not in format {FORMAT}. Upgrade paceline.")
    jobs = JobFolder.all()
    clusters = [
        ListedCluster(things[0].tags, things, next((job for job in jobs if Keys(job, name).exist()), None))
        for name, things in found.items()
    ]
    return sorted(clusters, key=lambda cluster: cluster.tags.deadline)


def tabulate_clusters(clusters: list[ListedCluster]) -> str:
    rows = [("CLUSTER", "STATE", "OWNER", "DEADLINE", "RESOURCES")]
    for cluster in clusters:
        name, owner, deadline = cluster.tags
        rows.append(
            (name, cluster.state, owner, f"{deadline:%Y-%m-%d %H:%M} UTC", summarize_resources(cluster.resources))
        )
    return "\n".join(_ROW.format(*row) for row in rows)


def choose_clusters(clusters: list[ListedCluster], names: list[str], region: str) -> list[ListedCluster]:
    """Those named, or else those that are left over."""
    by_name = {cluster.tags.name: cluster for cluster in clusters}
    for name in names:
        if name not in by_name:
            raise InputError(f"{region} has no cluster {name!r}. `paceline ec2 list` shows those of AWS_REGION.")
        if (job := by_name[name].job) and job.is_running():
            raise InputError(f"job {job.name} is using {name}. `paceline stop {job.name}` fetches its results first.")
    return [cluster for name, cluster in by_name.items() if (name in names if names else cluster.is_left_over)]


def without_results(
    clusters: list[ListedCluster], were_named: bool, notify: Callable[[str], None]
) -> list[ListedCluster]:
    """Those that can be removed without loss. Any other is an error if the user named it, and else is left out."""
    for tags, _, job in (cluster for cluster in clusters if cluster.may_hold_results):
        problem = (
            f"{tags.name} may hold results that were not fetched. Run `paceline ec2 fetch {tags.name}`"
            f"{'' if job else f' as {tags.owner}'}, or add --discard-results to delete them."
        )
        if were_named:
            raise InputError(problem)
        notify(f"warning: {problem}")
    return [cluster for cluster in clusters if not cluster.may_hold_results]


def remove_clusters(aws: Aws, clusters: list[ListedCluster], notify: Callable[[str], None]) -> None:
    problems = []
    for cluster in clusters:
        tags, _, job = cluster
        try:
            Removal(aws, tags.name, cluster.kinds, notify).remove_all()
        except PacelineError as error:
            problems.append(str(error))
            continue
        if job:
            Keys(job, tags.name).delete()
        notify(f"removed {tags.name}")
    if problems:
        raise PacelineError("\n".join(problems))


class Recovery:
    """`paceline ec2 fetch`: start the instances that were kept, fetch their results, and remove the cluster."""

    def __init__(
        self, aws: Aws, cluster: ListedCluster, ssh_from: str | None, into: Path | None, notify: Callable[[str], None]
    ) -> None:
        self._aws, self._cluster, self._name, self._notify = aws, cluster, cluster.tags.name, notify
        if not cluster.job:
            raise InputError(f"{self._name} was launched by {cluster.tags.owner}, who has its keys. Fetch it there.")
        self._job, self._keys = cluster.job, Keys(cluster.job, self._name)
        record = FetchRecord.load(self._keys.record_file)
        if not (record and cluster.may_hold_results):
            raise InputError(f"{self._name} holds no unfetched results. Run `paceline ec2 remove {self._name}`.")
        existing = {resource.reference.id for resource in cluster.resources if not resource.is_going}
        if lost := [instance_id for instance_id in record.unfetched if instance_id not in existing]:
            notify(f"warning: the results on {format_list(lost)} are lost, since something else terminated it.")
            record.unfetched = [instance_id for instance_id in record.unfetched if instance_id in existing]
        self._record = record
        self._options = Ec2Options(**record.flags)
        if ssh_from:
            self._options = replace(self._options, ssh_from=ssh_from)
            record.flags["ssh_from"] = ssh_from
        self._into = into and into.absolute()
        self._ssh = InstanceSsh(self._options, self._keys)
        self._instance_ids: dict[Host, str] = {}

    def run(self) -> None:
        """However this ends, the instances are removed or stopped again."""
        self._open_ssh()
        problems = []
        try:
            problems += self._start()
            problems += asyncio.run(self._fetch())
        except PacelineError as error:
            problems.append(str(error))
        finally:
            removal = Removal(self._aws, self._name, self._cluster.kinds, self._notify)
            problems += release_cluster(
                removal, self._ssh, self._keys, self._instance_ids, self._record.unfetched, self._notify
            )
        if problems:
            raise PacelineError("\n".join(problems))

    def _open_ssh(self) -> None:
        for reference, *_ in self._cluster.resources:
            if reference.kind is SECURITY_GROUP:
                rule = ssh_rule(self._options)
                try:
                    self._aws.call("authorize_security_group_ingress", GroupId=reference.id, IpPermissions=[rule])
                except AwsError as error:
                    if error.code != "InvalidPermission.Duplicate":
                        raise

    def _start(self) -> list[str]:
        """Returns why some could not be started. One instance that EC2 has no room for does not hold up the others."""
        refusals: dict[str, str] = {}
        started = set()
        self._notify(f"starting the instances of {self._name}")
        for _ in self._aws.attempts(START_SECONDS):
            wanted = {key: instance for key, instance in self._kept().items() if key not in refusals}
            for instance_id, instance in wanted.items():
                if instance["State"]["Name"] == "stopped" and instance_id not in started:
                    try:
                        self._aws.call("start_instances", InstanceIds=[instance_id])
                        started.add(instance_id)
                    except AwsError as error:
                        if error.code != "IncorrectSpotRequestState":  # That lasts a while after a stop.
                            refusals[instance_id] = f"cannot start {instance_id} now: {error}"
            self._instance_ids = {
                Host(address, USER): instance_id
                for instance_id, instance in wanted.items()
                if instance["State"]["Name"] == "running"
                and (address := address_of(instance, self._options.is_inside_vpc))
            }
            if not (late := sorted(wanted.keys() - refusals.keys() - set(self._instance_ids.values()))):
                return list(refusals.values())
        why = " Only EC2 can start a spot instance that it took back." * self._options.spot
        return [*refusals.values(), f"{format_list(late)} did not start in {START_SECONDS:g} s.{why} Try again later."]

    def _kept(self) -> dict[str, Reply]:
        listed = instances_of(self._aws, self._name)
        return {instance_id: listed[instance_id] for instance_id in self._record.unfetched if instance_id in listed}

    async def _fetch(self) -> list[str]:
        ssh, hosts, file = self._ssh, self._instance_ids, self._keys.record_file
        results = Results(ssh, hosts, self._record, file, self._job, self._notify, self._into)
        renewing = asyncio.create_task(access.renew_leases(ssh, hosts))
        try:
            # A host that never answers does not hold up the others, and the fetch then names it.
            await asyncio.gather(*(ssh.wait_for_ssh(host, self._notify) for host in hosts), return_exceptions=True)
            await results.fetch_all(find_ended=dict)
        finally:
            await cancel_all([renewing])
        return results.problems()
