"""Unchanged scripts on two ssh hosts get the same weights with `--replace-ddp` as with torch's DDP."""

import re
import subprocess
from pathlib import Path

import pytest
import torch

from tests.engine.harness import MOST
from tests.launch.runs import User, finish
from tests.support.cluster import ssh_cluster

HERE = Path(__file__).parent
pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def cluster(tmp_path):
    with ssh_cluster(2, tmp_path / "cluster", "400mbit") as cluster:
        yield cluster


def count_sent_bytes(cluster):
    tables = (subprocess.check_output(cluster.on(i, "cat", "/proc/net/dev"), text=True) for i in range(cluster.size))
    return sum(int(re.search(r"eth0:(.*)", table)[1].split()[8]) for table in tables)


def train(user, script, engine, *arguments):
    """What the script kept, by name and rank, and how many bytes the hosts sent."""
    cluster, results = user.cluster, user.folder / f"{engine}{''.join(arguments)}"
    results.mkdir()
    program = (
        ["--replace-ddp", "--env", f"PYTHONPATH={HERE.parents[1]}", "python", HERE / "observe.py"]
        if engine == "paceline"
        else ["python"]
    )
    command = [*program, HERE / "scripts" / script, results, cluster.scratch / engine, *arguments]
    before = count_sent_bytes(cluster)
    result = finish(user.start("launch", *cluster.flags(), "--env", "OMP_NUM_THREADS=1", *command), seconds=280)
    assert result.returncode == 0, result.stderr
    if engine == "paceline":
        notes = re.findall(r"\] paceline: (.*)", result.stderr)
        assert len(notes) == 1 and "runs on paceline's engine" in notes[0], notes
        shares = re.findall(r"deferred (.*)", result.stdout)
        assert len(shares) == 2 and min(map(float, shares)) > MOST, shares
    return {path.stem: torch.load(path) for path in results.iterdir()}, count_sent_bytes(cluster) - before


@pytest.mark.parametrize(
    ("script", "names", "resumes"),
    [
        ("with_trainer.py", ["full", "lora", "adafactor"], True),
        ("with_accelerate.py", ["accelerate"], True),
        ("with_lightning.py", ["automatic", "manual", "fabric"], True),
        ("by_hand.py", ["nanogpt", "timm"], False),
    ],
)
def test_the_same_weights_with_no_more_bytes_and_after_a_resume(tmp_path, cluster, script, names, resumes):
    user = User(tmp_path, cluster)
    expected, ddp_bytes = train(user, script, "ddp")
    found, sent_bytes = train(user, script, "paceline")
    assert expected.keys() == {f"{name}.{rank}" for name in names for rank in range(2)}
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=2e-6)
    for name in names:
        torch.testing.assert_close(found[f"{name}.0"]["weights"], found[f"{name}.1"]["weights"], rtol=0, atol=0)
    assert sent_bytes < 1.01 * ddp_bytes
    if resumes:
        resumed, _ = train(user, script, "paceline", "resume")
        for key in found:
            torch.testing.assert_close(resumed[key]["weights"], found[key]["weights"], rtol=0, atol=0)
