"""EC2: check a job, create instances, run the job on them over ssh, fetch its results, and remove everything."""

import asyncio
import re
import shlex
import sys
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from functools import partial

from paceline.errors import InputError, PacelineError
from paceline.launch.hosts import Host, Hostfile
from paceline.launch.jobs import JobFolder
from paceline.launch.launcher import Launcher
from paceline.launch.platforms.ec2.access import LEASE_SECONDS, USER, InstanceSsh, user_data
from paceline.launch.platforms.ec2.aws import (
    CLUSTER,
    KINDS,
    NOT_PERMITTED,
    PLACEMENT_GROUP,
    SPOT_REQUEST,
    Aws,
    AwsError,
    ClusterTags,
    Removal,
    Reply,
)
from paceline.launch.platforms.ec2.cluster import Cluster
from paceline.launch.platforms.ec2.creation import CreateRequests, Creation, address_of, why_ended
from paceline.launch.platforms.ec2.destination import FetchRecord, stamp
from paceline.launch.platforms.ec2.options import (
    MARGIN,
    Ec2Options,
    UploadSet,
    check_no_credentials,
    collect_uploads,
    is_recipe,
    value_of,
)
from paceline.launch.platforms.ec2.planning import InstanceGroup, Plan, check_quotas, make_plan
from paceline.launch.platforms.ec2.results import Results, send_files
from paceline.launch.platforms.ssh import SshLauncher
from paceline.launch.spec import JobSpec
from paceline.launch.transport import in_background, require_programs, run_all
from paceline.text import format_bytes, format_count, format_list

FOLDER = "paceline-job"

SPOT_POLL_SECONDS = 10.0

_TAKEN_BACK = (
    "the job was stopped, since EC2 is taking back the spot instance {}. "
    "Launch it again, with --resume for a recipe, or with --send and the folder of your own checkpoints."
)
_NO_INSTANCE, _NO_GROUP = "i-00000000000000000", "sg-00000000000000000"
_NO_SPOT_REQUEST = "sir-00000000"


@dataclass
class Ec2Launcher(Ec2Options, Launcher):
    def plan(self, spec: JobSpec) -> None:
        super().plan(spec)
        self._aws = aws = Aws()
        self._cluster: Cluster | None = None
        self._results: Results | None = None
        SshLauncher(ssh_command=self.ssh_command)  # It refuses a command that cannot run.
        require_programs("ec2", ["ssh-keygen", "rsync", "git"], "Install that on this machine.")
        self._uploads = collect_uploads(self, spec)
        check_no_credentials(aws.secrets, spec, self._uploads)
        self._plan = make_plan(aws, self, spec, self._uploads.total_bytes)
        _check_gpus(self._plan.groups[0], spec.command)
        self._warnings = warnings = list(self._uploads.warnings)
        if self.ssh_range.prefixlen < 16 and not self.is_inside_vpc:
            count = self.ssh_range.num_addresses
            warnings.append(f"--ssh-from opens ssh to {count:,} addresses. Give a smaller range.")
        trial = CreateRequests(self._plan, ClusterTags.new(timedelta()))
        warnings += check_permissions(aws, trial) + check_quotas(aws, self._plan)
        if self._plan.placement_group and (error := placement_group_refusal(aws, trial)):
            self._plan = replace(self._plan, placement_group=False)
            warnings.append(f"there will be no placement group, since {error.permission} failed with {error.code}.")

    def describe(self) -> str:
        return summarize(self._aws.region, self._plan, self._uploads, self._warnings, self.spec)

    def check(self) -> None:
        print(self.describe(), file=sys.stderr)
        if not self.yes:
            confirm("Start them?")

    async def run(self, job: JobFolder) -> None:
        tags = ClusterTags.new(timedelta(hours=self.max_hours) + MARGIN)
        optional = {PLACEMENT_GROUP: self._plan.placement_group, SPOT_REQUEST: self.spot}
        kinds = [kind for kind in KINDS if optional.get(kind, True)]
        cluster = self._cluster = Cluster(Removal(self._aws, tags.name, kinds, partial(_try_notify, job)), self, job)
        self._why_stopped = f"the job was stopped at --max-hours {self.max_hours:g}. Raise it, and resume the run."
        async with AsyncExitStack() as until_fetched:
            try:
                async with asyncio.timeout(3600 * self.max_hours) as deadline:
                    hostfile = await self._create(cluster, tags)
                    await until_fetched.enter_async_context(in_background(cluster.ssh.renew_leases()))
                    await self._provision(cluster.ssh, hostfile, job)
                    self._results = self._expect_results(cluster, job)
                    watchers = [self._results.fetch_periodically()]
                    if self.spot and not self.spec.max_restarts:  # A restart can do without the host.
                        watchers.append(self._stop_on_notice(cluster, deadline))
                    async with in_background(*watchers):
                        await super().run(job)
            except TimeoutError:
                raise PacelineError(self._why_stopped) from None
            finally:
                if self._results:
                    fetching = self._results.fetch_all(partial(self._find_ended, cluster))
                    await _finish_despite_one_stop(fetching, cluster.notify)

    async def attempt(self, job: JobFolder, restart: int) -> PacelineError | None:
        assert self._cluster
        return await self._cluster.ssh.attempt(job, restart)

    def release(self, job: JobFolder) -> None:
        if not self._cluster:
            return
        problems = self._results.problems() if self._results else []
        # A job that may restart has had every chance to do without a host that EC2 took back.
        if self._results and self._results.lacks_only_ended_hosts and self.spec.max_restarts:
            while problems:
                self._cluster.notify(f"warning: {problems.pop()}")
        self._aws.interruption.clear()
        if problems := problems + self._cluster.release():
            raise PacelineError("\n".join(problems))

    async def _create(self, cluster: Cluster, tags: ClusterTags) -> Hostfile:
        """Return once the instances run."""
        keys, instance_ids = cluster.ssh.keys, cluster.ssh.instance_ids
        keys.make()
        cluster.notify(f"creating {tags.name} in {self._aws.region}")
        creation = Creation(self._aws, CreateRequests(self._plan, tags), cluster.removal)
        try:
            instances = await asyncio.to_thread(creation.run, keys.read("user.pub"), user_data(keys, tags.deadline))
        except asyncio.CancelledError:
            self._aws.interruption.set()
            raise
        instance_ids |= {Host(address_of(found, self.is_inside_vpc), USER): found["InstanceId"] for found in instances}
        hosts = iter(instance_ids)
        slots = {next(hosts): count for count in self._plan.shape.slots.values()}
        return Hostfile(tags.name, slots, server_slots=dict.fromkeys(hosts, 1))

    async def _provision(self, ssh: InstanceSsh, hostfile: Hostfile, job: JobFolder) -> None:
        """Wait for the instances to boot, send them the files that git ignores, and place the job on them."""
        setup, image = self.spec.setup, self.image
        for group, hosts in zip(self._plan.groups, [hostfile.slots, hostfile.server_slots], strict=False):
            ssh.gpu_hosts.update(hosts if group.gpus else ())
        job.notify(f"waiting for the instances to boot{f' and pull {image}' if image else ''}")
        await run_all(ssh.get_ready(host, setup.sync_folder or FOLDER, job.notify) for host in hostfile.hosts)
        await ssh.replace_initial_host_key(hostfile.hosts)
        job.notify(f"log in with: {ssh.login(hostfile.hosts[0])}")
        await run_all(send_files(ssh, host, self._uploads.extra) for host in hostfile.slots)
        requirements = setup.requirements
        if not image:  # A recipe may need any of the extras, as it does for videos or COCO's score.
            requirements = "paceline[all]\n" * is_recipe(self.spec.command) + (requirements or "")
        setup = replace(setup, sync_folder=ssh.folder, requirements=requirements, own_python=True)
        ssh.known_hosts = hostfile
        ssh.plan(replace(self.spec, setup=setup))

    def _expect_results(self, cluster: Cluster, job: JobFolder) -> Results:
        """From now on the instances may hold results, which must outlive this process too."""
        ssh = cluster.ssh
        roles = {host: f"server-{places[0].rank}" for host, places in ssh.placement.servers.items() if places}
        roles |= {host: f"rank-{places[0].rank}" for host, places in ssh.placement.workers.items() if places}
        record = FetchRecord(
            flags=asdict(self) | {"send": None},
            folder=ssh.folder,
            roles={instance_id: roles[host] for host, instance_id in ssh.instance_ids.items()},
            unfetched=list(ssh.instance_ids.values()),
            sent=stamp(self._uploads.tracked, self._uploads.extra),
        )
        record.save(ssh.keys.record_file)
        cluster.record = record
        return Results(ssh, record, job, cluster.notify, into=None)

    def _find_ended(self, cluster: Cluster) -> dict[Host, str]:
        """The hosts that no longer run, and EC2's reasons. Empty if EC2 cannot be asked."""
        with suppress(PacelineError):
            listed, ids = self._aws.instances_of(cluster.name), cluster.ssh.instance_ids
            return {host: why for host, key in ids.items() if key in listed and (why := why_ended(listed[key]))}
        return {}

    async def _stop_on_notice(self, cluster: Cluster, deadline: asyncio.Timeout) -> None:
        query = SPOT_REQUEST.describe, SPOT_REQUEST.list_key, {f"tag:{CLUSTER}": [cluster.name]}
        while True:
            await asyncio.sleep(SPOT_POLL_SECONDS)
            with suppress(PacelineError):  # The job does not need AWS, and an instance that is taken keeps its disk.
                for request in await asyncio.to_thread(self._aws.describe, *query):
                    if request.get("Status", {}).get("Code", "").startswith("marked-for-") and not deadline.expired():
                        self._why_stopped = _TAKEN_BACK.format(request["InstanceId"])
                        deadline.reschedule(0)
                        return


def _try_notify(job: JobFolder, text: str) -> None:
    with suppress(PacelineError):  # A full disk on this machine must not prevent the instances' removal.
        job.notify(text)


async def _finish_despite_one_stop(fetching: Awaitable[None], notify: Callable[[str], None]) -> None:
    """Only the Ctrl-C that follows a stop interrupts the fetch."""
    task, job_task = asyncio.ensure_future(fetching), asyncio.current_task()
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        if job_task and job_task.cancelling() == 1:
            notify("fetching the results first; Ctrl-C leaves them on the instances")
        else:
            task.cancel()
        await task
        raise


def _check_gpus(workers: InstanceGroup, command: list[str]) -> None:
    """Only a recipe's --gpus is known to list devices: another program's may be a count."""
    if not is_recipe(command):
        return
    cards = value_of("--gpus", command) or ""
    if any(int(card) >= workers.gpus for card in re.findall(r"\d{1,9}", cards)):
        raise InputError(
            f"--gpus {cards} names a GPU that {workers.type} lacks: it has {workers.gpus}, numbered from 0. "
            "Change --gpus or --instance-type."
        )


def check_permissions(aws: Aws, requests: CreateRequests) -> list[str]:
    """Returns warnings."""
    plan = requests.plan
    trials = [
        ("import_key_pair", requests.key_pair(public_key="unused")),
        ("create_security_group", requests.security_group()),
        ("authorize_security_group_ingress", requests.rules(_NO_GROUP)),
        *(("run_instances", requests.instances(group, plan.subnets[0])) for group in plan.groups),
        ("describe_instances", {}),
        ("describe_key_pairs", {}),
        ("describe_security_groups", {}),
        ("terminate_instances", {"InstanceIds": [_NO_INSTANCE]}),
        ("delete_security_group", {"GroupId": _NO_GROUP}),
        ("delete_key_pair", {"KeyName": requests.name}),
    ]
    if plan.options.spot:
        trials.append(("describe_spot_instance_requests", {}))
        trials.append(("cancel_spot_instance_requests", {"SpotInstanceRequestIds": [_NO_SPOT_REQUEST]}))
    refusals = [error for operation, parameters in trials if (error := _try(aws, operation, parameters))]
    if denials := {error.permission: error.reason for error in refusals if error.code in NOT_PERMITTED}:
        raise InputError(
            f"these credentials lack {', '.join(denials)}. Ask for the policy in docs/ec2.md. "
            f"AWS says: {next(iter(denials.values()))}"
        )
    # The other trials name things that do not exist, so only here does another complaint mean anything.
    for error in refusals:
        if error.permission == "ec2:RunInstances" and not error.is_server_fault:
            raise InputError(f"EC2 would not start these instances: {error}")
    # Without these an instance still stops itself, and someone else can start it.
    return [
        f"these credentials lack {refusal.permission}, which `paceline ec2 fetch` needs. See the policy in docs/ec2.md."
        for operation in ("stop_instances", "start_instances")
        if (refusal := _try(aws, operation, {"InstanceIds": [_NO_INSTANCE]})) and refusal.code in NOT_PERMITTED
    ]


def placement_group_refusal(aws: Aws, requests: CreateRequests) -> AwsError | None:
    """Why a placement group could not be made, found and deleted."""
    refusal = _try(aws, "create_placement_group", requests.placement_group())
    refusal = refusal or _try(aws, "describe_placement_groups", {})
    refusal = refusal or _try(aws, "delete_placement_group", {"GroupName": requests.name})
    return None if refusal and refusal.code == "InvalidPlacementGroup.Unknown" else refusal


def _try(aws: Aws, operation: str, parameters: Reply) -> AwsError | None:
    try:
        aws.call(operation, DryRun=True, **parameters)
    except AwsError as error:
        return None if error.code == "DryRunOperation" else error
    return None


def summarize(region: str, plan: Plan, uploads: UploadSet, warnings: list[str], spec: JobSpec) -> str:
    options = plan.options
    counts = {"worker": spec.workers, "server": spec.servers}
    zones = " or ".join(subnet["AvailabilityZone"] for subnet in plan.subnets)
    software = "a new virtual environment with this paceline"
    files = f"{format_count(len(uploads.tracked) + len(uploads.extra), 'file')}, {format_bytes(uploads.total_bytes)}"
    rows = {
        **{f"{group.role}s": f"{counts[group.role]} on {_describe(group)}" for group in plan.groups},
        "market": "spot" if options.spot else "on demand",
        "zone": zones + (f", {options.subnet}" if options.subnet else ""),
        "AMI": f"{plan.ami['ImageId']} ({plan.ami.get('Name', 'no name')})",
        "disk": f"{plan.disk_gib} GiB each, encrypted",
        "role": options.instance_profile,
        "key pair": "a new one, for this job alone",
        "security group": f"open to itself, and to ssh from {options.ssh_range}"
        + " over the private network" * options.is_inside_vpc,
        "placement group": "a cluster, if it has room" if plan.placement_group else None,
        "software": f"{options.image}, in Docker" if options.image else software,
        "sent": files + (f", with {format_list(uploads.sources)}, which git ignores" if uploads.sources else ""),
        "command": shlex.join(spec.command),
        "deadline": f"the job is stopped after {options.max_hours:g} h; the instances stop themselves "
        f"{MARGIN.seconds // 60} minutes later, or after {LEASE_SECONDS // 60} minutes without this launcher",
    }
    lines = [f"  {name:<16} {text}" for name, text in rows.items() if text]
    lines += [f"Warning: {warning}" for warning in warnings]
    return "\n".join(
        [f"To be created in {region}, billed to your account, and removed once the results are here:", *lines]
    )


def confirm(question: str) -> None:
    if not (sys.stdin and sys.stdin.isatty()):
        raise InputError("cannot ask for confirmation without a terminal. Add --yes to skip the question.")
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise PacelineError("not confirmed, so nothing was done.")


def _describe(group: InstanceGroup) -> str:
    return f"{group} ({format_count(group.vcpus, 'vCPU')} and {format_count(group.gpus, 'GPU')} each)"
