"""Kubernetes, through kubectl. Each pod runs its agent by itself, and the launcher follows the pods' logs."""

import asyncio
import json
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from resource import RLIM_INFINITY, RLIMIT_NOFILE, getrlimit, setrlimit

from paceline import log
from paceline.errors import InputError, PacelineError
from paceline.launch.agent import protocol
from paceline.launch.blame import JobFailure
from paceline.launch.hosts import MAX_HOSTS, Placement
from paceline.launch.jobs import JobFolder
from paceline.launch.launcher import Launcher
from paceline.launch.platforms.kubernetes.cleanup import Cleaner, PodFiles
from paceline.launch.platforms.kubernetes.kubectl import Kubectl, KubectlError
from paceline.launch.platforms.kubernetes.manifests import (
    Manifests,
    Object,
    Settings,
    Workload,
    amount,
    as_yaml,
)
from paceline.launch.platforms.kubernetes.pod_connection import PodConnection
from paceline.launch.platforms.kubernetes.pod_watcher import PodWatcher
from paceline.launch.spec import JobSpec
from paceline.launch.supervisor import SupervisedAgent, Supervisor
from paceline.text import format_count

_PERMISSIONS = {
    "jobs.batch": ["create", "get", "patch", "delete"],
    "services": ["create", "get", "patch", "delete"],
    "secrets": ["create", "get", "patch", "delete"],
    "networkpolicies.networking.k8s.io": ["create", "get", "patch", "delete"],
    "pods": ["get", "list", "watch", "delete"],
    "pods/log": ["get"],
    "pods/exec": ["create"],
}

_FILES_PER_POD = 3  # The two pipes of its `kubectl logs`, and a handle of the process.
_SPARE_FILES = 200
_NONE = Fraction(0)
_TRY_A_POD = ("create", "pods")


@dataclass
class KubernetesLauncher(Settings, Launcher):
    def plan(self, spec: JobSpec) -> None:
        super().plan(spec)
        if self.server_resources and not spec.servers:
            log.warning("warning: --server-resources has no effect without -s K.")
        self._manifests = Manifests(spec, self)
        _check_supported(spec, self._manifests.workers.per_pod)
        self._cleaner: Cleaner | None = None
        self._saved_pods: list[int] = []

    def describe(self) -> str:
        return self._manifests.describe().rstrip("\n")

    def check(self) -> None:
        self._kubectl = Kubectl.current(self.namespace)
        check_cluster(self._kubectl, self._manifests)

    async def attempt(self, job: JobFolder, restart: int) -> PacelineError | None:
        manifests = self._manifests
        if restart:
            await asyncio.to_thread(self.release, job)
            manifests = Manifests(self.spec.restarted(restart), self, manifests.run_id, self._saved_pods)
        attempt = Attempt(self._kubectl, manifests, job)
        self._cleaner = attempt.cleaner
        try:
            await attempt.run()
        except PacelineError as error:
            # A restart is of no use if only the copying of the results failed, or if the job has never run.
            if attempt.has_succeeded or not (restart or attempt.has_started):
                raise
            self._saved_pods = attempt.files.saved_pods
            return error
        return None

    def release(self, job: JobFolder) -> None:
        cleaner, self._cleaner = self._cleaner, None
        if cleaner:
            cleaner.finish(job.notify)


def _check_supported(spec: JobSpec, per_pod: int) -> None:
    setup, workers = spec.setup, spec.workers
    if setup.sync_folder is not None or setup.requirements is not None:
        flag = "--sync-dst-dir" if setup.sync_folder is not None else "--prepare or --requirements"
        raise InputError(
            f"--launcher kubernetes does not take {flag}. Put code and packages in --image or on a --volume."
        )
    if setup.interface is not None:
        raise InputError("--launcher kubernetes does not take --interface: a pod has one network. Remove it.")
    if spec.min_workers < workers:
        raise InputError("--launcher kubernetes does not take --min-workers, because a restart waits for all pods.")
    if workers % per_pod:
        raise InputError(
            f"-n {workers} must be a multiple of --workers-per-host {per_pod}, because all pods of a Job are alike."
        )
    if (pods := workers // per_pod + spec.servers) > MAX_HOSTS:
        raise InputError(f"the job needs {pods:,} pods, and the limit is {MAX_HOSTS}. Raise --workers-per-host.")
    variables = [*setup.variables.items(), *spec.worker_variables.items(), *spec.server_variables.items()]
    for what, text in [*((ascii(word), word) for word in spec.command), *variables]:
        if any("\ud800" <= character <= "\udfff" for character in text):
            raise InputError(f"{what} is not UTF-8 text, which Kubernetes requires. Change it.")


class Attempt(Supervisor):
    """One attempt at the job: create its objects, supervise its pods, and delete everything."""

    hears_hosts = False  # A pod's log can fail while the pod is well.

    def __init__(self, kubectl: Kubectl, manifests: Manifests, job: JobFolder) -> None:
        self.has_started = False
        self.cleaner = Cleaner(kubectl, manifests)
        self._kubectl, self._manifests = kubectl, manifests
        self._placement = Placement(manifests.workers.places, manifests.servers.places)
        self._pods = [
            PodConnection(host, places, kubectl, job.notify, self._terminate)
            for workload in manifests.workloads
            for host, places in workload.places.items()
        ]
        self.files = PodFiles(kubectl, job, self._pods[: manifests.workers.pods], self.cleaner)
        self._watch = PodWatcher(kubectl, manifests, self._pods, job.notify, self._note_disruption)
        self._readers: dict[PodConnection, asyncio.Task[None]] = {}
        self._watchers: list[asyncio.Task[None]] = []
        self._is_terminating = False
        super().__init__(job, self._pods, self._placement, manifests.secret, manifests.job_spec)

    @property
    def has_succeeded(self) -> bool:
        return all(pod.has_succeeded for pod in self._pods if pod.host in self._placement.workers)

    async def run(self) -> None:
        """Return if every worker succeeded, and raise if not. The cleaner may still be running afterwards."""
        self._job.set_hosts(list(map(str, self._placement.hosts)))
        await asyncio.to_thread(self._create)
        where = f"{self._manifests.name} in namespace {self._kubectl.namespace} of {self._kubectl.context}"
        self.announce(self._placement, f", as {where}")
        self._readers = {pod: self._spawn(pod.follow()) for pod in self._pods}
        self._watchers = [
            self._spawn(work) for work in (self._watch.follow_pods(), self._start(), self.files.back_up())
        ]
        await self.supervise(self._close)

    def _create(self) -> None:
        objects = self._manifests.objects
        try:
            uids = self._kubectl.run("create", "--filename=-", "-o=jsonpath={.metadata.uid} ", text=as_yaml(objects))
            # The other objects are then deleted with the workers' Job, whether by hand or by its time to live.
            owner = {"apiVersion": "batch/v1", "kind": "Job", "name": self._manifests.name, "uid": uids.split()[-1]}
            patch = json.dumps({"metadata": {"ownerReferences": [owner]}})
            self._kubectl.run("patch", "--filename=-", "--type=merge", f"--patch={patch}", text=as_yaml(objects[:-1]))
        except KubectlError as error:
            raise PacelineError(f"cannot create the job ({error}). Check the cluster, and launch again.") from error

    async def _start(self) -> None:
        await self._watch.await_containers()
        await self.files.restore(self._manifests.restored_pods)
        await self._watch.await_workers()
        self._record_start()
        await self._watch.watch_nodes()

    def _note(self, agent: SupervisedAgent, event: protocol.Message) -> None:
        if agent.host in self._placement.workers:
            self._record_start()  # Pods start together, and --detach must return before the first line of output.
        super()._note(agent, event)

    def _note_disruption(self, message: str) -> None:
        self.preemption = JobFailure(message)  # As under any scheduler, the workers get time to save.

    def _record_start(self) -> None:
        if not self.has_started:
            self.has_started = True
            self._job.record("started")

    def _spawn(self, work: Awaitable[None]) -> asyncio.Task[None]:
        """Run `work` in the background. If it fails, the supervisor raises its error."""

        async def run() -> None:
            try:
                await work
            except Exception as error:
                self._pods[0].failure = next((pod.failure for pod in self._pods if pod.failure), error)

        return asyncio.create_task(run())

    async def _terminate(self) -> None:
        """Have the kubelets send SIGTERM, with all the time that the pods are allowed."""
        if not self._is_terminating:
            self._is_terminating = self._watch.is_ending = True
            with suppress(KubectlError):  # The cleaner tries again, and says what went wrong.
                pods = "pods", f"--selector={self._manifests.selector}"
                await asyncio.to_thread(self._kubectl.run, "delete", *pods, "--wait=false")

    async def _close(self) -> None:
        self._watch.is_ending = True
        try:
            await self.files.save()
        finally:
            await self._delete()

    async def _delete(self) -> None:
        self.cleaner.begin()
        try:
            # The workers' last lines belong in their logs.
            if reading := [task for pod, task in self._readers.items() if pod.may_log_more]:
                await asyncio.wait(reading, timeout=protocol.GRACE_SECONDS + 3)
        finally:
            for task in (tasks := [*self._readers.values(), *self._watchers]):
                task.cancel()
            await asyncio.wait(tasks)


def check_cluster(kubectl: Kubectl, manifests: Manifests) -> None:
    _allow_open_files(sum(workload.pods for workload in manifests.workloads))
    needed = [(verb, resource) for resource, verbs in _PERMISSIONS.items() for verb in verbs]
    denied = _denied(kubectl, [*needed, _TRY_A_POD])
    if missing := [f"{verb} {resource}" for verb, resource in denied if (verb, resource) in needed]:
        raise InputError(
            f"in namespace {kubectl.namespace} of {kubectl.context}, you may not {', '.join(missing)}. "
            "Ask for the role `edit` there, or give another --namespace."
        )
    if manifests.settings.pending_timeout is None:
        _check_quotas(kubectl.list_if_allowed(kubectl.path("resourcequotas")) or [], manifests.workloads)
        nodes = kubectl.list_if_allowed("/api/v1/nodes") or []
        _check_selector(nodes, manifests.settings.node_labels)
        _check_nodes(nodes, manifests.workloads)
    _check_admission(kubectl, manifests, with_pods=_TRY_A_POD not in denied)
    _check_claims(kubectl, manifests)


def _allow_open_files(pods: int) -> None:
    needed = _FILES_PER_POD * pods + _SPARE_FILES
    soft, hard = getrlimit(RLIMIT_NOFILE)
    try:
        if soft != RLIM_INFINITY and soft < needed:
            setrlimit(RLIMIT_NOFILE, (needed, hard))
    except (ValueError, OSError) as error:
        raise InputError(
            f"following {format_count(pods, 'pod')} takes {needed} open files, but this machine's limit is {hard}. "
            "Raise `ulimit -Hn`, or use fewer pods with --workers-per-host."
        ) from error


def _denied(kubectl: Kubectl, actions: list[tuple[str, str]]) -> list[tuple[str, str]]:
    def review(verb: str, full_name: str) -> Object:
        name, _, subresource = full_name.partition("/")
        resource, _, group = name.partition(".")
        action = {"verb": verb, "group": group, "resource": resource, "subresource": subresource}
        spec = {"resourceAttributes": {"namespace": kubectl.namespace, **action}}
        return {"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectAccessReview", "spec": spec}

    reviews = json.dumps({"apiVersion": "v1", "kind": "List", "items": [review(*action) for action in actions]})
    try:
        kubectl.read("/api")  # One plain request, whose failure kubectl explains well.
        answers = kubectl.run(
            "create", "--validate=false", "--filename=-", "--output=jsonpath={.status.allowed} ", text=reviews
        )
    except KubectlError as error:
        raise InputError(
            f"cannot use the cluster {kubectl.context} ({error}). Log in again, and check with `kubectl get pods`."
        ) from error
    return [action for action, answer in zip(actions, answers.split(), strict=True) if answer != "true"]


def _check_admission(kubectl: Kubectl, manifests: Manifests, with_pods: bool) -> None:
    """A Job is accepted even if its pods will not be, so those are tried too."""
    objects = manifests.objects + [manifests.pod(workload) for workload in manifests.workloads if with_pods]
    try:
        kubectl.run("create", "--dry-run=server", "--filename=-", text=as_yaml(objects))
    except KubectlError as error:
        if "exceeded quota" in str(error) and manifests.settings.pending_timeout is not None:
            return
        reason = str(error).rpartition('"STDIN": ')[2]
        raise InputError(
            f"namespace {kubectl.namespace} of {kubectl.context} refuses the job ({reason}). "
            "Change the flag that it objects to, or give another --namespace."
        ) from error


def _check_claims(kubectl: Kubectl, manifests: Manifests) -> None:
    wanted = dict.fromkeys(volume.source for volume in manifests.settings.volumes if volume.is_claim)
    if not wanted or (claims := kubectl.list_if_allowed(kubectl.path("persistentvolumeclaims"))) is None:
        return
    modes = {claim["metadata"]["name"]: set(claim["spec"]["accessModes"]) for claim in claims}
    for name in wanted:
        if name not in modes:
            raise InputError(
                f"--volume: namespace {kubectl.namespace} has no PersistentVolumeClaim {name!r}. "
                "`kubectl get pvc` lists them."
            )
        if manifests.workers.pods > 1 and modes[name] == {"ReadWriteOncePod"}:
            raise InputError(f"--volume: only one pod may mount {name}. Use a claim that is ReadWriteMany.")
        if manifests.workers.pods > 1 and modes[name] == {"ReadWriteOnce"}:
            log.warning(f"warning: the claim {name} is ReadWriteOnce, so pods on a second node cannot mount it.")


def _check_quotas(quotas: list[Object], workloads: list[Workload]) -> None:
    for quota in quotas:
        if quota["spec"].get("scopes") or quota["spec"].get("scopeSelector"):
            continue  # It may not count these pods.
        for key, most in quota["spec"].get("hard", {}).items():
            resource = key.removeprefix("requests.").removeprefix("limits.").removeprefix("count/")
            used = quota.get("status", {}).get("used", {}).get(key, "0")
            if (needed := _total(workloads, resource)) and needed > amount(most) - amount(used):
                raise InputError(
                    f"the job needs {_format_resource(resource, needed)}, but the quota "
                    f"{quota['metadata']['name']} allows {key}={most}, of which {used} is in use. "
                    "Ask for less, or wait with --pending-timeout SECONDS."
                )


def _check_selector(nodes: list[Object], selector: dict[str, str]) -> None:
    if nodes and not any(selector.items() <= node["metadata"].get("labels", {}).items() for node in nodes):
        raise InputError(
            "no node has all the labels of --node-selector. See `kubectl get nodes --show-labels` or, if the cluster "
            "adds nodes on demand, wait for them with --pending-timeout SECONDS."
        )


def _check_nodes(nodes: list[Object], workloads: list[Workload]) -> None:
    """Refuse only what would not fit if every node were idle. A cluster without nodes must be one that adds them."""
    sizes = [
        {name: amount(quantity) for name, quantity in node["status"]["allocatable"].items()}
        for node in nodes
        if node.get("status", {}).get("allocatable") and not node["spec"].get("unschedulable")
    ]
    if not sizes:
        return
    cluster = f"the cluster's {format_count(len(sizes), 'node')}"
    fix = "Ask for less or, if the cluster adds nodes on demand, wait for them with --pending-timeout SECONDS."
    for workload in workloads:
        needs = _needs(workload)
        room = sum(min(size.get(name, 0) // needed for name, needed in needs.items()) for size in sizes)
        if room < workload.pods:
            each = ",".join(f"{name}={quantity}" for name, quantity in workload.resources.items()) or "any size"
            most = ",".join(_format_resource(name, max(size.get(name, _NONE) for size in sizes)) for name in needs)
            raise InputError(
                f"the {workload.role}s need {format_count(workload.pods, 'pod')} of {each}, "
                f"but {cluster} can hold {room}: none has more than {most}. {fix}"
            )
    for name in sorted({name for workload in workloads for name in _needs(workload)}):
        if (needed := _total(workloads, name)) > (there := sum((size.get(name, _NONE) for size in sizes), _NONE)):
            raise InputError(
                f"the job needs {_format_resource(name, needed)} in all, "
                f"but {cluster} can offer {_format_resource(name, there)}. {fix}"
            )


def _needs(workload: Workload) -> dict[str, Fraction]:
    return {**{name: amount(quantity) for name, quantity in workload.resources.items()}, "pods": Fraction(1)}


def _total(workloads: list[Workload], resource: str) -> Fraction:
    return sum((workload.pods * _needs(workload).get(resource, _NONE) for workload in workloads), _NONE)


def _format_resource(resource: str, number: Fraction) -> str:
    return f"{resource}={float(number / 2**30):.4g}Gi" if number > 1_000_000 else f"{resource}={float(number):g}"
