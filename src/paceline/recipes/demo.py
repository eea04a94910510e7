"""`paceline demo`: generates images and trains on them, with the commands that a user would type."""

import hashlib
import json
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

from paceline.data.recordio import write_records
from paceline.data.shapes import SHAPES, SIDE, draw_shapes
from paceline.errors import InputError, PacelineError
from paceline.files import write_atomically
from paceline.launch import fan_out
from paceline.recipes.run_folder import CHECKPOINTS, METRICS, WEIGHTS, check_writable, contains_run

_NUM_TRAINING, _NUM_VALIDATION = 1024, 256
_REQUIRED_ACCURACY = 0.9
_RECIPE = (
    f"--network shufflenet_v2_x0_5 --image-shape 3,{SIDE},{SIDE} --num-epochs 6 --lr-step-epochs 4 "
    "--kv-store dist_sync --data-nthreads 0 --gpus="  # CPUs, since few machines have a GPU for each worker
)


def run_demo(out: Path | None) -> int:
    """Returns the job's exit status."""
    out = out or Path(tempfile.mkdtemp(prefix="paceline-demo-"))
    data = out / "demo-data"
    digest_file = data / "run.sha256"
    if digest_file.exists() and digest_file.read_text() == _run_digest(out):
        print(f"Replacing the earlier demo in {out}")
        for name in (METRICS, WEIGHTS):
            (out / name).unlink(missing_ok=True)
        shutil.rmtree(out / CHECKPOINTS, ignore_errors=True)
    check_writable("--out", out)
    if contains_run(out):
        raise InputError(f"--out {out} already holds a run. Choose another folder.")
    _pack_images(data)

    files = ["--data-train", str(data / "train.rec"), "--data-val", str(data / "val.rec"), "--out", str(out)]
    training = ["train", "classify", *files, *_RECIPE.split()]
    print(f"$ paceline launch --launcher local -n 2 paceline {shlex.join(training)}", flush=True)
    try:
        status = fan_out([sys.executable, "-m", "paceline", *training], 2)
    finally:
        # With this the next demo can tell its own run, even an interrupted one, from a user's.
        write_atomically(digest_file, _run_digest(out).encode())
    if status == 0:
        _check_accuracy(out)
    return status


def _pack_images(folder: Path) -> None:
    write_records(folder / "train.rec", draw_shapes(_NUM_TRAINING, seed=0))
    write_records(folder / "val.rec", draw_shapes(_NUM_VALIDATION, seed=1))
    print(f"Drew {_NUM_TRAINING + _NUM_VALIDATION} images ({', '.join(SHAPES)}) and packed them in {folder}")


def _run_digest(out: Path) -> str:
    files = [out / METRICS, out / WEIGHTS]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files if file.exists())).hexdigest()


def _check_accuracy(out: Path) -> None:
    last = json.loads((out / METRICS).read_text().splitlines()[-1])
    result = f"accuracy {last['accuracy']:.3f} on {last['examples']} unseen images"
    if last["accuracy"] < _REQUIRED_ACCURACY:
        raise PacelineError(
            f"the demo reached only {result}, where a working installation passes {_REQUIRED_ACCURACY}. "
            f"Please report it, with {out / METRICS} and your version of torch."
        )
    print(f"Two workers reached {result}. The weights and metrics are in {out}")
