"""EC2: create instances, run the job on them over ssh, fetch its results, and remove everything."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace

from paceline.errors import PacelineError
from paceline.launch.hosts import Hostfile
from paceline.launch.jobs import JobFolder
from paceline.launch.launcher import AgentLauncher
from paceline.launch.platforms.ec2 import destination, lease
from paceline.launch.platforms.ec2.access import InstanceSsh, cancel_all, run_all
from paceline.launch.platforms.ec2.aws import CLUSTER, Aws
from paceline.launch.platforms.ec2.cluster import Ec2Cluster
from paceline.launch.platforms.ec2.destination import FetchRecord
from paceline.launch.platforms.ec2.options import Ec2Options, is_recipe
from paceline.launch.platforms.ec2.preflight import confirm, run_preflight, summarize
from paceline.launch.platforms.ec2.removal import SPOT_REQUEST
from paceline.launch.platforms.ec2.results import Results, send_files
from paceline.launch.spec import JobSpec

FOLDER = "paceline-job"

SPOT_POLL_SECONDS = 10.0


@dataclass
class Ec2Launcher(Ec2Options, AgentLauncher):
    def plan(self, spec: JobSpec) -> None:
        super().plan(spec)
        self._aws = Aws()
        self._preflight = run_preflight(self._aws, self, spec)
        self._cluster: Ec2Cluster | None = None
        self._record: FetchRecord | None = None
        self._results: Results | None = None
        self._why_stopped = ""

    def describe(self) -> str:
        return summarize(self._aws.region, self._preflight, self.spec)

    def check(self) -> None:
        print(self.describe(), file=sys.stderr)
        if not self.yes:
            confirm("Start them?")

    async def run(self, job: JobFolder) -> None:
        hours = self.max_hours
        cluster = self._cluster = Ec2Cluster(self._aws, self._preflight.plan, job)
        self._why_stopped = f"the job was stopped at --max-hours {hours:g}. Raise it, and resume the run."
        renewing: list[asyncio.Task[None]] = []
        try:
            async with asyncio.timeout(3600 * hours) as deadline:
                hostfile = await cluster.begin()
                renewing.append(asyncio.create_task(lease.keep_renewing(cluster.ssh, cluster.instance_ids)))
                await self._provision(cluster.ssh, hostfile, job)
                results = self._results = self._expect_results(cluster, job)
                watchers = [asyncio.create_task(results.fetch_periodically())]
                if self.spot and not self.spec.max_restarts:  # A restart can do without the host.
                    watchers.append(asyncio.create_task(self._stop_on_notice(cluster, deadline)))
                try:
                    await super().run(job)
                finally:
                    await cancel_all(watchers)
        except TimeoutError:
            raise PacelineError(self._why_stopped) from None
        finally:
            try:
                if self._results:
                    await _finish_despite_one_stop(self._results.fetch_all(cluster.find_ended), cluster.notify)
            finally:
                await cancel_all(renewing)

    def release(self, job: JobFolder) -> None:
        if not self._cluster:
            return
        problems = self._results.problems() if self._results else []
        # A job that may restart has had every chance to do without a host that EC2 took back.
        if self._results and self._results.lacks_only_ended_hosts and self.spec.max_restarts:
            while problems:
                self._cluster.notify(f"warning: {problems.pop()}")
        if problems := problems + self._cluster.end(self._record.unfetched if self._record else []):
            raise PacelineError("\n".join(problems))

    def _expect_results(self, cluster: Ec2Cluster, job: JobFolder) -> Results:
        """From now on the instances may hold results, which must outlive this process too."""
        uploads, placement = self._preflight.uploads, self.placement
        roles = {host: f"server-{places[0].rank}" for host, places in placement.servers.items() if places}
        roles |= {host: f"rank-{places[0].rank}" for host, places in placement.workers.items() if places}
        record = FetchRecord(
            flags=asdict(self) | {"send": None},
            folder=cluster.ssh.folder,
            roles={instance_id: roles[host] for host, instance_id in cluster.instance_ids.items()},
            unfetched=list(cluster.instance_ids.values()),
            sent=destination.stamp(uploads.tracked, uploads.extra),
        )
        record.save(cluster.keys.record_file)
        self._record = record
        return Results(cluster.ssh, cluster.instance_ids, record, cluster.keys.record_file, job, cluster.notify)

    async def _stop_on_notice(self, cluster: Ec2Cluster, deadline: asyncio.Timeout) -> None:
        instance_id = await wait_for_spot_notice(self._aws, cluster.name)
        if not deadline.expired():
            self._why_stopped = (
                f"the job was stopped, since EC2 is taking back the spot instance {instance_id}. "
                "Launch it again, with --resume for a recipe, or with --send and the folder of your own checkpoints."
            )
            deadline.reschedule(0)

    async def _provision(self, ssh: InstanceSsh, hostfile: Hostfile, job: JobFolder) -> None:
        """Wait for the instances to boot, send them the files that git ignores, and place the job on them."""
        setup, image = self.spec.setup, self.image
        groups = self._preflight.plan.groups
        for group, hosts in zip(groups, [hostfile.slots, hostfile.server_slots], strict=False):
            ssh.gpu_hosts.update(hosts if group.gpus else ())
        job.notify(f"waiting for the instances to boot{f' and pull {image}' if image else ''}")
        await run_all(ssh.get_ready(host, setup.sync_folder or FOLDER, job.notify) for host in hostfile.hosts)
        await ssh.replace_initial_host_key(hostfile.hosts)
        job.notify(f"log in with: {ssh.login(hostfile.hosts[0])}")
        await run_all(send_files(ssh, host, self._preflight.uploads.extra) for host in hostfile.slots)
        requirements = setup.requirements
        if not image:  # A recipe may need any of the extras, as it does for videos or COCO's score.
            requirements = "paceline[all]\n" * is_recipe(self.spec.command) + (requirements or "")
        setup = replace(setup, sync_folder=ssh.folder, requirements=requirements, own_python=True)
        self.spec = replace(self.spec, setup=setup)
        self.use_hosts(ssh, hostfile)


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


async def wait_for_spot_notice(aws: Aws, cluster_name: str) -> str:
    """Returns the instance's id."""
    filters = {f"tag:{CLUSTER}": [cluster_name]}
    while True:
        await asyncio.sleep(SPOT_POLL_SECONDS)
        with suppress(PacelineError):  # The job does not need AWS, and an instance that is taken back keeps its disk.
            for spot_request in await asyncio.to_thread(
                aws.describe, SPOT_REQUEST.describe, SPOT_REQUEST.list_key, filters
            ):
                if spot_request.get("Status", {}).get("Code", "").startswith("marked-for-"):
                    return str(spot_request["InstanceId"])
