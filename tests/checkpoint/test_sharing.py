"""`share` gives every rank the file that rank 0 has, and changes no rank's own."""

import os
from pathlib import Path
from unittest import mock

import pytest

import paceline
from paceline.checkpoint import sharing
from tests.support.ranks import on_ranks, outcomes_on_ranks


def share_own_path(folder):
    with mock.patch.object(sharing, "_PIECE_BYTES", 4):
        path = paceline.checkpoint.share(folder / os.environ["RANK"])
    return path and (path, path.read_bytes())


@pytest.mark.parametrize("contents", [b"the newest weights", b""])
def test_only_ranks_with_another_file_or_none_get_a_copy_until_they_exit(tmp_path, contents):
    files = {"0": contents, "1": b"older weights", "2": contents}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    paths, read = zip(*on_ranks(4, share_own_path, tmp_path), strict=True)
    assert read == (contents,) * 4
    assert [path.exists() for path in paths] == [True, False, True, False]
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == files


def test_no_rank_resumes_if_rank_0_has_nothing(tmp_path):
    (tmp_path / "1").write_bytes(b"left by another run")
    assert on_ranks(2, share_own_path, tmp_path) == [None, None]


def share_own_folder(folder):
    path = paceline.checkpoint.share(None if os.environ["RANK"] == "2" else folder / os.environ["RANK"])
    files = filter(Path.is_file, [*path.glob("*"), *path.glob("*/*")])
    return {str(file.relative_to(path)): file.read_text() for file in files}


def test_a_folder_has_rank_0s_files_and_those_that_only_this_rank_has(tmp_path):
    first = {"weights": "new", "state": "same", "adapter/config": "{}"}
    second = {"weights": "old", "state": "same", "random/1": "own"}
    for rank, files in enumerate([first, second]):
        for name, text in files.items():
            (path := tmp_path / str(rank) / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
    (tmp_path / "0/adapter").rename(tmp_path / "elsewhere")
    (tmp_path / "0/adapter").symlink_to(tmp_path / "elsewhere")
    assert on_ranks(3, share_own_folder, tmp_path) == [first, second | first, first]
    assert {name: (tmp_path / "1" / name).read_text() for name in second} == second


def share_to_a_full_disk(folder):
    if os.environ["RANK"] == "1":
        (folder / "full").mkdir()
        (folder / "full/1").symlink_to("/dev/full")
        sharing._temporary_folder = lambda: folder / "full"
    return share_own_path(folder)


@pytest.mark.slow
def test_a_full_disk_is_an_error_on_every_rank(tmp_path):
    (tmp_path / "0").write_bytes(bytes(10_000))
    assert all("TMPDIR" in failure.message for failure in outcomes_on_ranks(3, share_to_a_full_disk, tmp_path))
