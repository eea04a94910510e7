"""`make gpu-check` is rehearsed on CPUs, so that it still works on the day when there is a GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from tests.gpu_check.__main__ import DEADLINE_SECONDS, ROOT, run_part
from tests.launch.runs import wait_until
from tests.support.ranks import on_ranks


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_every_part_passes_in_a_rehearsal(tmp_path):
    command = [sys.executable, "-m", "tests.gpu_check", "--rehearse", "--out", tmp_path / "results.json"]
    status = subprocess.run(command, cwd=ROOT).returncode
    parts = json.loads((tmp_path / "results.json").read_text())["parts"]
    assert {name: part.get("output", part["outcome"]) for name, part in parts.items()} == dict.fromkeys(
        DEADLINE_SECONDS, "passed"
    )
    assert status == 0 and all(part["facts"] for part in parts.values())


def test_the_deadlines_add_up_to_under_nine_minutes():
    assert sum(DEADLINE_SECONDS.values()) < 9 * 60


def test_a_part_that_hangs_is_ended_with_its_children():
    result = run_part(["sh", "-c", "sleep 300 & echo $!; wait"], 1, os.environ)
    assert result["outcome"] == "timed out"
    status = Path(f"/proc/{int(result['output'])}/cmdline")
    wait_until(lambda: not status.exists() or not status.read_bytes(), 10)


def compare_without_overlap():
    from paceline.engine.policy import UpdatePolicy
    from tests.engine.test_cuda import LOOPS
    from tests.gpu_check import ranks

    with mock.patch.object(UpdatePolicy, "allows_deferral", return_value=False):
        return ranks.compare_with_ddp({"loop": LOOPS["convolutions"]}, 1)["loop"][-1]


def test_the_comparison_with_ddp_fails_if_the_overlap_is_off():
    for failure in on_ranks(2, compare_without_overlap, env={"GPU_CHECK_REHEARSAL": "1"}):
        assert "the overlap is off" in failure


@pytest.mark.slow
def test_the_race_on_an_emulated_link_runs_in_a_rehearsal():
    entrants = ["ddp", "ddp:bf16", "ddp:powersgd", "paceline", "paceline:int4", "paceline:lowrank"]
    flags = ["gpt2-tiny", "--rehearse", "--gbit", "10", "--batch-size", "1", "--steps", "2", "--entrants", *entrants]
    printed = subprocess.check_output([sys.executable, "-m", "benchmarks.gpu", *flags], cwd=ROOT, text=True)
    assert [line.split()[2] for line in printed.splitlines() if "scaling" in line] == entrants
