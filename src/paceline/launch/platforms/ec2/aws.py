"""Calling AWS, and finding and removing a job's resources by their tags, although EC2's lists lag behind.

The tags are the only record of a job's resources, so the call that creates a resource also sets them.
"""

import os
import random
import re
import secrets
import socket
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from importlib.util import find_spec
from typing import Any, NamedTuple, Self

from paceline.errors import InputError, PacelineError
from paceline.text import format_list

Reply = dict[str, Any]

LAG_SECONDS = 300.0
"""How long AWS says to wait for a new resource to be known throughout EC2."""

NOT_PERMITTED = {"UnauthorizedOperation", "AccessDenied", "AccessDeniedException"}

_THROTTLED = {"RequestLimitExceeded", "ThrottlingException", "TooManyRequestsException"}
_BAD_CREDENTIALS = {"AuthFailure", "RequestExpired", "ExpiredToken", "InvalidClientTokenId", "SignatureDoesNotMatch"}
_LONGEST_PAUSE_SECONDS = 15.0
_SIGN_IN = "Sign in with `aws sso login` or `aws configure`, or set AWS_PROFILE."

FORMAT = "2"
_READABLE_FORMATS = ("1", FORMAT)  # A paceline that writes 1 would remove instances that are kept for their results.
CLUSTER = "paceline:cluster"

TIMEOUT_SECONDS = 1800.0  # The largest instances take twenty minutes to end.
UNKNOWN_SECONDS = 60.0

_MOST_FAILED_ROUNDS = 8
_IDS_A_CALL = 500
_IN_USE = {"DependencyViolation", "InvalidGroup.InUse", "InvalidPlacementGroup.InUse"}


class AwsError(PacelineError):
    def __init__(self, service: str, error: Any) -> None:
        self.code: str = error.response["Error"].get("Code", "")
        self.reason: str = error.response["Error"].get("Message", "").partition(" Encoded authorization")[0]
        self.permission = f"{service.replace('-', '')}:{error.operation_name}"
        self.is_server_fault = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0) >= 500
        message = f"{self.permission} failed with {self.code} ({self.reason.rstrip('.')})."
        if self.code in NOT_PERMITTED:
            self.status, message = InputError.status, f"{message} Ask for that permission."
        elif self.code in _BAD_CREDENTIALS:
            self.status, message = InputError.status, f"{message} {_SIGN_IN} Check this machine's clock too."
        elif self.code in _THROTTLED or self.is_server_fault:
            message += " Try again later."
        elif self.code.endswith(("LimitExceeded", "CountExceeded")):
            message += " Ask for less, look at `paceline ec2 list`, or raise that limit in Service Quotas."
        super().__init__(message)


class Interrupted(Exception):
    """Raised in a thread that calls AWS, once another has set `Aws.interruption`."""


class Aws:
    """One account and region, found as the `aws` command finds them.

    Each method imports boto3 itself, because it is optional and every `paceline launch` imports this module.
    """

    def __init__(self) -> None:
        if not find_spec("boto3"):
            raise InputError("EC2 needs boto3. Install it with `pip install 'paceline[ec2]'`.")
        import boto3
        from botocore.exceptions import BotoCoreError, ClientError

        self.interruption = threading.Event()
        self._clients: dict[str, Any] = {}
        try:
            self._session = boto3.Session(region_name=os.environ.get("AWS_REGION") or None)
            credentials = self._session.get_credentials()
            frozen = credentials and credentials.get_frozen_credentials()
        except (BotoCoreError, ClientError, RuntimeError) as error:
            raise InputError(f"cannot read the AWS credentials ({error}). {_SIGN_IN}") from error
        if not frozen:
            raise InputError(f"there are no AWS credentials on this machine. {_SIGN_IN}")
        if not self._session.region_name:
            raise InputError("no AWS region is chosen. Set AWS_REGION, to us-east-1 for example.")
        self.region: str = self._session.region_name
        self.secrets: list[str] = [secret for secret in (frozen.secret_key, frozen.token) if secret]

    def client(self, service: str) -> Any:
        from botocore.config import Config
        from botocore.exceptions import BotoCoreError

        if service not in self._clients:
            # botocore gets few retries, because nothing can interrupt them and it also retries a lack of capacity.
            config = Config(retries={"mode": "standard", "total_max_attempts": 3}, connect_timeout=10)
            try:
                self._clients[service] = self._session.client(service, config=config)
            except (BotoCoreError, ValueError) as error:
                raise InputError(f"{str(error).rstrip('.')}. Check AWS_REGION and AWS_ENDPOINT_URL.") from error
        return self._clients[service]

    def call(self, operation: str, service: str = "ec2", retry_on: Collection[str] = (), **parameters: Any) -> Reply:
        """Tries again while AWS throttles, or answers with a code in `retry_on`."""
        from botocore.exceptions import BotoCoreError, ClientError, HTTPClientError
        from botocore.exceptions import ConnectionError as BotoConnectionError

        for _ in self.attempts(LAG_SECONDS):
            client = self.client(service)
            try:
                reply: Reply = getattr(client, operation)(**parameters)
                return reply
            except ClientError as error:
                refusal = AwsError(service, error)
                if refusal.code in _BAD_CREDENTIALS:
                    self._forget_credentials()
                if refusal.code not in {*_THROTTLED, *retry_on}:
                    raise refusal from error
            except (BotoConnectionError, HTTPClientError) as error:
                fix = "Check the network and AWS_REGION."
                raise PacelineError(f"cannot call AWS in {self.region} ({error}). {fix}") from error
            except (BotoCoreError, RuntimeError) as error:  # botocore reports expired credentials as either.
                self._forget_credentials()
                fix = f"Check the credentials. {_SIGN_IN}"
                raise PacelineError(f"cannot call AWS in {self.region} ({error}). {fix}") from error
        raise refusal

    def describe(self, operation: str, key: str, filters: dict[str, list[str]], **parameters: Any) -> list[Reply]:
        """The items under `key` on every page. A page may be empty and yet not the last."""
        parameters["Filters"] = [{"Name": name, "Values": values} for name, values in filters.items()]
        items = []
        while True:
            page = self.call(operation, **parameters)
            items += page.get(key, [])
            if not page.get("NextToken"):
                return items
            parameters["NextToken"] = page["NextToken"]

    def instances(self, filters: dict[str, list[str]]) -> list[Reply]:
        reservations = self.describe("describe_instances", "Reservations", filters, MaxResults=1000)
        return [instance for reservation in reservations for instance in reservation["Instances"]]

    def instances_of(self, cluster: str) -> dict[str, Reply]:
        # By tag, since asking for an id that EC2 does not know yet is an error.
        return {instance["InstanceId"]: instance for instance in self.instances({f"tag:{CLUSTER}": [cluster]})}

    def attempts(self, timeout_seconds: float) -> Iterator[float]:
        """Yields the time spent pausing so far: at once, and then after ever longer pauses until patience runs out."""
        waited, pause = 0.0, 1.0
        while not self.interruption.is_set():
            yield waited
            if waited >= timeout_seconds:
                return
            self._sleep(pause * random.uniform(0.75, 1.25))  # Jitter separates jobs that were throttled together.
            waited, pause = waited + pause, min(2 * pause, _LONGEST_PAUSE_SECONDS)
        raise Interrupted

    def _forget_credentials(self) -> None:
        """The next call reads them again, since the user may have signed in anew while the job ran."""
        import boto3
        from botocore.exceptions import BotoCoreError

        with suppress(BotoCoreError):
            self._session, self._clients = boto3.Session(region_name=self.region), {}

    def _sleep(self, seconds: float) -> None:
        self.interruption.wait(seconds)


class ClusterTags(NamedTuple):
    name: str
    """The name of the cluster, which is all the resources of one job. Its key pair and groups have this name too."""
    owner: str
    deadline: datetime
    """When its instances stop themselves."""

    @classmethod
    def new(cls, lifetime: timedelta) -> Self:
        owner = f"{os.environ.get('USER') or os.getuid()}@{socket.gethostname()}"
        return cls(f"paceline-{secrets.token_hex(5)}", owner, (datetime.now(UTC) + lifetime).replace(microsecond=0))

    @classmethod
    def read(cls, resource: Reply) -> Self | None:
        """None for a resource whose tags this paceline would not have written."""
        tags = {tag["Key"]: tag["Value"] for tag in resource.get("Tags", [])}
        if tags.get("paceline:format") not in _READABLE_FORMATS:
            return None
        if not re.fullmatch("paceline-[0-9a-f]{10}", tags.get(CLUSTER, "")):
            return None
        try:
            deadline = datetime.fromisoformat(tags["paceline:deadline"]).astimezone(UTC)
            return cls(tags[CLUSTER], tags["paceline:owner"], deadline)
        except (KeyError, ValueError):
            return None

    def specifications(self, *resource_types: str, role: str = "") -> list[Reply]:
        tags = {
            "Name": f"{self.name}-{role}" if role else self.name,
            CLUSTER: self.name,
            "paceline:format": FORMAT,
            "paceline:owner": self.owner,
            "paceline:deadline": self.deadline.isoformat(),
        }
        listed = [{"Key": key, "Value": value} for key, value in tags.items()]
        return [{"ResourceType": resource_type, "Tags": listed} for resource_type in resource_types]


class Kind(NamedTuple):
    noun: str
    describe: str
    list_key: str
    id_key: str
    delete: str


INSTANCE = Kind("instance", "describe_instances", "Reservations", "InstanceId", "terminate_instances")
KEY_PAIR = Kind("key pair", "describe_key_pairs", "KeyPairs", "KeyName", "delete_key_pair")
SECURITY_GROUP = Kind(
    "security group", "describe_security_groups", "SecurityGroups", "GroupId", "delete_security_group"
)
PLACEMENT_GROUP = Kind(
    "placement group", "describe_placement_groups", "PlacementGroups", "GroupName", "delete_placement_group"
)
SPOT_REQUEST = Kind(
    "spot request",
    "describe_spot_instance_requests",
    "SpotInstanceRequests",
    "SpotInstanceRequestId",
    "cancel_spot_instance_requests",
)
KINDS = [SPOT_REQUEST, INSTANCE, KEY_PAIR, SECURITY_GROUP, PLACEMENT_GROUP]
"""In the order of removal: a spot request would replace its instance. Volumes and network cards go with theirs."""


class Reference(NamedTuple):
    kind: Kind
    id: str

    def __str__(self) -> str:
        return f"{self.kind.noun} {self.id}"


class Resource(NamedTuple):
    reference: Reference
    state: str
    tags: ClusterTags

    @property
    def is_going(self) -> bool:
        return self.state in ("shutting-down", "deleting")

    @property
    def is_gone(self) -> bool:
        """EC2 goes on listing some things for an hour after their end."""
        return self.state in ("terminated", "deleted", "cancelled", "closed", "failed")


def find_resources(aws: Aws, kind: Kind, name: str | None = None) -> list[Resource]:
    """Those of the cluster called `name`, or of any."""
    filters = {f"tag:{CLUSTER}": [name]} if name else {"tag-key": [CLUSTER]}
    found = aws.instances(filters) if kind is INSTANCE else aws.describe(kind.describe, kind.list_key, filters)
    return [
        Resource(Reference(kind, item[kind.id_key]), _state(item), tags)
        for item in found
        if (tags := ClusterTags.read(item)) and name in (None, tags.name)
    ]


def _state(item: Reply) -> str:
    state = item.get("State", "")
    return str(state["Name"] if isinstance(state, dict) else state)


class Removal:
    """Lists and deletes repeatedly until nothing is left.

    A failure for one kind of resource does not affect the others.
    """

    def __init__(self, aws: Aws, name: str, kinds: Collection[Kind], notify: Callable[[str], None]) -> None:
        self._aws, self.name, self._kinds, self.notify = aws, name, kinds, notify
        self._made: set[Reference] = set()
        self._last_made_at = -LAG_SECONDS
        self._least_seconds = 0.0
        self._gone: set[Reference] = set()
        self._kept: set[Reference] = set()

    def command(self, verb: str) -> str:
        return f"`AWS_REGION={self._aws.region} paceline ec2 {verb} {self.name}`"

    def expect(self, kind: Kind, *ids: str) -> None:
        """These were just made, so a list that lacks them proves nothing for a while."""
        self._made |= {Reference(kind, made) for made in ids}
        self._last_made_at = time.monotonic()

    def expect_the_unknown(self) -> None:
        """A call failed in a way that leaves open whether it made something."""
        self._least_seconds = UNKNOWN_SECONDS

    def end_instances(self) -> None:
        if self._expected([INSTANCE]):
            self._remove_instances()

    def stop_and_keep(self, ids: Collection[str]) -> list[str]:
        """Stop these instances and terminate the others. Returns those of `ids` that still have their disks."""
        listed = self._aws.instances_of(self.name)
        states = {key: listed[key]["State"]["Name"] if key in listed else "unknown" for key in ids}
        kept = [key for key in ids if states[key] not in ("shutting-down", "terminated")]
        self._kept = {Reference(INSTANCE, key) for key in kept}
        # Cancelling the request of a stopped spot instance would terminate it.
        self._kept |= {Reference(SPOT_REQUEST, listed.get(key, {}).get(SPOT_REQUEST.id_key, "")) for key in kept}
        try:
            self._call_on("stop_instances", "InstanceIds", [key for key in kept if states[key] == "running"])
        finally:
            self._remove_instances()
        return kept

    def remove_all(self) -> None:
        self._remove(self._kinds, self._least_seconds)

    def _remove_instances(self) -> None:
        self._remove([SPOT_REQUEST, INSTANCE] if SPOT_REQUEST in self._kinds else [INSTANCE], least_seconds=0)

    def _remove(self, kinds: Collection[Kind], least_seconds: float) -> None:
        with suppress(PacelineError):  # This stops the bill even if no list can be had.
            self._delete(SPOT_REQUEST, self._expected([SPOT_REQUEST]))
            self._delete(INSTANCE, self._expected([INSTANCE]))
        lag_seconds = self._last_made_at + LAG_SECONDS - time.monotonic()
        failed_rounds, has_notified = 0, False
        for waited in self._aws.attempts(TIMEOUT_SECONDS):
            listed, errors = self._sweep(kinds)
            left = {*listed, *(self._expected(kinds) if errors or waited < lag_seconds else ())}
            if not left and not errors and waited >= least_seconds:
                return
            failed_rounds = failed_rounds + 1 if errors else 0
            if failed_rounds == _MOST_FAILED_ROUNDS:
                break
            if waited > 10 and not has_notified:
                has_notified = True
                self.notify("waiting for EC2 to finish removing, which takes minutes for large instances")
        reason = errors[0] if errors else f"EC2 still lists them after {TIMEOUT_SECONDS / 60:g} minutes."
        raise PacelineError(
            f"{format_list(sorted(map(str, left))) or 'something'} may be left: {reason} "
            f"Try again with {self.command('fetch' if self._kept else 'remove')}."
        )

    def _sweep(self, kinds: Collection[Kind]) -> tuple[set[Reference], list[PacelineError]]:
        """What is listed and not gone yet, and the errors that may be permanent."""
        listed, errors = set(), []
        for kind in kinds:
            try:
                found = find_resources(self._aws, kind, self.name)
                found = [resource for resource in found if resource.reference not in self._kept]
                self._gone |= {resource.reference for resource in found if resource.is_gone}
                listed |= {resource.reference for resource in found}
                self._delete(kind, {resource.reference for resource in found if not resource.is_going} - self._gone)
            except PacelineError as error:
                if not (isinstance(error, AwsError) and _will_pass(error.code)):
                    errors.append(error)
        return listed - self._gone, errors

    def _delete(self, kind: Kind, to_delete: set[Reference]) -> None:
        if kind is INSTANCE:  # These are gone only once they are listed so.
            self._call_on(kind.delete, "InstanceIds", sorted(instance.id for instance in to_delete))
        elif kind is SPOT_REQUEST:
            self._call_on(kind.delete, "SpotInstanceRequestIds", sorted(spot.id for spot in to_delete))
            self._gone |= to_delete
        else:
            for reference in to_delete:
                self._aws.call(kind.delete, **{kind.id_key: reference.id})
                self._gone.add(reference)

    def _call_on(self, operation: str, key: str, ids: list[str]) -> None:
        for first in range(0, len(ids), _IDS_A_CALL):
            parameters: Reply = {key: ids[first : first + _IDS_A_CALL]}
            self._aws.call(operation, **parameters)

    def _expected(self, kinds: Collection[Kind]) -> set[Reference]:
        return {made for made in self._made if made.kind in kinds} - self._gone - self._kept


def _will_pass(code: str) -> bool:
    return code in _IN_USE or code.endswith((".NotFound", ".Unknown"))
