"""Reaching the instances: ssh with the job's own keys, Docker where there is an image, and the instances' leases.

An instance runs only while a launcher renews its lease, so that none is billed for long with nobody using it.
That takes ssh alone, and so it works when the AWS credentials have expired.
"""

import asyncio
import json
import math
import os
import random
import shlex
import shutil
import subprocess
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime

from paceline.errors import PacelineError
from paceline.launch.channel import HostError
from paceline.launch.hosts import Host
from paceline.launch.jobs import JobFolder
from paceline.launch.platforms.ec2.options import Ec2Options
from paceline.launch.platforms.ssh import SshLauncher
from paceline.launch.transport import capture, last_line, run_all

USER = "ubuntu"
START_MARK = ".paceline-started"
"""A file in the home folder that is older than all that the job writes."""
CONTAINER_LABEL = "paceline"
BOOT_SECONDS = 900.0
SET_UP_SECONDS = 3600.0
RETRY_SECONDS = 5.0

_OWN_HOST_KEYS = "/etc/ssh/ssh_host_ecdsa_key.pub /etc/ssh/ssh_host_rsa_key.pub"
_USE_GPU = "import importlib.util as u; u.find_spec('torch') and __import__('torch').cuda.init()"
_SSH_FAILED = 255
_LOGINS_AT_ONCE = 32
_SHORT_SCRIPT_SECONDS = 60.0
_MOST_DROPS = 12
_OUTPUT_MARK = "paceline-output-starts"  # What comes before it is from a login script.
_HINT_SECONDS = 120.0
# cloud-init installs the keys before sshd starts, so these errors are permanent.
_MOST_REJECTIONS = 5
_REJECTIONS = {
    "Permission denied": f'If the user of that AMI is not {USER}, name it with --ssh-command "ssh -l USER".',
    "Host key verification failed": "Choose an --ami that runs cloud-init, which installs the host's key.",
}

LEASE_SECONDS = 900
RENEWAL_SECONDS = 60.0
LEASE_FOLDER = "/run/paceline"

# Each boot runs this, which powers the instance off when the lease ends, or at the deadline.
# It reads the clock, since `shutdown +N` needs services that have not started yet. A boot after the deadline is for
# `paceline ec2 fetch`, and only the lease applies to it.
_WATCHDOG = """
mkdir -p -m 1777 {folder}
(
    now=$(date +%s); end=$((now + {lease_seconds})); deadline={deadline:.0f}
    [ $now -lt $deadline ] || deadline=$((now * 2))
    while [ $now -lt $end ] && [ $now -lt $deadline ]; do
        sleep 5; now=$(date +%s)
        read -r renewed < {folder}/lease && end=$renewed
    done
    poweroff
) </dev/null >/dev/null 2>&1 &
"""

_MAKE_OWN_HOST_KEYS = "ssh-keygen -A; systemctl try-reload-or-restart ssh || systemctl try-reload-or-restart sshd"
_INSTALL_WHAT_IS_MISSING = (
    "command -v rsync && python3 -c 'import ensurepip' || "
    "{ apt-get update && apt-get -o DPkg::Lock::Timeout=300 install -y rsync python3-venv; }"
)


class Keys:
    """A job's two ssh keys, in a folder that exists as long as its cluster may.

    The host key is only for the first login.
    """

    def __init__(self, job: JobFolder, cluster_name: str) -> None:
        self._folder = job.path / cluster_name
        self.record_file = self._folder / "results.json"

    def exist(self) -> bool:
        return self._folder.exists()

    def make(self) -> None:
        try:
            self._folder.mkdir(mode=0o700)
            (self._folder / ".gitignore").write_text("*\n")  # The working folder may hold this one, and is sent.
            for name in "user", "host":
                command = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", str(self._folder / name)]
                subprocess.run(command, check=True, capture_output=True, start_new_session=True)
            self.trust([self.read("host.pub")])
        except (OSError, subprocess.CalledProcessError) as error:
            raise PacelineError(f"cannot make keys in {self._folder} ({error}). Check its free space.") from error

    def read(self, name: str) -> str:
        return (self._folder / name).read_text()

    def trust(self, host_keys: Iterable[str]) -> None:
        """Accept only these, at any address: an instance that is stopped and started gets another."""
        (self._folder / "known_hosts").write_text("".join(f"* {key.strip()}\n" for key in host_keys))

    def ssh_options(self) -> list[str]:
        folder = str(self._folder).replace("%", "%%").replace("\\", "\\\\").replace('"', '\\"')
        return [
            f'IdentityFile="{folder}/user"',
            "IdentitiesOnly=yes",
            "ForwardAgent=no",
            f'UserKnownHostsFile="{folder}/known_hosts"',
            "GlobalKnownHostsFile=/dev/null",
            "StrictHostKeyChecking=yes",
            "UpdateHostKeys=no",
            "LogLevel=ERROR",  # Otherwise sshd's banner could be mistaken for an error message.
        ]

    def delete(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


class InstanceSsh(SshLauncher):
    """Prepares the instances, and then runs the job on them."""

    def __init__(self, options: Ec2Options, keys: Keys) -> None:
        flags = shlex.join(word for option in keys.ssh_options() for word in ("-o", option))
        super().__init__(ssh_command=f"{options.ssh_command or 'ssh'} {flags}")
        self._options, self.keys = options, keys
        self.instance_ids: dict[Host, str] = {}
        self.folder = ""
        """The job's folder, once `get_ready` has created it."""
        self.gpu_hosts: set[Host] = set()

    def python_command(self, host: Host, arguments: list[str]) -> list[str]:
        if not self._options.image:
            return super().python_command(host, arguments)
        return self.shell_command(host, self._python_in_image(host, self._options.image, arguments))

    def _python_in_image(self, host: Host, image: str, arguments: list[str]) -> str:
        # Without --rm, since the job may write results anywhere in the container.
        flags = [f"--label={CONTAINER_LABEL}", "--interactive", "--init", "--network=host", "--ipc=host"]
        flags += ["--ulimit=memlock=-1"]
        flags += ["--gpus=all"] * (host in self.gpu_hosts)
        flags += [f"--volume={self.folder}:{self.folder}", "--env=HOME=/tmp", "--entrypoint=python3"]
        # As the user of ssh, who must be able to fetch what the job writes. torch wants a name for it.
        user = '--user="$(id -u):$(id -g)" --env=USER="$(id -un)"'
        rest = shlex.join([*flags, image, *arguments])
        return f"exec sudo -n docker run {user} {rest}"

    def suggest_fix(self, host: Host, error_text: str) -> str:
        fixes = (fix for symptom, fix in _REJECTIONS.items() if symptom in error_text)
        if self._options.image and "docker" in error_text.lower():
            return "Check that --image has python3 on its PATH, and is built for the instances' architecture."
        return next(fixes, f"Check that this machine's address is in --ssh-from {self._options.ssh_range}.")

    async def get_ready(self, host: Host, folder: str, notify: Callable[[str], None]) -> None:
        """Wait until `host` has booted, make `folder` there, and pull the image."""
        await self.wait_for_ssh(host, notify)
        quoted = shlex.quote("." if folder == "~" else folder.removeprefix("~/"))
        script = "cloud-init status --wait >/dev/null; rsync --version >/dev/null"
        await self.shell(host, script, "rsync is missing", "Choose an --ami that has it.")
        if host in self.gpu_hosts:
            fix = "Choose an --ami with an NVIDIA driver for this instance type."
            await self.shell(host, "nvidia-smi -L >&2", "its GPUs do not work", fix)
        script = f"touch {START_MARK} && mkdir -p -- {quoted} && cd -- {quoted} && pwd"
        made = await self.shell(host, script, f"cannot make {folder}", "Choose another --sync-dst-dir.")
        self.folder = os.fsdecode(made).removesuffix("\n")
        if image := self._options.image:
            script = f"sudo -n docker pull --quiet {shlex.quote(image)}"
            if registry := self._options.registry:
                password = f"aws ecr get-login-password --region {registry.split('.')[3]}"
                script = f"{password} | sudo -n docker login --username AWS --password-stdin {registry} && {script}"
            fix = "Check --image, and that the AMI has Docker. A private image must be at ECR, with --instance-profile."
            await self.shell(host, script, f"cannot pull {image}", fix)
            if host in self.gpu_hosts:  # Otherwise the job would train on the CPUs, at the price of the GPUs.
                fix = "Use an image whose CUDA version the AMI's driver supports, or a newer --ami."
                script = self._python_in_image(host, image, ["-c", _USE_GPU])
                await self.shell(host, script, f"the torch in {image} cannot use the GPUs", fix)

    async def replace_initial_host_key(self, hosts: list[Host]) -> None:
        """Trust only keys that the instances made themselves: others can read the one in their user data."""
        found = await self.shell_on_each(hosts, f"cat {_OWN_HOST_KEYS}")
        self.keys.trust(key for result in found.values() for key in os.fsdecode(result.stdout).splitlines())
        for host, error in (await self.find_unreachable(hosts)).items():
            what = f"{error.what} with a host key that the instance made itself"
            raise HostError(host, what, "Choose an --ami whose sshd offers an ECDSA or RSA host key.")

    async def renew_leases(self) -> None:
        while True:
            with suppress(OSError):  # Such as too many open files. There are many more tries before the lease ends.
                await self.set_leases(LEASE_SECONDS)
            await asyncio.sleep(RENEWAL_SECONDS)

    async def set_leases(self, seconds: int) -> bool:
        """Have the instances power off after this long. Return whether all of them were reached."""
        script = f"mkdir -p {LEASE_FOLDER} && echo $(($(date +%s) + {seconds})) > {LEASE_FOLDER}/lease"
        return not any(result.returncode for result in (await self.shell_on_each(self.instance_ids, script)).values())

    async def find_unreachable(self, hosts: list[Host]) -> dict[Host, HostError]:
        results = await self.shell_on_each(hosts, "true")
        error_lines = {host: last_line(result.stderr) for host, result in results.items() if result.returncode}
        return {host: self._login_error(host, error_text) for host, error_text in error_lines.items()}

    async def shell_on_each(self, hosts: Iterable[Host], script: str) -> dict[Host, subprocess.CompletedProcess[bytes]]:
        """Run a short script on each host, whether or not it fails on others."""

        async def run_on(host: Host) -> tuple[Host, subprocess.CompletedProcess[bytes]]:
            async with logins:
                return host, await self._execute(host, script, _SHORT_SCRIPT_SECONDS)

        logins = asyncio.Semaphore(_LOGINS_AT_ONCE)
        return dict(await run_all(map(run_on, hosts)))

    async def shell(self, host: Host, script: str, what: str, fix: str, stdin: bytes = b"") -> bytes:
        """What `script` prints. If it fails, the error says `what` and `fix`."""
        result = await self._execute(host, script, SET_UP_SECONDS, stdin)
        if result.returncode:
            raise HostError(host, f"{what} ({last_line(result.stderr)})", fix)
        return result.stdout

    async def connect(self, command: list[str], stdin: bytes = b"") -> subprocess.CompletedProcess[bytes]:
        """Run a command that logs in, and again if a jump host with too many logins in progress drops it."""
        for drops in range(_MOST_DROPS):
            await asyncio.sleep(random.uniform(0, min(drops, RETRY_SECONDS)))
            result = await capture(command, stdin)
            if not (result.returncode and self.was_dropped(os.fsdecode(result.stderr))):
                break
        return result

    async def _execute(
        self, host: Host, script: str, seconds: float, stdin: bytes = b""
    ) -> subprocess.CompletedProcess[bytes]:
        command = self.shell_command(host, f"printf {_OUTPUT_MARK}; {script}")
        try:
            async with asyncio.timeout(seconds):  # Python 3.11's wait_for can lose a cancellation.
                result = await self.connect(command, stdin)
        except TimeoutError:
            return subprocess.CompletedProcess(command, _SSH_FAILED, b"", f"no end after {seconds:g} s".encode())
        result.stdout = result.stdout.partition(_OUTPUT_MARK.encode())[2]
        return result

    async def wait_for_ssh(self, host: Host, notify: Callable[[str], None]) -> None:
        hint_time, rejections, error_text = time.monotonic() + _HINT_SECONDS, 0, "no answer"
        with suppress(TimeoutError):
            async with asyncio.timeout(BOOT_SECONDS):
                while rejections < _MOST_REJECTIONS:
                    if not (result := await capture(self.shell_command(host, "true"))).returncode:
                        return
                    error_text = last_line(result.stderr)
                    rejections += result.returncode != _SSH_FAILED or any(sign in error_text for sign in _REJECTIONS)
                    if time.monotonic() > hint_time:
                        hint_time = math.inf
                        notify(f"still waiting for {host} ({error_text}). {self.suggest_fix(host, error_text)}")
                    await asyncio.sleep(RETRY_SECONDS)
        raise self._login_error(host, error_text)

    def _login_error(self, host: Host, error_text: str) -> HostError:
        return HostError(host, f"cannot log in ({error_text})", self.suggest_fix(host, error_text))


def user_data(keys: Keys, deadline: datetime) -> str:
    """For cloud-init. An instance that ignores it has no watchdog, but nor has it the host key, so no job starts."""
    watchdog = _WATCHDOG.format(folder=LEASE_FOLDER, lease_seconds=LEASE_SECONDS, deadline=deadline.timestamp())
    configuration = {
        "bootcmd": [["sh", "-c", watchdog]],
        "ssh_keys": {"ed25519_private": keys.read("host"), "ed25519_public": keys.read("host.pub").strip()},
        # Ubuntu empties /tmp at each boot, and a stopped instance may hold results there.
        "write_files": [{"path": "/etc/tmpfiles.d/tmp.conf", "content": "d /tmp 1777 root root -\n"}],
        "runcmd": [["sh", "-c", _MAKE_OWN_HOST_KEYS], ["sh", "-c", _INSTALL_WHAT_IS_MISSING]],
    }
    return f"#cloud-config\n{json.dumps(configuration, indent=1)}\n"  # JSON is YAML.
