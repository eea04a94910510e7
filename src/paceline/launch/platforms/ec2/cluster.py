"""A job's cluster: releasing it, and listing, fetching or removing it later with `paceline ec2`."""

import asyncio
from collections import Counter, defaultdict
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from paceline import log
from paceline.errors import InputError, PacelineError
from paceline.launch.hosts import Host
from paceline.launch.jobs import JobFolder
from paceline.launch.platforms.ec2 import access
from paceline.launch.platforms.ec2.access import USER, InstanceSsh, Keys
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
    Resource,
    find_resources,
)
from paceline.launch.platforms.ec2.creation import START_SECONDS, address_of, ssh_rule
from paceline.launch.platforms.ec2.destination import FetchRecord
from paceline.launch.platforms.ec2.options import Ec2Options
from paceline.launch.platforms.ec2.results import Results
from paceline.launch.transport import in_background
from paceline.text import format_count, format_list

_ROW = "{:<20} {:<19} {:<24} {:<21} {}"


class Cluster:
    """The instances of one job, while this process uses them."""

    def __init__(self, removal: Removal, options: Ec2Options, job: JobFolder) -> None:
        self.removal, self.name, self.notify = removal, removal.name, removal.notify
        self.ssh = InstanceSsh(options, Keys(job, self.name))
        self.record: FetchRecord | None = None
        """None until the instances may hold results."""

    def release(self) -> list[str]:
        """Remove the cluster, or else stop its unfetched instances and terminate the others. Return what went wrong."""
        problems, kept = [], list(self.record.unfetched if self.record else [])
        try:
            if not (kept := kept and self.removal.stop_and_keep(kept)):
                self.removal.remove_all()
                self.ssh.keys.delete()
                self.notify(f"removed {self.name}")
        except PacelineError as error:
            were_reached = bool(self.ssh.instance_ids) and asyncio.run(self.ssh.set_leases(0))
            when = "now" if were_reached else f"within {access.LEASE_SECONDS // 60} minutes"
            outlook = f"Any instance that still runs stops itself {when}, and then only its disk is billed."
            problems.append(f"{error} {outlook}")
        if kept:
            self.notify(
                f"keeping the disk of {format_list(kept)}, which is billed until you run "
                f"{self.removal.command('fetch')}. Add --ssh-from if this machine's address has changed."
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


def find_clusters(aws: Aws) -> list[ListedCluster]:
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
            log.warning(f"warning: {kind.noun}s are not listed, since {error.permission} failed with {error.code}.")
    billed = aws.instances({"tag-key": [CLUSTER], "instance-state-name": ["pending", "running", "stopping", "stopped"]})
    if unread := [instance["InstanceId"] for instance in billed if not ClusterTags.read(instance)]:
        log.warning(
            f"warning: leaving out {format_list(unread)}, whose tags are not in format {FORMAT}. Upgrade paceline."
        )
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
        counts = Counter(resource.reference.kind for resource in cluster.resources)
        resources = ", ".join(format_count(counts[kind], kind.noun) for kind in cluster.kinds)
        rows.append((name, cluster.state, owner, f"{deadline:%Y-%m-%d %H:%M} UTC", resources))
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


def without_results(clusters: list[ListedCluster], were_named: bool) -> list[ListedCluster]:
    """Those that can be removed without loss. Any other is an error if the user named it, and else is left out."""
    for tags, _, job in (cluster for cluster in clusters if cluster.may_hold_results):
        problem = (
            f"{tags.name} may hold results that were not fetched. Run `paceline ec2 fetch {tags.name}`"
            f"{'' if job else f' as {tags.owner}'}, or add --discard-results to delete them."
        )
        if were_named:
            raise InputError(problem)
        log.warning(f"warning: {problem}")
    return [cluster for cluster in clusters if not cluster.may_hold_results]


def remove_clusters(aws: Aws, clusters: list[ListedCluster]) -> None:
    problems = []
    for cluster in clusters:
        tags, _, job = cluster
        try:
            Removal(aws, tags.name, cluster.kinds, log.warning).remove_all()
        except PacelineError as error:
            problems.append(str(error))
            continue
        if job:
            Keys(job, tags.name).delete()
        log.warning(f"removed {tags.name}")
    if problems:
        raise PacelineError("\n".join(problems))


class Recovery(Cluster):
    """`paceline ec2 fetch`: start the instances that were kept, fetch their results, and remove the cluster."""

    record: FetchRecord

    def __init__(self, aws: Aws, cluster: ListedCluster, ssh_from: str | None) -> None:
        (name, owner, _), self._resources, job = cluster
        if not job:
            raise InputError(f"{name} was launched by {owner}, who has its keys. Fetch it there.")
        record = FetchRecord.load(Keys(job, name).record_file)
        if not (record and cluster.may_hold_results):
            raise InputError(f"{name} holds no unfetched results. Run `paceline ec2 remove {name}`.")
        existing = {resource.reference.id for resource in self._resources if not resource.is_going}
        if lost := [instance_id for instance_id in record.unfetched if instance_id not in existing]:
            log.warning(f"warning: the results on {format_list(lost)} are lost, since something else terminated it.")
            record.unfetched = [instance_id for instance_id in record.unfetched if instance_id in existing]
        record.flags["ssh_from"] = ssh_from or record.flags["ssh_from"]
        self._aws, self._job, self._options = aws, job, Ec2Options(**record.flags)
        super().__init__(Removal(aws, name, cluster.kinds, log.warning), self._options, job)
        self.record = record

    def run(self, into: Path | None) -> None:
        """However this ends, the instances are removed or stopped again."""
        self._open_ssh()
        problems = []
        try:
            problems += self._start()
            problems += asyncio.run(self._fetch(into and into.absolute()))
        except PacelineError as error:
            problems.append(str(error))
        finally:
            problems += self.release()
        if problems:
            raise PacelineError("\n".join(problems))

    def _open_ssh(self) -> None:
        for reference, *_ in self._resources:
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
        self.notify(f"starting the instances of {self.name}")
        for _ in self._aws.attempts(START_SECONDS):
            listed = self._aws.instances_of(self.name)
            wanted = {key: listed[key] for key in self.record.unfetched if key in listed and key not in refusals}
            for instance_id, instance in wanted.items():
                if instance["State"]["Name"] == "stopped" and instance_id not in started:
                    try:
                        self._aws.call("start_instances", InstanceIds=[instance_id])
                        started.add(instance_id)
                    except AwsError as error:
                        if error.code != "IncorrectSpotRequestState":  # That lasts a while after a stop.
                            refusals[instance_id] = f"cannot start {instance_id} now: {error}"
            self.ssh.instance_ids = {
                Host(address, USER): instance_id
                for instance_id, instance in wanted.items()
                if instance["State"]["Name"] == "running"
                and (address := address_of(instance, self._options.is_inside_vpc))
            }
            if not (late := sorted(wanted.keys() - refusals.keys() - set(self.ssh.instance_ids.values()))):
                return list(refusals.values())
        why = " Only EC2 can start a spot instance that it took back." * self._options.spot
        return [*refusals.values(), f"{format_list(late)} did not start in {START_SECONDS:g} s.{why} Try again later."]

    async def _fetch(self, into: Path | None) -> list[str]:
        results = Results(self.ssh, self.record, self._job, self.notify, into)
        async with in_background(self.ssh.renew_leases()):
            # A host that never answers does not hold up the others, and the fetch then names it.
            logins = (self.ssh.wait_for_ssh(host, self.notify) for host in self.ssh.instance_ids)
            await asyncio.gather(*logins, return_exceptions=True)
            await results.fetch_all(find_ended=dict)
        return results.problems()
