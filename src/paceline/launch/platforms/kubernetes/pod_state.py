"""What a pod's status says: why it waits, why it was taken away, and how it ended."""

import re
from typing import NamedTuple

from paceline.launch.platforms.kubernetes.manifests import CONTAINER, Object

DELETED = "it was deleted"

_PULL_FIX = (
    "Check --image, push it where the nodes can pull it, and give the namespace's account a pull secret if need be."
)
# Why a container may wait, and will go on waiting, with what to do about each.
_PERMANENT_ERRORS = {
    "ErrImageNeverPull": _PULL_FIX,
    "InvalidImageName": "Correct --image.",
    "CreateContainerConfigError": "The image must name a user other than root by number, as `USER 1000` does.",
    "CreateContainerError": "Check the image and the volumes.",
}
# Other failures of a pull, such as a rate limit or a timeout, pass when the kubelet tries again.
_REFUSED_PULL = re.compile(
    r"not ?found|(manifest|name) unknown|does not exist|no match for platform"
    r"|unauthorized|forbidden|denied|no basic auth",
    re.IGNORECASE,
)


class Termination(NamedTuple):
    status: int
    reason: str
    message: str
    """The end of its log, or why the container could not start."""


class PodState:
    """A pod as last seen, or as it is before its Job has made it."""

    def __init__(self, pod: Object | None = None) -> None:
        pod = pod or {}
        self.name: str = pod.get("metadata", {}).get("name", "")
        self.node: str = pod.get("spec", {}).get("nodeName", "")
        self.is_deleted = "deletionTimestamp" in pod.get("metadata", {})
        self._status: Object = pod.get("status", {})
        self._conditions = {condition["type"]: condition for condition in self._status.get("conditions", [])}
        # A service mesh may have added containers of its own.
        own: Object = next(
            (entry for entry in self._status.get("containerStatuses", []) if entry["name"] == CONTAINER), {}
        )
        self._container: Object = own.get("state", {})
        self.image_digest: str = own.get("imageID", "").partition("@")[2]
        """Empty until the image is there, and for one that came from no registry."""

    @property
    def is_pending(self) -> bool:
        return self._status.get("phase") in (None, "Pending")

    @property
    def is_unreachable(self) -> bool:
        """Having no probe, a container that runs is unready only if its node has stopped reporting."""
        return "running" in self._container and self._conditions.get("Ready", {}).get("status") == "False"

    @property
    def obstacle(self) -> str:
        """What keeps it pending, if that is known."""
        scheduling, waiting = self._conditions.get("PodScheduled", {}), self._container.get("waiting", {})
        return explain(scheduling if scheduling.get("status") == "False" else waiting if "message" in waiting else {})

    @property
    def fix(self) -> str | None:
        """What the user must do, if waiting will not help."""
        waiting = self._container.get("waiting", {})
        if waiting.get("reason") in ("ErrImagePull", "ImagePullBackOff"):
            return _PULL_FIX if _REFUSED_PULL.search(waiting.get("message", "")) else None
        return _PERMANENT_ERRORS.get(waiting.get("reason"))

    @property
    def only_backs_off(self) -> bool:
        """Between two pulls, older kubelets do not repeat why the last one failed."""
        return self._container.get("waiting", {}).get("reason") == "ImagePullBackOff" and not self.fix

    @property
    def disruption(self) -> str:
        """Why it was taken away, if it was."""
        if (target := self._conditions.get("DisruptionTarget", {})).get("status") == "True":
            return explain(target)
        if self._status.get("phase") == "Failed" and "reason" in self._status:
            return explain(self._status)
        return DELETED if self.is_deleted else ""

    @property
    def termination(self) -> Termination | None:
        if ended := self._container.get("terminated"):
            return Termination(ended["exitCode"], ended.get("reason", ""), ended.get("message", ""))
        return {"Succeeded": Termination(0, "", ""), "Failed": Termination(1, "", "")}.get(
            self._status.get("phase", "")
        )


def explain(item: Object) -> str:
    """Conditions, states and events all have a reason and a message."""
    return ": ".join(filter(None, [item.get("reason"), item.get("message")])).strip().rstrip(".")
