"""A job's settings, and the Kubernetes objects for one attempt. Created by hand, they run without a launcher."""

import base64
import math
import os
import re
import secrets
import shlex
from collections.abc import Collection
from dataclasses import dataclass
from fractions import Fraction
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from paceline.errors import InputError
from paceline.flags import option
from paceline.launch.agent import protocol
from paceline.launch.agent.pod import places_in_pod
from paceline.launch.hosts import Host
from paceline.launch.spec import IMAGE_FLAG, SERVER_COMMAND, WORKERS_PER_HOST_FLAG, JobSpec, forwarded_variables
from paceline.runtime.sitehook import PRIVATE_STORE_VARIABLE

GPU = "nvidia.com/gpu"
PENDING_SECONDS = 900.0

_PULL_POLICIES = {name.lower(): name for name in ("Always", "IfNotPresent", "Never")}
_UNITS: dict[str, Fraction] = {
    **{unit: Fraction(1000) ** power for power, unit in enumerate(["n", "u", "m", "", *"kMGTPE"], start=-3)},
    **{f"{unit}i": Fraction(1024) ** power for power, unit in enumerate("KMGTPE", start=1)},
}
_QUANTITY = re.compile(rf"(\d{{1,30}}(?:\.\d{{1,9}})?(?:[eE]\d\d?)?)({'|'.join(_UNITS)})", re.ASCII)
_VOLUME = re.compile(r"(?P<source>/[^:]*|[a-z0-9][a-z0-9.-]*):(?P<path>/[^:]*)(?::(?P<mode>r[ow]))?")
_LABEL_WORD = r"[A-Za-z0-9](?:[\w.-]{0,61}[A-Za-z0-9])?"
_LABEL = re.compile(rf"((?:[a-z0-9.-]{{1,253}}/)?{_LABEL_WORD})=({_LABEL_WORD})?", re.ASCII)
_SIZES = ("memory", "ephemeral-storage", "hugepages-")

Object = dict[str, Any]

CONTAINER = "paceline"
# How long running pods may take to reach the first. Its name may not resolve for half a minute.
RENDEZVOUS_SECONDS = 120.0

_JOB_LABEL = "app.kubernetes.io/instance"
_ROLE_LABEL = "app.kubernetes.io/component"
_MASTER_PORT = 29500
_SAVING_SECONDS = 300  # How long past --stop-timeout the kubelet lets a checkpoint be written.
_KEEP_SECONDS = 3600  # How long the logs of a finished job stay, if no launcher is left to delete it.
# Moving one pod to tidy the cluster would end the whole job.
_DO_NOT_MOVE = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false", "karpenter.sh/do-not-disrupt": "true"}
# These name things on the launching machine, or share out its cores.
_LOCAL_VARIABLES = {"PYTHONPATH", "OMP_NUM_THREADS", "NCCL_SOCKET_IFNAME"}
# PyYAML leaves y, n, 1e3 and 0o7 unquoted, which kubectl reads as truth values and numbers.
_SAFE_UNQUOTED = re.compile(r"(--)?[A-Za-z/][\w./-]+", re.ASCII)


class Volume(NamedTuple):
    source: str
    """The name of a PersistentVolumeClaim, or an absolute path on the node."""
    path: str
    read_only: bool

    @property
    def is_claim(self) -> bool:
        return not self.source.startswith("/")


@dataclass
class Settings:
    """The flags of `--launcher kubernetes`, and what they mean."""

    image: str | None = IMAGE_FLAG
    workers_per_host: int | None = WORKERS_PER_HOST_FLAG
    namespace: str | None = option("Kubernetes: by default, kubectl's current namespace.", "NAME")
    worker_resources: str | None = option("Kubernetes: for each worker pod, such as cpu=4,memory=16Gi,gpu=1.", "LIST")
    server_resources: str | None = option("Kubernetes: for each server pod.", "LIST")
    shm_size: str | None = option("Kubernetes: limit /dev/shm, which by default may use the pod's memory.", "SIZE")
    volume: list[str] | None = option("Kubernetes: mount a claim or a node's folder. Repeatable.", "SOURCE:PATH[:ro]")
    fs_group: int | None = option("Kubernetes: give this group every file of the writable volumes.", "GID", low=1)
    image_pull_policy: str | None = option(
        "Kubernetes: by default Always, unless --image has a digest.", "Always|IfNotPresent|Never"
    )
    node_selector: list[str] | None = option("Kubernetes: run workers on such nodes. Repeatable.", "KEY=VALUE")
    label: list[str] | None = option("Kubernetes: put this label on every object. Repeatable.", "KEY=VALUE")
    active_deadline: int | None = option("Kubernetes: stop pods that have run for this long.", "SECONDS", low=1)
    pending_timeout: float | None = option(
        "Kubernetes: how long pods may wait to start, even for new nodes. By default, 900.", "SECONDS"
    )

    def __post_init__(self) -> None:
        if not self.image:
            raise InputError("--launcher kubernetes needs --image. Build one from paceline's Dockerfile.")
        if not re.fullmatch(r"\w[\w.:/@-]*", self.image, re.ASCII):
            raise InputError(f"--image must be a name such as registry/train:1, but got {self.image!r}.")
        if self.namespace is not None and not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", self.namespace):
            raise InputError(f"--namespace {self.namespace!r} is not valid. `kubectl get namespaces` lists them.")
        if (seconds := self.pending_timeout) is not None and not seconds > 0:
            raise InputError(f"--pending-timeout must be a positive number of seconds, but got {seconds:g}.")
        # A user who gives a timeout expects to wait, so a cluster that has no room yet is then not refused.
        self.pending_seconds = self.pending_timeout or PENDING_SECONDS
        self.has_digest = "@" in self.image
        # A tag can be pushed again, and a node would go on using the image that it has.
        policy = self.image_pull_policy or ("IfNotPresent" if self.has_digest else "Always")
        self.pull_policy = _PULL_POLICIES.get(policy.lower())
        if not self.pull_policy:
            raise InputError(f"--image-pull-policy must be Always, IfNotPresent or Never, but got {policy!r}.")
        self.volumes = [read_volume(text) for text in self.volume or []]
        if len({"/dev/shm", *(volume.path for volume in self.volumes)}) <= len(self.volumes):
            raise InputError("each --volume needs a path of its own, other than /dev/shm. Change one.")
        if self.shm_size is not None:
            check_size("--shm-size", self.shm_size)
        self.node_labels = read_labels("--node-selector", self.node_selector)
        self.labels = read_labels("--label", self.label)


def amount(quantity: str) -> Fraction:
    """The value of a Kubernetes quantity such as "500m" or "16Gi"."""
    if not (match := _QUANTITY.fullmatch(quantity)):
        raise ValueError(quantity)
    return Fraction(match[1]) * _UNITS[match[2]]


def read_resources(flag: str, text: str | None) -> dict[str, str]:
    """Parse a list such as `cpu=4,memory=16Gi,gpu=1`."""
    resources: dict[str, str] = {}
    for entry in _entries(text or ""):
        name, _, quantity = entry.partition("=")
        if "/" not in name:
            name = {"gpu": GPU, "gpus": GPU, "cpus": "cpu"}.get(name.lower(), name.lower())
        if not (quantity and (name == "cpu" or name.startswith(_SIZES) or "/" in name)):
            raise InputError(
                f"{flag}: {entry!r} is not a valid resource. An example is cpu=4,memory=16Gi,gpu=1; "
                "other devices need their full names, as in amd.com/gpu=1."
            )
        if name in resources:
            raise InputError(f"{flag} gives {name} twice. Remove one.")
        if name.startswith(_SIZES):
            check_size(f"{name} in {flag}", quantity)
        elif not re.fullmatch(r"\d{1,9}(\.\d{1,3}|m)?" if name == "cpu" else r"\d{1,9}", quantity, re.ASCII):
            example = "4, 0.5 or 500m" if name == "cpu" else "1, because a device cannot be divided"
            raise InputError(f"{flag}: {entry!r} is not a valid amount. Use a value such as {example}.")
        resources[name] = quantity
    return {name: quantity for name, quantity in resources.items() if amount(quantity)}


def read_labels(flag: str, texts: list[str] | None) -> dict[str, str]:
    """Parse a list such as `pool=gpu,example.com/team=vision`."""
    labels: dict[str, str] = {}
    for entry in _entries(",".join(texts or [])):
        if not (match := _LABEL.fullmatch(entry)):
            raise InputError(f"{flag} takes labels such as example.com/team=vision, but got {entry!r}.")
        if match[1] in labels:
            raise InputError(f"{flag} gives {match[1]} twice. Remove one.")
        labels[match[1]] = match[2] or ""
    return labels


def check_size(what: str, quantity: str) -> None:
    # Kubernetes would read 16 as 16 bytes, and 512m as half a byte.
    if not _QUANTITY.fullmatch(quantity) or amount(quantity) < 1_000_000:
        raise InputError(f"{what} must be a size of at least 1M, such as 512Mi or 16Gi, but got {quantity!r}.")


def read_volume(text: str) -> Volume:
    if not (match := _VOLUME.fullmatch(text.strip())):
        raise InputError(
            f"--volume {text!r} is not valid. Write CLAIM:/PATH for a PersistentVolumeClaim, or /NODE/PATH:/PATH for "
            "a folder that every node has, and add :ro to mount it read-only."
        )
    return Volume(match["source"], str(PurePosixPath(match["path"])), match["mode"] == "ro")


def _entries(text: str) -> list[str]:
    return re.findall(r"[^,;\s]+", re.sub(r"\s*=\s*", "=", text))


class Workload(NamedTuple):
    """The pods of one role: an Indexed Job."""

    name: str
    role: str
    size: int
    """The number of workers or servers."""
    per_pod: int
    command: list[str]
    resources: dict[str, str]
    variables: dict[str, str]

    @property
    def pods(self) -> int:
        return self.size // self.per_pod

    @property
    def places(self) -> dict[Host, list[Any]]:
        """The ranks of each pod, by the host name that Kubernetes gives it."""
        return {
            Host(f"{self.name}-{index}"): places_in_pod(self.role, index, self.per_pod, self.size)
            for index in range(self.pods)
        }


class Manifests:
    def __init__(
        self, job_spec: JobSpec, settings: Settings, run_id: str = "", restored_pods: Collection[int] = ()
    ) -> None:
        """A restart keeps the first attempt's `run_id`, and its `restored_pods` wait for the files of the last one."""
        self.job_spec, self.settings, self.restored_pods = job_spec, settings, restored_pods
        self.name = f"paceline-{secrets.token_hex(4)}"
        self.run_id = run_id or self.name
        self.secret = secrets.token_hex(32)
        self.selector = f"{_JOB_LABEL}={self.name}"
        common = {name: value for name, value in forwarded_variables().items() if name not in _LOCAL_VARIABLES}
        common |= job_spec.setup.variables
        per_pod = min(settings.workers_per_host or 1, job_spec.workers)
        resources = read_resources("--worker-resources", settings.worker_resources)
        variables = common | job_spec.worker_variables
        self.workers = Workload(self.name, "worker", job_spec.workers, per_pod, job_spec.command, resources, variables)
        resources = read_resources("--server-resources", settings.server_resources)
        name, variables = f"{self.name}-server", common | job_spec.server_variables
        self.servers = Workload(name, "server", job_spec.servers, 1, SERVER_COMMAND, resources, variables)
        self.workloads = [workload for workload in (self.workers, self.servers) if workload.size]
        own_labels = {"app.kubernetes.io/name": "paceline", _JOB_LABEL: self.name}
        if taken := [key for key in settings.labels if key in (*own_labels, _ROLE_LABEL)]:
            raise InputError(f"--label {taken[0]} is one that paceline sets itself. Remove it.")
        self._labels = settings.labels | own_labels
        self._credentials_name = f"{self.name}-env"
        given = (item for workload in self.workloads for item in workload.variables.items())
        self._credentials = {name: value for name, value in given if _is_private(name, value)}
        self._stop_seconds = min(job_spec.stop_seconds, 86_400)  # Kubernetes needs a finite number.

    @property
    def objects(self) -> list[Object]:
        """In the order in which to create them. The workers' Job is last."""
        credentials = [self._secret(self._credentials_name, self._credentials)] if self._credentials else []
        return [*credentials, *self._printable_objects()]

    def describe(self) -> str:
        """The objects as YAML. In place of the user's credentials, it has the command that creates their Secret."""
        text = as_yaml(self._printable_objects())
        if not (names := list(self._credentials)):
            return text
        namespace = [f"--namespace={self.settings.namespace}"] if self.settings.namespace else []
        # For a line that has only a name, kubectl takes the value from its own environment.
        create = ["kubectl", *namespace, "create", "secret", "generic", self._credentials_name]
        command = f"printf '%s\\n' {shlex.join(names)} | {shlex.join(create)} --from-env-file=/dev/stdin"
        return f"# The values of your own variables are not shown. Create their Secret first:\n#   {command}\n{text}"

    def pod(self, workload: Workload) -> Object:
        """A pod like those that the workload's Job will create."""
        return self._object("v1", "Pod", f"{workload.name}-0", spec=self._pod_spec(workload))

    def _object(self, api_version: str, kind: str, name: str, **content: object) -> Object:
        namespace = {"namespace": self.settings.namespace} if self.settings.namespace else {}
        metadata = {"name": name, **namespace, "labels": self._labels}
        return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **content}

    def _printable_objects(self) -> list[Object]:
        secret = self._secret(self.name, {"PACELINE_SECRET": self.secret})
        return [secret, self._service(), self._network_policy(), *map(self._job, reversed(self.workloads))]

    def _secret(self, name: str, values: dict[str, str]) -> Object:
        data = {key: base64.b64encode(value.encode()).decode() for key, value in values.items()}
        return self._object("v1", "Secret", name, immutable=True, data=data)

    def _network_policy(self) -> Object:
        """Training traffic is not authenticated, so only the job's own pods may connect to its pods."""
        own_pods = {"podSelector": {"matchLabels": {_JOB_LABEL: self.name}}}
        spec = {**own_pods, "policyTypes": ["Ingress"], "ingress": [{"from": [own_pods]}]}
        return self._object("networking.k8s.io/v1", "NetworkPolicy", self.name, spec=spec)

    def _service(self) -> Object:
        spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {_JOB_LABEL: self.name}}
        return self._object("v1", "Service", self.name, spec=spec)

    def _job(self, workload: Workload) -> Object:
        metadata = {"labels": self._labels | {_ROLE_LABEL: workload.role}, "annotations": _DO_NOT_MOVE}
        spec = {
            "completionMode": "Indexed",
            "completions": workload.pods,
            "parallelism": workload.pods,
            "backoffLimit": 0,
            "ttlSecondsAfterFinished": _KEEP_SECONDS,
            "template": {"metadata": metadata, "spec": self._pod_spec(workload)},
        }
        return self._object("batch/v1", "Job", workload.name, spec=spec)

    def _pod_spec(self, workload: Workload) -> Object:
        volumes, mounts = self._volumes(workload)
        security: Object = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
        if workload.role == "worker" and self.settings.fs_group:
            security |= {"fsGroup": self.settings.fs_group, "fsGroupChangePolicy": "OnRootMismatch"}
        container = {
            "name": CONTAINER,
            "image": self.settings.image,
            "imagePullPolicy": self.settings.pull_policy,
            "command": self._agent_command(workload),
            "args": list(map(_literal, workload.command)),
            "env": self._environment(workload),
            "resources": {"requests": workload.resources, "limits": workload.resources},
            "volumeMounts": mounts,
            "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
            "terminationMessagePolicy": "FallbackToLogsOnError",
        }
        spec = {
            "subdomain": self.name,
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": math.ceil(self._stop_seconds + protocol.GRACE_SECONDS + _SAVING_SECONDS),
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "securityContext": security,
            "containers": [container],
            "volumes": volumes,
        }
        if self.settings.active_deadline:
            spec["activeDeadlineSeconds"] = self.settings.active_deadline
        if workload.role == "worker" and self.settings.node_labels:
            spec["nodeSelector"] = self.settings.node_labels
        # Clusters taint the nodes that have a device with its name, and not all add the toleration themselves.
        if devices := [name for name in workload.resources if "/" in name]:
            spec["tolerations"] = [{"key": name, "operator": "Exists", "effect": "NoSchedule"} for name in devices]
        if workload.role == "server":  # A server helps most if it has its node's network link to itself.
            term = {"labelSelector": {"matchLabels": {_JOB_LABEL: self.name}}, "topologyKey": "kubernetes.io/hostname"}
            apart = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": term}]}
            spec["affinity"] = {"podAntiAffinity": apart}
        return spec

    def _agent_command(self, workload: Workload) -> list[str]:
        options = {
            "role": workload.role,
            "per-pod": workload.per_pod,
            "pods": self.workers.pods + self.servers.pods,
            # The launcher should time out first, because its message has more detail.
            "start-timeout": f"{self.settings.pending_seconds + 2 * RENDEZVOUS_SECONDS:g}",
            "stop-timeout": f"{self._stop_seconds:g}",
        }
        flags = [f"--{name}={value}" for name, value in options.items()]
        if workload.role == "worker":
            flags += [f"--volume={_literal(volume.path)}" for volume in self.settings.volumes]
            flags += [f"--restored-pod={index}" for index in self.restored_pods]
            flags += ["--has-gpu"] * (GPU in workload.resources)
        return [*_agent_module("pod"), *flags, "--"]

    def _environment(self, workload: Workload) -> list[Object]:
        # By default, torch would start a thread for each of the node's cores.
        threads = amount(workload.resources.get("cpu", "1")) // workload.per_pod if workload.role == "worker" else 1
        plain = {
            "MASTER_ADDR": f"{self.name}-0.{self.name}",
            "MASTER_PORT": str(_MASTER_PORT),
            "WORLD_SIZE": str(self.workers.size),
            "PACELINE_SERVERS": str(self.servers.size),
            "TORCHELASTIC_RUN_ID": self.run_id,
            "TORCHELASTIC_MAX_RESTARTS": str(self.job_spec.max_restarts),
            PRIVATE_STORE_VARIABLE: str(_MASTER_PORT),
            **self.job_spec.timeout_variables,
            "OMP_NUM_THREADS": str(max(1, threads)),
        } | workload.variables
        private = {
            name: self._credentials_name for name, value in workload.variables.items() if _is_private(name, value)
        }
        private["PACELINE_SECRET"] = self.name
        return [
            *({"name": name, "value": _literal(value)} for name, value in plain.items() if name not in private),
            *({"name": name, "valueFrom": {"secretKeyRef": {"name": private[name], "key": name}}} for name in private),
        ]

    def _volumes(self, workload: Workload) -> tuple[list[Object], list[Object]]:
        """The pod's volumes, and their mounts. Servers read no data."""
        wanted = self.settings.volumes if workload.role == "worker" else []
        limit = {"sizeLimit": self.settings.shm_size} if self.settings.shm_size else {}
        volumes = {"": {"name": "shm", "emptyDir": {"medium": "Memory", **limit}}}
        mounts: list[Object] = [{"name": "shm", "mountPath": "/dev/shm"}]
        written = {volume.source for volume in wanted if not volume.read_only}
        for volume in wanted:
            # The claim's own flag, not the mount's, decides how it is attached and whether fsGroup changes its files.
            source: Object = (
                {"persistentVolumeClaim": {"claimName": volume.source, "readOnly": volume.source not in written}}
                if volume.is_claim
                else {"hostPath": {"path": volume.source, "type": "Directory"}}
            )
            name = volumes.setdefault(volume.source, {"name": f"volume-{len(volumes)}", **source})["name"]
            mounts.append({"name": name, "mountPath": volume.path, "readOnly": volume.read_only})
        return list(volumes.values()), mounts


def in_pod(pod: str, *arguments: str) -> list[str]:
    """The arguments with which `kubectl exec` runs the agent's `pod_output`."""
    return [pod, f"--container={CONTAINER}", "--", *_agent_module("pod_output"), *arguments]


def as_yaml(objects: list[Object]) -> str:
    try:
        import yaml
    except ImportError as error:
        raise InputError("--launcher kubernetes needs PyYAML. Run `pip install 'paceline[kubernetes]'`.") from error

    def represent_text(dumper: Any, text: str) -> Any:
        return dumper.represent_scalar("tag:yaml.org,2002:str", text, None if _SAFE_UNQUOTED.fullmatch(text) else '"')

    dumper: Any = type("Dumper", (yaml.SafeDumper,), {"ignore_aliases": lambda *_: True})
    dumper.add_representer(str, represent_text)
    return str(yaml.dump_all(objects, Dumper=dumper, sort_keys=False, width=math.inf))


def _agent_module(name: str) -> list[str]:
    # With -E, a PYTHONPATH that is meant for the workers cannot replace the agent's modules.
    return ["python3", "-E", "-m", f"paceline.launch.agent.{name}"]


def _is_private(name: str, value: str) -> bool:
    """What --env takes from the launcher's variables may be a credential, so it stays out of the pods' descriptions."""
    return os.environ.get(name) == value and name not in forwarded_variables()


def _literal(text: str) -> str:
    """The kubelet expands $(NAME) in arguments and values, and makes $ of $$."""
    return text.replace("$", "$$")
