"""What the user asks of EC2: the flags and the files to send, with the checks of them that need no call to AWS."""

import mmap
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from ipaddress import IPv4Network
from itertools import pairwise
from pathlib import Path

from paceline.errors import InputError
from paceline.flags import option
from paceline.launch.jobs import JobFolder
from paceline.launch.listing import read_listing
from paceline.launch.spec import IMAGE_FLAG, SSH_COMMAND_FLAG, WORKERS_PER_HOST_FLAG, JobSpec

MAX_HOURS = 24 * 90
MARGIN = timedelta(minutes=30)
"""The time for saving and fetching, between the job's deadline and the instances' own."""

_PRIVATE_RANGES = [IPv4Network(text) for text in ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10")]
_FIND_ADDRESS = "Give this machine's public IPv4 address, which `curl checkip.amazonaws.com` prints, or a range."

_RECIPES_OUT = "run"

_SECRET_VARIABLES = {"AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"}
_PRIVATE_FOLDERS = {".aws", ".ssh"}
_PRIVATE_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
_FIRST_BYTES = 1 << 16


@dataclass
class Ec2Options:
    """The flags of `--launcher ec2`. They are saved with the job, so that `paceline ec2 fetch` can log in again."""

    instance_type: str | None = option("EC2: the workers' instance type, such as g6.xlarge.", "TYPE")
    server_instance_type: str | None = option("EC2: by default, the same as the workers'.", "TYPE")
    workers_per_host: int | None = WORKERS_PER_HOST_FLAG
    ssh_from: str | None = option("EC2: this machine's IPv4 address or range, to which ssh is opened.", "ADDRESS")
    ssh_command: str | None = SSH_COMMAND_FLAG
    spot: bool = option("EC2: use spot instances.", default=False)
    ami: str | None = option("EC2: by default, AWS's Deep Learning Base AMI.", "ID")
    image: str | None = IMAGE_FLAG
    subnet: str | None = option("EC2: by default, any subnet of the default VPC.", "ID")
    disk_gib: int | None = option("EC2: each disk's size. By default, 100 GiB are left free.", "N", low=1, high=16384)
    instance_profile: str | None = option("EC2: give the instances this IAM role.", "NAME")
    max_hours: float = option("EC2: stop the job and its instances after this long.", "HOURS", default=12)
    send: list[Path] | None = option("EC2: also send this, although git ignores it. Repeatable.", "PATH")
    yes: bool = option("EC2: start the instances without asking.", default=False)

    def __post_init__(self) -> None:
        if not self.instance_type:
            raise InputError("--launcher ec2 needs --instance-type, such as g6.xlarge.")
        if not 0 < self.max_hours <= MAX_HOURS:
            raise InputError(f"--max-hours must be more than 0 and at most {MAX_HOURS}, but got {self.max_hours:g}.")
        if self.image is not None and not re.fullmatch(r"\w[\w.:/@-]*", self.image, re.ASCII):
            raise InputError(f"--image must be a name that `docker pull` accepts, but got {self.image!r}.")
        if self.registry and not self.instance_profile:
            raise InputError(
                f"{self.registry} is private, and your credentials stay on this machine. "
                "Add --instance-profile NAME, with a role that may pull from it."
            )
        if self.is_inside_vpc and not self.subnet:
            raise InputError(
                f"--ssh-from {self.ssh_from} is private. {_FIND_ADDRESS} From inside a VPC, add --subnet ID instead."
            )

    @property
    def ssh_range(self) -> IPv4Network:
        if not self.ssh_from:
            raise InputError(f"--launcher ec2 needs --ssh-from, the address that ssh is opened to. {_FIND_ADDRESS}")
        try:
            network = IPv4Network(self.ssh_from.strip(), strict=False)
        except ValueError as error:
            raise InputError(f"--ssh-from {self.ssh_from!r} is not an IPv4 address. {_FIND_ADDRESS}") from error
        if network.is_loopback or network.is_link_local or network.is_multicast or network.is_unspecified:
            raise InputError(f"no connection reaches EC2 from --ssh-from {self.ssh_from}. {_FIND_ADDRESS}")
        return network

    @property
    def is_inside_vpc(self) -> bool:
        """Whether this machine reaches the instances by their private addresses."""
        return any(map(self.ssh_range.subnet_of, _PRIVATE_RANGES))

    @property
    def registry(self) -> str | None:
        """The host of `image`, if that is a private registry at ECR."""
        match = re.match(r"(\d+\.dkr\.ecr\.[\w-]+\.amazonaws\.com(?:\.cn)?)/", self.image or "")
        return match[1] if match else None


def is_recipe(command: list[str]) -> bool:
    return "paceline train " in " ".join(command[:5])


def value_of(flag: str, command: list[str]) -> str | None:
    """What `command` gives last for one of its own flags, as `--flag VALUE` or `--flag=VALUE`."""
    words = [part for word in command for part in (word.split("=", 1) if word.startswith("-") else [word])]
    return dict(pairwise(words)).get(flag)


@dataclass(frozen=True)
class UploadSet:
    """Paths start at the working folder."""

    tracked: list[str]
    """What the launcher copies to any host, as git would track it."""
    extra: list[str]
    """The other files in `sources`, with links followed."""
    sources: list[str]
    """What --send or the command names, where git ignores some of it."""
    total_bytes: int
    warnings: list[str]


def collect_uploads(options: Ec2Options, spec: JobSpec) -> UploadSet:
    if not os.access(".", os.W_OK):
        raise InputError(f"results cannot be fetched into {Path.cwd()}. Start from a folder that you may write in.")
    _refuse_shared_out(spec.command)
    for path in options.send or []:
        if not (_is_inside(str(path)) and path.exists()):
            raise InputError(f"--send {path} is not in the working folder. Give a relative path, or link it there.")
    words = [word.partition("=")[2] if word.startswith("-") else word for word in spec.command]
    words += _implied_paths(spec.command)
    paths = [word for word in dict.fromkeys(words) if os.path.exists(word) and Path(word).parts]  # noqa: PTH110
    tracked = read_listing(Path.cwd()).files
    known = set(tracked)
    extra = {}
    for source in [*filter(_is_inside, paths), *map(str, options.send or [])]:
        _refuse_dead_link(Path(source), known)
        if files := [name for name in _files_in(Path(source)) if name not in known]:
            extra[source] = files
            known.update(files)
    warnings = [
        f"{path} is not a relative path in the working folder, so the instances will have it only if the AMI does."
        for path in paths
        if not _is_inside(path)
    ]
    extra_files = [name for files in extra.values() for name in files]
    total_bytes = sum(stat.st_size for stat in [*map(os.lstat, tracked), *map(os.stat, extra_files)])
    return UploadSet(tracked, extra_files, list(extra), total_bytes, warnings)


def _refuse_shared_out(command: list[str]) -> None:
    """A recipe locks its --out on the instances, which does not prevent two jobs from fetching into one folder here."""
    if not ((out := _recipes_out(command)) and _is_inside(str(out))):
        return
    for job in JobFolder.all():
        if job.is_running() and any(job.path.glob("paceline-*")):  # Only a job on EC2 has such a folder, for its keys.
            other = job.describe()
            if (theirs := _recipes_out(other.command)) and Path(other.folder, theirs).resolve() == out.resolve():
                raise InputError(f"job {job.name} is fetching its run into {out}. Stop it, or change --out.")


def _recipes_out(command: list[str]) -> Path | None:
    """None for a command that keeps no run."""
    is_training = is_recipe(command) and value_of("--benchmark", command) in (None, "0")
    return Path(value_of("--out", command) or _RECIPES_OUT) if is_training else None


def _implied_paths(command: list[str]) -> list[str]:
    """What a recipe reads though its command does not name it."""
    if not is_recipe(command):
        return []
    paths = [] if value_of("--out", command) else [_RECIPES_OUT]
    if (prefix := value_of("--model-prefix", command)) and (epoch := value_of("--load-epoch", command)):
        paths.append(f"{prefix}-{epoch.zfill(4)}.safetensors")
    for flag in "--data-train", "--data-val":
        if (data := value_of(flag, command) or "").endswith(".rec"):
            sources_of_names = (data.removesuffix(".rec") + ending for ending in (".classes.txt", ".lst"))
            paths += [*filter(os.path.exists, sources_of_names)][:1]
    return paths


def _is_inside(path: str) -> bool:
    return not path.startswith(("/", "~")) and ".." not in Path(path).parts


def _refuse_dead_link(source: Path, tracked: set[str]) -> None:
    for link in source, *source.parents:
        if (
            str(link) in tracked
            and link.is_symlink()
            and not _is_inside(os.path.normpath(link.parent / link.readlink()))
        ):
            raise InputError(
                f"{link} would arrive as a link to nothing. Add it to .gitignore, and what it links to is sent."
            )


def _files_in(source: Path) -> Iterator[str]:
    if source.is_file():
        yield str(source)
    for folder, subfolders, names in os.walk(source, followlinks=True):
        real = Path(folder).resolve()
        # A link to a folder above would have no end.
        subfolders[:] = [name for name in subfolders if not real.is_relative_to(Path(folder, name).resolve())]
        yield from (str(path) for name in names if (path := Path(folder, name)).is_file())


def check_no_credentials(secrets: list[str], spec: JobSpec, uploads: UploadSet) -> None:
    # Emulators of AWS accept short words as keys, and any text may contain such a word.
    secrets = [secret for secret in secrets if len(secret) >= 20]
    _check_words(secrets, spec)
    _check_files(secrets, uploads)


def _check_words(secrets: list[str], spec: JobSpec) -> None:
    variables = [*spec.setup.variables.items(), *spec.worker_variables.items(), *spec.server_variables.items()]
    for where, text in [*variables, *(("the command", word) for word in spec.command)]:
        if where in _SECRET_VARIABLES or any(secret in text for secret in secrets):
            raise InputError(
                f"{where} holds AWS credentials, which stay on this machine. "
                "Remove them, and give the instances a role with --instance-profile."
            )


def _check_files(secrets: list[str], uploads: UploadSet) -> None:
    private = [Path(os.environ.get(name, usual)).expanduser() for name, usual in _PRIVATE_FILES.items()]
    private = [path for path in private if path.is_file()]
    tracked = (name for name in uploads.tracked if not Path(name).is_symlink())  # Those arrive without their content.
    for name in *tracked, *uploads.extra:
        path = Path(name).absolute()
        if _PRIVATE_FOLDERS.intersection(path.parts) or any(map(path.samefile, private)) or _holds(path, secrets):
            raise InputError(
                f"{name} would be sent, and credentials stay on this machine. "
                "Start from the project's own folder, or have git ignore it and do not name it."
            )


def _holds(path: Path, secrets: list[str]) -> bool:
    """Text is searched to its end. Of a binary file, such as a data set, only the beginning is."""
    try:
        with path.open("rb") as file:
            first = file.read(_FIRST_BYTES)
            if len(first) < _FIRST_BYTES or b"\0" in first:
                return any(secret.encode() in first for secret in secrets)
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
                return any(text.find(secret.encode()) >= 0 for secret in secrets)
    except OSError as error:
        raise InputError(f"cannot send {path} ({error.strerror}). Make it readable, or have git ignore it.") from error
