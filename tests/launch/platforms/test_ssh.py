"""Jobs on hosts with a real sshd."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest

from tests.launch.runs import by_rank, finish, lockstep, read_until, wait_until
from tests.support import needs

AWKWARD = ["two words", "it's", '"quoted"', "$HOME `id` $(id)", "line\nbreak", "", "-n", "*", "back\\slash", "\udcffé"]

PLAIN_DDP = """
import os, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
for step in range(5):
    if (dist.get_rank(), step) == (1, 3):
        exec(sys.argv[1])
    model.zero_grad()
    model(torch.tensor([dist.get_rank() + 1.0])).backward()
print(model.module.weight.grad.item())
dist.destroy_process_group()
"""


def listening(cluster, index):
    table = subprocess.check_output(cluster.on(index, "ss", "-Hltn"), text=True)
    return {line.split()[3] for line in table.splitlines() if not line.split()[3].endswith(":22")}


def test_uneven_slots_meet_on_the_real_network_in_the_active_environment(ssh_user, cluster):
    a, b, c = cluster.hosts
    (ssh_user.folder / "hosts").write_text(f"root@{a}:22 slots=2\n{b}\n{c}\n{c}\n")
    script = "echo $(hostname) $LOCAL_RANK/$LOCAL_WORLD_SIZE $MASTER_ADDR $GLOO_SOCKET_IFNAME $PWD $(command -v python)"
    result = ssh_user.run("launch", *cluster.flags("hosts"), "sh", "-c", script)
    rest = f"10.77.0.1 eth0 {ssh_user.folder} {sys.prefix}/bin/python"
    places = [f"{a} 0/2", f"{a} 1/2", f"{b} 0/1", f"{c} 0/2", f"{c} 1/2"]
    assert by_rank(result.stdout) == {rank: [f"{place} {rest}"] for rank, place in enumerate(places)}


def test_arguments_variables_and_paths_arrive_unchanged_and_other_variables_stay_behind(ssh_user, cluster):
    folder = ssh_user.folder / "a 'b' \"c\" $d\ne"
    folder.mkdir()
    value = "=:".join(AWKWARD)
    ssh_user.variables |= {"FORWARDED": value, "PRIVATE": "x"}
    flags = ["--env", "FORWARDED", "--env", f"SET={value}", "--env-worker", f"FOR_WORKERS:{value}"]
    program = """import json, os, sys
print(json.dumps([sys.argv[1:], os.getcwd(), *map(os.getenv, ["FORWARDED", "SET", "FOR_WORKERS", "PRIVATE"])]))"""
    result = ssh_user.run("launch", *cluster.flags(), *flags, "--", "python", "-c", program, *AWKWARD, cwd=folder)
    assert json.loads(by_rank(result.stdout)[2][0]) == [AWKWARD, str(folder), value, value, value, None]


def test_an_unchanged_ddp_script_runs_and_listens_only_on_the_chosen_interface(ssh_user, cluster):
    needs.programs("ss")
    pause = "print('paused')\nwhile not os.path.exists('go'): time.sleep(0.05)"
    launcher = ssh_user.start("launch", *cluster.flags(), "-n", 2, "python", "-c", PLAIN_DDP, pause)
    read_until(launcher.stdout, "paused")
    for index in 0, 1:
        addresses = {address.partition(":")[0] for address in listening(cluster, index)}
        assert addresses - {"127.0.0.1", "127.0.0.2"} == {f"10.77.0.{index + 1}"}
    (ssh_user.folder / "go").touch()
    assert by_rank(launcher.stdout.read()) == {0: ["1.5"], 1: ["1.5"]}
    assert launcher.wait() == 0


def test_gloos_own_errors_are_not_taken_for_the_cause(ssh_user, cluster):
    wrapper = ["sh", "-c", '"$@" || { [ $RANK = 1 ] && sleep 2 && exit 6; }', "sh"]  # Rank 1 exits last.
    command = [*wrapper, "python", "-c", PLAIN_DDP, "os._exit(1)"]
    result = ssh_user.run("launch", *cluster.flags(), "-n", 2, *command)
    assert result.returncode == 6
    assert f"rank 1 on {cluster.hosts[1]} failed with status 6" in result.stderr
    assert "Traceback" not in result.stderr
    assert ssh_user.processes() == {}


def test_two_jobs_share_hosts_without_meeting_and_open_no_control_port(ssh_user, cluster):
    needs.programs("ss")
    pause = "print('paused', os.environ['MASTER_PORT'])\nwhile not os.path.exists('go'): time.sleep(0.05)"
    launchers = [ssh_user.start("launch", *cluster.flags(), *lockstep(rank=1, step=3, fault=pause)) for _ in range(2)]
    assert len({read_until(launcher.stdout, "paused") for launcher in launchers}) == 2
    assert [listening(cluster, index) for index in range(3)] == [set()] * 3
    launchers[0].terminate()
    assert launchers[0].wait(10) == 1
    (ssh_user.folder / "go").touch()
    assert launchers[1].wait(30) == 0


def test_interface_overrides_the_network_and_a_dead_end_is_named(ssh_user, cluster):
    alone = ssh_user.run("launch", *cluster.flags(), "-n", 1, "--interface", "eth0", "printenv", "MASTER_ADDR")
    assert by_rank(alone.stdout) == {0: ["10.77.0.1"]}
    result = ssh_user.run("launch", *cluster.flags(), "--interface", "docker0", "true")
    assert result.returncode == 1
    assert f"{cluster.hosts[0]} cannot connect to {cluster.hosts[1]} at 172.17.0.1" in result.stderr


def test_a_host_that_refuses_ssh_is_named_with_the_fix_and_nothing_starts(ssh_user, cluster):
    (ssh_user.folder / "hosts").write_text(f"{cluster.hosts[0]}\n{cluster.hosts[1]}:23\n")
    result = ssh_user.run("launch", *cluster.flags("hosts"), "touch", "started")
    assert result.returncode == 1
    assert re.fullmatch(f"paceline: error: {cluster.hosts[1]}:23: .*refused.*Start sshd there.*\n", result.stderr)
    assert not (ssh_user.folder / "started").exists()
    assert ssh_user.processes() == {}


def test_a_host_with_an_unknown_key_is_refused(ssh_user, cluster):
    ssh = f"ssh -F {cluster.folder}/ssh_config -o UserKnownHostsFile={ssh_user.folder}/none"
    result = ssh_user.run("launch", *cluster.flags(), "-n", 1, "--ssh-command", ssh, "true")
    assert result.returncode == 1
    assert "Host key verification failed" in result.stderr


@pytest.fixture
def login_script(cluster):
    """Sets what the last host runs when ssh starts a shell there."""

    def write(text):
        subprocess.run(cluster.on(2, "sh", "-c", "cat > /root/.bashrc"), input=text, text=True, check=True)

    yield write
    write("")


def test_a_chatty_login_script_does_no_harm(ssh_user, cluster, login_script):
    login_script("echo '{welcome'; printf 'no newline'; export GREETED=yes")
    result = ssh_user.run("launch", *cluster.flags(), "sh", "-c", "echo $GREETED")
    assert by_rank(result.stdout) == {0: [""], 1: [""], 2: ["yes"]}


def test_a_chatty_login_script_neither_breaks_a_copy_nor_is_blamed_for_its_failure(ssh_user, cluster, login_script):
    needs.programs("git", "rsync")
    (ssh_user.folder / "data").write_bytes(os.urandom(1 << 21))
    chatter = "echo Welcome; printf 'no newline'; echo 'module loaded' >&2"
    login_script(chatter)
    result = ssh_user.run("launch", *cluster.flags(), "--sync-dst-dir", "one", "cmp", "data", ssh_user.folder / "data")
    assert result.returncode == 0, result.stderr
    login_script(f"{chatter}; mkdir -p ~/bin; ln -sf /bin/sh ~/bin; PATH=~/bin")
    result = ssh_user.run("launch", *cluster.flags(), "--sync-dst-dir", "two", "true")
    assert re.search(f"{cluster.hosts[2]}: rsync failed .*rsync: not found", result.stderr), result.stderr


def test_logins_that_a_busy_jump_host_drops_are_tried_again(ssh_user, cluster):
    needs.programs("git", "rsync")
    sshd = [shutil.which("sshd"), "-D", "-e", "-f", cluster.folder / "sshd_config", "-p", 2222]
    jump_host = ssh_user.start_program(*sshd, "-o", "MaxStartups=1")
    read_until(jump_host.stderr, "listening")
    config = ssh_user.folder / "config"
    jump = f"Host jump\nHostName {cluster.hosts[0]}\nPort 2222\nHost * !jump\nProxyJump jump\n"
    config.write_text((cluster.folder / "ssh_config").read_text() + jump)
    flags = ["--ssh-command", f"ssh -F {config}", "--sync-dst-dir", "jumped"]
    result = ssh_user.run("launch", *cluster.flags(), *flags, "ls")
    assert by_rank(result.stdout) == {rank: ["config"] for rank in range(3)}, result.stderr
    (ssh_user.folder / "hosts").write_text(f"{cluster.hosts[1]}:23")
    result = ssh_user.run("launch", *cluster.flags("hosts"), *flags, "true")
    assert "open failed: connect failed: Connection refused" in result.stderr
    jump_host.terminate()
    assert "MaxStartups" in finish(jump_host, 10).stderr


def test_a_host_that_never_starts_is_named(ssh_user, cluster, login_script):
    login_script("cat > /dev/null")
    result = ssh_user.run("launch", *cluster.flags(), "--start-timeout", 6, "true")
    assert result.returncode == 1
    assert f"{cluster.hosts[2]}: cannot start the agent (no answer in 6 s)" in result.stderr
    wait_until(lambda: not ssh_user.processes(), 10)


@pytest.mark.parametrize("target", ["launcher", "agent"])
def test_sigkill_leaves_nothing_on_any_host(ssh_user, cluster, target):
    fault = "print(os.getppid()); hang_here()"
    launcher = ssh_user.start("launch", *cluster.flags(), *lockstep(rank=2, step=3, fault=fault))
    agent = int(launcher.stdout.readline().split()[-1])
    os.kill(agent if target == "agent" else launcher.pid, signal.SIGKILL)
    result = finish(launcher, 10)
    assert result.returncode != 0
    assert (
        target == "launcher" or f"{cluster.hosts[2]}: lost this host (its agent was killed by SIGKILL)" in result.stderr
    )
    wait_until(lambda: not ssh_user.processes(), 10)


def test_a_working_folder_that_hosts_lack_is_named_with_the_fix(ssh_user, cluster):
    ssh_user.program = ["sh", "-c", 'mkdir "$0" && cd "$0" && exec "$@"', cluster.scratch / "mine", *ssh_user.program]
    result = ssh_user.run("launch", *cluster.flags(), "true")
    assert result.returncode == 2
    assert f"{cluster.hosts[1]}, {cluster.hosts[2]}: cannot enter the working folder" in result.stderr
    assert "--sync-dst-dir" in result.stderr


def test_launch_warns_of_a_file_in_the_command_that_a_host_lacks(ssh_user, cluster):
    data = cluster.scratch / "train.rec"
    for index in 0, 1:
        subprocess.run(cluster.on(index, "touch", data), check=True)
    result = ssh_user.run("launch", *cluster.flags(), "true", f"--data={data}")
    assert f"warning: {cluster.hosts[2]}: {data} is absent" in result.stderr


@pytest.mark.parametrize("in_repository", [True, False])
def test_sync_copies_what_git_would_track_to_private_disks(ssh_user, cluster, in_repository):
    needs.programs("git", "rsync")
    kept = ["a b's $x.py", "keep.log", "sub/deep/c.txt", "nested/d.py"]
    for name in [*kept, "x.log", "out/model", "sub/deep/e.tmp", "env/pyvenv.cfg"]:
        (ssh_user.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (ssh_user.folder / name).touch()
    (ssh_user.folder / ".gitignore").write_text("*.log\n!keep.log\n/out/\nsub/**/*.tmp\n")
    for repository in ["nested", "."][: 1 + in_repository]:
        subprocess.run(["git", "init", "-q", ssh_user.folder / repository], check=True)
    destination = cluster.scratch / f"to {in_repository} 'a' $b [c]\nd" / "job"
    result = ssh_user.run("launch", *cluster.flags(), "--sync-dst-dir", destination, "find", "-type", "f")
    expected = {f"./{name}" for name in [*kept, ".gitignore"]}
    assert [set(lines) for lines in by_rank(result.stdout).values()] == [expected] * 3, result.stderr
    assert not destination.exists()
