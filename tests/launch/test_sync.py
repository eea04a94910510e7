"""--sync-dst-dir: the job runs this machine's code, and nothing that a host alone has is lost or overruled."""

import os
import subprocess
import time

import pytest

from paceline.launch.listing import read_listing
from tests.launch.runs import by_rank
from tests.support import needs

HOUR = 3600


def write(folder, files, age_seconds=0):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        if age_seconds:
            os.utime(folder / name, (time.time() - age_seconds,) * 2)


def read(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and ".paceline-replaced" not in str(path)]
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def backups(folder, name):
    return sorted(path.read_text() for path in folder.glob(f".paceline-replaced/*/{name}"))


@pytest.fixture(autouse=True)
def programs():
    needs.programs("git", "rsync")


@pytest.fixture
def host(tmp_path):
    (tmp_path / "host").mkdir()
    return tmp_path / "host"


@pytest.fixture
def sync(user, host):
    def run(*flags, status=0):
        result = user.run("launch", "-n", 1, "--sync-dst-dir", host, *flags, "true")
        assert result.returncode == status, result.stderr
        return result.stderr

    return run


def test_a_hosts_results_stay_in_use_while_code_and_inputs_follow_this_machine(user, host, sync):
    write(user.folder, {"train.py": "1", "model.pt": "local", "init.pt": "1", "labels.json": "1", "#": "1"}, HOUR)
    sync()
    results = {"model.pt": "train", "best.pt": "trained", "table.csv": "host's", "run/metrics.jsonl": "host's"}
    results |= {"run/checkpoints/step-5/state": "host's", "saved/epoch_3.pth": "host's", "run/args.yaml": "host's"}
    write(host, results | {"train.py": "edited on the host"})
    edits = {"train.py": "2", "#": "2", "init.pt": "2", "labels.json": "2", "saved/resnet50.pth": "new"}
    write(user.folder, edits | {"table.csv": "older"}, HOUR / 2)
    local_try = ["best.pt", "run/metrics.jsonl", "run/model.safetensors", "run/checkpoints/step-9/state"]
    write(user.folder, dict.fromkeys([*local_try, "run/args.yaml", "saved/epoch_20.pth"], "newer"))
    said = sync()
    assert read(host) == results | edits
    assert "keeping the host's own best.pt, model.pt" in said
    assert "not copying run/checkpoints/step-9/state, run/model.safetensors, saved/epoch_20.pth" in said
    assert "replacing the host's own train.py, with a backup in" in said

    before = (user.folder / "train.py").stat()
    write(user.folder, {"train.py": "3"})
    os.utime(user.folder / "train.py", ns=(before.st_atime_ns, before.st_mtime_ns))
    sync()
    assert read(host) == results | edits | {"train.py": "3"}
    assert backups(host, "train.py") == ["2", "edited on the host"]


def test_a_conflict_that_times_cannot_settle_changes_nothing_until_the_user_decides(user, host, sync):
    theirs = {"train.py": "old", "model.pt": "host's", "same.txt": "same"}
    write(host, theirs, HOUR)
    ours = {"train.py": "new", "model.pt": "local", "same.txt": "same"}
    write(user.folder, ours)
    assert "has its own model.pt, and this machine has another" in sync(status=2)
    assert read(host) == theirs
    sync("--sync-overwrite")
    assert read(host) == ours
    assert (backups(host, "model.pt"), backups(host, "same.txt")) == (["host's"], [])


def test_a_hosts_links_and_folders_stay_unless_they_hide_code(user, host, sync, tmp_path):
    disk = tmp_path / "disk"
    write(disk, {"README": "host's"})
    write(host, {"out/model": "host's", "logs": "host's", "cache/a": "host's"})
    links = {"data": disk, "a/b/data": disk, "gone": tmp_path / "unmounted", "last.pt": disk / "README"}
    links |= {"latest": host / "out", "train.py": disk / "README"}
    (host / "a/b").mkdir(parents=True)
    for name, target in links.items():
        (host / name).symlink_to(target)
    local = ["data/README", "data/more", "a/b/data/c/d", "gone/e", "last.pt", "out", "logs/f", "train.py"]
    write(user.folder, dict.fromkeys(local, "local"))
    for name in "cache", "latest":
        (user.folder / name).symlink_to("data")
    user.folder.chmod(0o777)
    host.chmod(0o700)
    sync()
    assert (host / "train.py").read_text() == "local"
    assert [path.readlink() for path in host.glob(".paceline-replaced/*/train.py")] == [links.pop("train.py")]
    assert {name: (host / name).readlink() for name in links} == links
    assert [(host / name).read_text() for name in ("out/model", "logs", "cache/a")] == ["host's"] * 3
    assert host.stat().st_mode & 0o777 == 0o700

    write(user.folder, {"data/load.py": "code"})
    assert "has its own data," in sync(status=2)
    sync("--sync-overwrite")
    assert read(host) == read(user.folder)
    assert backups(host, "out/model") == ["host's"]
    assert read(disk) == {"README": "host's"}


def test_a_model_trained_on_one_host_outlasts_the_doctor_and_no_host_gets_the_stale_one(ssh_user, cluster):
    write(ssh_user.folder, {"model.pt": "stale"}, HOUR)
    flags = [*cluster.flags(), "--sync-dst-dir", "~"]
    assert ssh_user.run("launch", *flags, "sh", "-c", "[ $RANK != 1 ] || echo trained > model.pt").returncode == 0
    (ssh_user.folder / "hosts").write_text(cluster.hosts[1])
    ssh_user.run("doctor", *cluster.flags("hosts"), "--sync-dst-dir", "~")
    result = ssh_user.run("launch", *flags, "sh", "-c", "cat model.pt 2>/dev/null || echo none")
    assert by_rank(result.stdout) == {0: ["none"], 1: ["trained"], 2: ["none"]}, result.stderr


def test_after_a_restart_an_idle_hosts_old_code_is_replaced_but_edits_since_the_launch_stay_out(user, host):
    write(user.folder, {"edited.py": "launched", "outdated.py": "launched"}, HOUR)
    first_try = 'echo edit > "$0/edited.py"; echo old > outdated.py; exit 1'
    command = ["sh", "-c", f'[ "$PACELINE_RESTART" ] || {{ {first_try}; }}', user.folder]
    result = user.run("launch", "-n", 1, "--max-restarts", 1, "--sync-dst-dir", host, *command)
    assert result.returncode == 0, result.stderr
    assert read(host) == {"edited.py": "launched", "outdated.py": "launched"}


def test_hosts_that_share_the_folder_keep_one_backup_of_what_it_held(ssh_user, cluster, host, tmp_path):
    write(host, {"train.py": "host's", "run.sh/a": "host's"})
    write(ssh_user.folder, {"train.py": "local", "run.sh": "local"})
    (tmp_path / "link").symlink_to(host)
    result = ssh_user.run("launch", *cluster.flags(), "--sync-dst-dir", tmp_path / "link", "true")
    assert result.returncode == 0, result.stderr
    assert read(host) == read(ssh_user.folder)
    assert backups(host, "train.py") == backups(host, "run.sh/a") == ["host's"]


def test_credentials_travel_only_if_git_tracks_them_or_gitignore_asks_for_them(user, host, sync):
    secrets = [".env", "a/.env.local", "prod.env", "Key.PEM", ".ssh/config", ".netrc", "nested/id_rsa"]
    sent = {"train.py": "", ".env.example": "", "env.py": "", "asked.env": "", "tracked.pem": ""}
    sent[".gitignore"] = "!asked.env\r\n"
    write(user.folder, sent | dict.fromkeys(secrets, "") | {"account.json": '"-----BEGIN PRIVATE KEY-----"'})
    for command in ["init", "-q"], ["init", "-q", "nested"], ["add", "tracked.pem"]:
        subprocess.run(["git", *command], cwd=user.folder, check=True)
    assert "not copying what may hold credentials: .env" in sync()
    assert set(read(host)) == set(read_listing(user.folder).files) == set(sent)
