"""An instance runs only while a launcher renews its lease, so that none is billed for long with nobody using it.

This takes ssh alone, and so it works when the AWS credentials have expired.
"""

import asyncio
import json
from collections.abc import Collection
from contextlib import suppress
from datetime import datetime

from paceline.launch.hosts import Host
from paceline.launch.platforms.ec2.access import InstanceSsh, Keys

LEASE_SECONDS = 900
RENEWAL_SECONDS = 60.0
FOLDER = "/run/paceline"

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


def watchdog(deadline: datetime) -> str:
    """A script for each boot. It powers the instance off when the lease ends, or at `deadline`."""
    return _WATCHDOG.format(folder=FOLDER, lease_seconds=LEASE_SECONDS, deadline=deadline.timestamp())


async def keep_renewing(ssh: InstanceSsh, hosts: Collection[Host]) -> None:
    while True:
        with suppress(OSError):  # Such as too many open files. There are many more tries before the lease ends.
            await _set(ssh, hosts, LEASE_SECONDS)
        await asyncio.sleep(RENEWAL_SECONDS)


async def end(ssh: InstanceSsh, hosts: Collection[Host]) -> bool:
    """Have the instances power off now. Return whether all of them were reached."""
    return await _set(ssh, hosts, 0)


async def _set(ssh: InstanceSsh, hosts: Collection[Host], seconds: int) -> bool:
    script = f"mkdir -p {FOLDER} && echo $(($(date +%s) + {seconds})) > {FOLDER}/lease"
    return not any(result.returncode for result in (await ssh.run_on_each(hosts, script)).values())


def user_data(keys: Keys, deadline: datetime) -> str:
    """For cloud-init. An instance that ignores it has no watchdog, but nor has it the host key, so no job starts."""
    configuration = {
        "bootcmd": [["sh", "-c", watchdog(deadline)]],
        "ssh_keys": {"ed25519_private": keys.read("host"), "ed25519_public": keys.read("host.pub").strip()},
        # Ubuntu empties /tmp at each boot, and a stopped instance may hold results there.
        "write_files": [{"path": "/etc/tmpfiles.d/tmp.conf", "content": "d /tmp 1777 root root -\n"}],
        "runcmd": [["sh", "-c", _MAKE_OWN_HOST_KEYS], ["sh", "-c", _INSTALL_WHAT_IS_MISSING]],
    }
    return f"#cloud-config\n{json.dumps(configuration, indent=1)}\n"  # JSON is YAML.
