"""Commands for the instances, with a script in the place of ssh."""

import asyncio

from paceline.launch.hosts import Host
from paceline.launch.jobs import JobFolder
from paceline.launch.platforms.ec2 import access
from paceline.launch.platforms.ec2.access import InstanceSsh, Keys
from paceline.launch.platforms.ec2.options import Ec2Options
from paceline.launch.transport import in_background


def test_a_private_image_is_pulled_with_the_instances_own_role(tmp_path):
    registry = "123456789012.dkr.ecr.eu-west-1.amazonaws.com"
    flags = Ec2Options(
        "c5.large", ssh_from="203.0.113.7", ssh_command="false", image=f"{registry}/a", instance_profile="b"
    )
    ssh, scripts = InstanceSsh(flags, Keys(JobFolder(tmp_path), "keys")), []
    ssh.shell_command = lambda host, script: scripts.append(script) or ["true"]
    asyncio.run(ssh.get_ready(Host("instance"), "job", print))
    assert scripts[-1].endswith(
        "aws ecr get-login-password --region eu-west-1"
        f" | sudo -n docker login --username AWS --password-stdin {registry}"
        f" && sudo -n docker pull --quiet {registry}/a"
    )


def stand_in_for_ssh(folder, script):
    """An `InstanceSsh` that runs `script` here in place of ssh."""
    (folder / "ssh").write_text(f"cd {folder}\n{script}\n")
    flags = Ec2Options("c5.large", ssh_from="203.0.113.7", ssh_command=f"sh {folder}/ssh")
    return InstanceSsh(flags, Keys(JobFolder(folder), "keys"))


RUN_THE_LAST_WORD = 'for word; do :; done; exec sh -c "$word"'


def test_a_login_that_a_jump_host_drops_is_tried_again(tmp_path, pauses):
    drop = "echo 'kex_exchange_identification: Connection closed by remote host' >&2; exit 255"
    ssh = stand_in_for_ssh(tmp_path, f"echo >> tries; [ $(wc -l < tries) = 3 ] || {{ {drop}; }}; {RUN_THE_LAST_WORD}")
    assert asyncio.run(ssh.shell(Host("instance"), "echo here", "", "")) == b"here\n"


def test_a_host_that_hangs_does_not_end_the_renewal_of_the_others_leases(tmp_path, monkeypatch):
    monkeypatch.setattr(access, "_SHORT_SCRIPT_SECONDS", 1)
    monkeypatch.setattr(access, "RENEWAL_SECONDS", 0)
    ssh = stand_in_for_ssh(tmp_path, 'case "$*" in *"-- hung "*) exec sleep 600;; esac; echo >> renewals')
    (renewals := tmp_path / "renewals").touch()

    async def renew_twice():
        ssh.instance_ids = {Host("hung"): "i-0", Host("sound"): "i-1"}
        async with in_background(ssh.renew_leases()) as (renewing,):
            while renewals.stat().st_size < 2:
                await asyncio.sleep(0.05)
            assert not renewing.done()

    asyncio.run(asyncio.wait_for(renew_twice(), 60))
