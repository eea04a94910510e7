"""Which files of a folder may be sent to a host: those that git would track, except for credentials."""

import os
import re
import shutil
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from paceline.errors import InputError

_SECRET_NAME = re.compile(
    r"""(^|/) ( [^/]*\.(env|envrc|pem|key|ppk|p12|pfx|jks|keytab|kubeconfig)
              | \.env[._-](?!example$|sample$|template$)[^/]+
              | [._]netrc | \.(pypirc|npmrc|pgpass|s3cfg|boto|git-credentials) | id_(rsa|dsa|ecdsa|ed25519)
              | \.?(credentials|secrets?)(\.(json|ya?ml|toml|ini|txt|csv))? | kaggle\.json | kubeconfig | rclone\.conf
              | \.(ssh|aws|gnupg|kube|azure|docker|secrets|huggingface|config/gcloud)/.* )$""",
    re.VERBOSE | re.IGNORECASE,
)
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY")
_MAX_KEY_BYTES = 1 << 14


@dataclass
class Listing:
    """Paths start at the listed folder."""

    files: list[str] = field(default_factory=list)
    tracked: set[str] = field(default_factory=set)
    """Those of `files` that have been added to git."""
    secrets: list[str] = field(default_factory=list)
    """The files that are left out only because they look like credentials."""


def read_listing(folder: Path) -> Listing:
    """What git would track in `folder`, repository or not, with nested repositories and without environments.

    A file that looks like a credential is left out, unless git tracks it or .gitignore has the line `!NAME`.
    """
    for program in "git", "rsync":
        if not shutil.which(program):
            raise InputError(f"--sync-dst-dir needs {program} on this machine. Install it.")
    command = ["ls-files", "-z", "-t", "--cached", "--others", "--exclude-standard", "--exclude=__pycache__"]
    # rsync's own reading of .gitignore gets `!` and `**` wrong. Status 1 is "in a repository, and not ignored".
    if _git(folder, "check-ignore", "-q", ".").returncode == 1:
        result = _git(folder, *command)
    else:
        with tempfile.TemporaryDirectory() as empty:
            _git(folder, "init", "--bare", empty)
            result = _git(folder, "--git-dir", empty, "--work-tree", ".", *command)
    if result.returncode:
        raise InputError(f"git cannot list the files in {folder}: {os.fsdecode(result.stderr).strip()}")
    environments = tuple(f"{mark.parent.name}/" for mark in folder.glob("*/pyvenv.cfg"))
    ignore_file = folder / ".gitignore"
    rules = os.fsdecode(ignore_file.read_bytes()).splitlines() if ignore_file.is_file() else []
    asked_for = {rule[1:].strip().removeprefix("/") for rule in rules if rule.startswith("!")}
    listing = Listing()
    for line in filter(None, os.fsdecode(result.stdout).split("\0")):
        tag, name = line.split(" ", 1)
        path = folder / name
        if name.startswith(environments):
            continue
        if path.is_symlink() or path.is_file():
            if tag != "?":
                listing.tracked.add(name)
            is_held_back = tag == "?" and name not in asked_for and _looks_secret(name, path)
            (listing.secrets if is_held_back else listing.files).append(name)
        elif (path / ".git").exists():
            inner = read_listing(path)
            listing.files += [str(Path(name, file)) for file in inner.files]
            listing.tracked |= {str(Path(name, file)) for file in inner.tracked}
            listing.secrets += [str(Path(name, file)) for file in inner.secrets]
    return listing


def _looks_secret(name: str, path: Path) -> bool:
    if _SECRET_NAME.search(name):
        return True
    # ssh keys and the keys of cloud service accounts take any name.
    with suppress(OSError):
        if path.suffix in ("", ".json") and path.stat().st_size < _MAX_KEY_BYTES:
            return bool(_PRIVATE_KEY.search(path.read_bytes()))
    return False


def _git(folder: Path, *arguments: str) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run(["git", *arguments], cwd=folder, capture_output=True)
