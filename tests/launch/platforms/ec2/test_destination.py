"""Which files are fetched, and where checkpoints go when the folder here has some already."""

import os
import subprocess
from unittest.mock import Mock

import pytest

from paceline.checkpoint import folder, lock
from paceline.launch.jobs import JobFolder
from paceline.launch.platforms.ec2 import destination, results
from paceline.launch.platforms.ec2.destination import MANIFEST, Destination, FetchRecord
from tests.support.images import make_tree


def in_checkpoint(number):
    return f"c/{folder.SaveId(number, step=10 * number)}/{MANIFEST}"


def test_the_names_are_those_that_checkpoints_have():
    assert (MANIFEST, ".lock") == (folder.MANIFEST, lock.FILE_NAME)
    assert destination.IN_CHECKPOINT.fullmatch(in_checkpoint(3)).group("folder", "number") == ("c/", "3")


@pytest.mark.parametrize("was_sent", [True, False])
def test_a_job_adds_checkpoints_only_to_a_run_that_it_was_sent(tmp_path, monkeypatch, was_sent):
    here, said = tmp_path / "here", []
    make_tree(here, {in_checkpoint(1): b"earlier"})
    monkeypatch.chdir(here)
    sent = destination.stamp([], [in_checkpoint(1)] * was_sent)
    record = FetchRecord({}, "", {"i-0": "rank-0"}, ["i-0"], sent)
    target = Destination(here, record, JobFolder(tmp_path / "7"), said.append)
    for name in in_checkpoint(2), in_checkpoint(3):
        make_tree(tmp_path, {"arrival": b"later"})
        present = {name: destination.stamp([tmp_path / "arrival"], []).popitem()[1]}
        assert target.find_new("i-0", present) == present
        target.place("i-0", name, tmp_path / "arrival")
        target.drop_deleted("i-0", present)
        assert target.find_new("i-0", present) == {}
    numbers = [[save.number for save in folder.Folder(here / name).save_ids()] for name in ("c", "c/job-7")]
    assert numbers == ([[3, 1], []] if was_sent else [[1], [3]])
    assert len(said) == (not was_sent)


def test_of_a_container_only_what_was_added_or_changed_is_copied():
    changes = "C /home,A /home/ubuntu,A /home/ubuntu/job,A /home/ubuntu/model,C /tmp,A /tmp/.cache,A /tmp/.cache/a"
    changes += ",A /tmp/my out,A /tmp/my out/b,C /opt,C /opt/log,C /data,D /data/gone"
    paths = results.changed_paths(changes.split(","), "/home/ubuntu/job")
    assert list(map(str, paths)) == ["/home/ubuntu/model", "/opt/log", "/tmp/my out"]


@pytest.mark.parametrize("is_ours", [True, False])
def test_in_the_systems_folders_only_the_users_own_files_count_and_never_logs(tmp_path, is_ours):
    make_tree(tmp_path, {results.START_MARK: b"", "bin/id": f"echo {os.getuid() + (not is_ours)}".encode()})
    (tmp_path / "bin/id").chmod(0o755)
    os.utime(tmp_path / results.START_MARK, (1, 1))
    names = ["data/a", "opt/ml/model/b", "usr/local/c", "var/tmp/d", "var/log/syslog", "run/e", "job/f"]
    make_tree(tmp_path / "root", dict.fromkeys(names, b""))
    download = results.ContainerDownload(Mock(), "root", str(tmp_path / "root/job"), Mock(), print)
    variables = {"HOME": str(tmp_path), "PATH": f"{tmp_path}/bin:{os.defpath}"}
    found = subprocess.check_output(
        ["sh", "-c", download._find("-type f -print")], cwd=tmp_path / "root", env=variables
    )
    assert sorted(found.decode().split()) == [f"./{name}" for name in names[: 4 if is_ours else 2]]
