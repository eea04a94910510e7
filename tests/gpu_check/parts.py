"""The parts of the check: `python -m tests.gpu_check.parts NAME FILE`. Each notes its facts, and raises if it fails."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import torch
from PIL import Image

from paceline.codecs.codec import CODECS, Reference, select_kernels
from tests.codecs.cases import check_against_reference
from tests.codecs.test_kernels import every_kind_of_block
from tests.engine import test_factors
from tests.engine.test_cuda import LOOPS, read_on_a_second_stream
from tests.engine.test_embeddings import look_up, train_tied
from tests.engine.test_equivalence import train_convolutions
from tests.engine.test_lowrank import LOW_RANK, train_clipped
from tests.gpu_check import ranks
from tests.gpu_check.ranks import IS_REHEARSAL, LEAST_DEFERRED_SHARE
from tests.support.ranks import job_variables, on_ranks

PACELINE = [sys.executable, "-m", "paceline"]
ON_TWO_RANKS = {
    **LOOPS,
    "second stream": ((read_on_a_second_stream,), {}),
    "wrapper": ((train_convolutions,), {"engine": "wrapper"}),
    "used rows": ((look_up,), {}),
    "tied embedding": ((train_tied, ""), {}),
    "factors": (test_factors.LOOPS["plain"][0], {"factors": True}),
    "int8": (LOOPS["stock clipping"][0], {"compression": "int8"}),
    "low rank": ((train_clipped,), LOW_RANK),
}
ON_TWO_HOSTS = {name: ON_TWO_RANKS[name] for name in ("convolutions", "stock clipping", "int8", "low rank")}


def kernels(facts):
    """The fused kernels give the bits of plain torch on a CPU, and have not fallen back to plain torch."""
    device = torch.device("cpu" if IS_REHEARSAL else "cuda:0")
    for name, codec in CODECS.items():
        chosen = select_kernels(codec.format, device)
        facts[name] = type(chosen).__name__
        check_against_reference(codec, chosen, every_kind_of_block(), device)
    assert IS_REHEARSAL or Reference.__name__ not in facts.values(), "Triton does not run here"


def two_ranks(facts):
    _compare_with_ddp(facts, ON_TWO_RANKS, world_size=2, ranks_per_host=1)
    facts["MB for the communicators of both ranks"], _ = on_ranks(2, ranks.measure_communicators, gpu=not IS_REHEARSAL)


def step_time(facts):
    os.environ.update(job_variables(1, gpu=not IS_REHEARSAL)[0])
    ranks.time_steps(facts.setdefault("ms a step", {}))


def two_hosts(facts):
    _compare_with_ddp(facts, ON_TWO_HOSTS, world_size=4, ranks_per_host=2)


def wire_time(facts):
    measured = facts["ms for 32 MB"] = on_ranks(2, ranks.time_the_wire, gpu=not IS_REHEARSAL)[0]
    assert measured["plan"] > 0, "the plan has measured nothing"
    assert IS_REHEARSAL or 1 / 3 < measured["plan"] / measured["all_reduce"] < 3, "the plan's measurement is far off"


def recipe(facts):
    """Classifies the 1,797 scans of handwritten digits that come with scikit-learn (Alpaydin and Kaynak, 1998)."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    with tempfile.TemporaryDirectory() as folder:
        for number, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
            path = Path(folder, "train" if number % 5 else "val", str(label), f"{number}.jpg")
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray((pixels * 15).astype("uint8")).resize((16, 16)).convert("RGB").save(path, quality=95)
        flags = "--network resnet8 --image-shape 3,16,16 --batch-size 32 --lr 0.1 --num-epochs 5 --lr-step-epochs 3"
        data = ["--data-train", "train", "--data-val", "val", "--data-nthreads", "2"]
        subprocess.run([*PACELINE, "train", "classify", *flags.split(), *data], cwd=folder, check=True)
        facts["accuracy"] = json.loads(Path(folder, "run/metrics.jsonl").read_text().splitlines()[-1])["accuracy"]
    assert facts["accuracy"] > 0.9


def trainer(facts):
    """Both jobs run at once, since each spends most of its time on imports."""
    script = Path(__file__).with_name("trainer_script.py")
    with tempfile.TemporaryDirectory() as ddp, tempfile.TemporaryDirectory() as ours:
        launch = [*PACELINE, "launch", "--launcher", "local", "-n", "2"]
        variables = os.environ | {"XDG_STATE_HOME": ours}
        commands = [*launch, sys.executable, script, ddp], [*launch, "--replace-ddp", sys.executable, script, ours]
        assert [job.wait() for job in [subprocess.Popen(command, env=variables) for command in commands]] == [0, 0]
        for engine, folder in ("ddp", ddp), ("paceline", ours):
            facts[engine] = json.loads(Path(folder, "facts0.json").read_text())
        expected, found, other = map(torch.load, (f"{ddp}/weights0.pt", f"{ours}/weights0.pt", f"{ours}/weights1.pt"))
    torch.testing.assert_close(found, other, rtol=0, atol=0)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)  # Twelve steps move a weight by up to 7e-3.
    assert facts["paceline"]["deferred"] > LEAST_DEFERRED_SHARE, "the overlap is off"


def other_tests(facts):
    """The tests marked `gpu`, except those that the other parts cover."""
    paths = [path for path in Path("tests").rglob("test_*.py") if re.search(r"mark\.gpu|=on_a_gpu", path.read_text())]
    options = ["--collect-only"] if IS_REHEARSAL else ["--numprocesses", "12", "--dist", "worksteal", "--timeout", "60"]
    selection = ["-m", "gpu", "-k", "not (test_cuda.py and test_ddps_numbers)"]
    with tempfile.NamedTemporaryFile() as report:  # The output goes straight to the log, which then shows any hang.
        command = [sys.executable, "-m", "pytest", "-v", "--tb=short", "--junitxml", report.name]
        status = subprocess.run([*command, *options, *selection, *paths]).returncode
        counts = ElementTree.parse(report.name).find("testsuite").attrib
    facts.update({name: int(counts[name]) for name in ("tests", "failures", "errors", "skipped")})
    assert status == 0 and not facts["skipped"], facts


def _compare_with_ddp(facts, loops, *, world_size, ranks_per_host):
    results = on_ranks(world_size, ranks.compare_with_ddp, loops, ranks_per_host, gpu=not IS_REHEARSAL, seconds=300)
    facts["deferred share"] = {name: round(share, 2) for name, (share, *_) in results[0].items()}
    facts["failures"] = {name: failure for each in results for name, (*_, failure) in each.items() if failure}
    assert not facts["failures"], f"failed: {', '.join(facts['failures'])}"
    replicas = [{name: weights for name, (_, weights, _) in each.items()} for each in results]
    torch.testing.assert_close(replicas[1:], replicas[:-1], rtol=0, atol=0, equal_nan=True)


if __name__ == "__main__":
    name, path = sys.argv[1:]
    if not IS_REHEARSAL and not torch.cuda.is_available():
        sys.exit("torch sees no GPU. To try the check itself on CPUs, pass --rehearse.")
    found = {} if IS_REHEARSAL else {"GPU": torch.cuda.get_device_name()}
    try:
        globals()[name](found)
    finally:
        Path(path).write_text(json.dumps(found))
