"""Even shares, --balance and dist_async on Fashion-MNIST, when one of four workers runs at a third of the speed.

    python benchmarks/classification_straggler.py --out runs/straggler

The training and the exchange are real. Four workers on a small machine would share its cores, so the time of the
arithmetic is emulated: every batch also sleeps, for --seconds if it has 32 images, and the slow worker sleeps on until
its batch, with the real arithmetic, has taken three times as long.
"""

import argparse
import os
import subprocess
import sys
import time
from collections import deque
from itertools import pairwise
from pathlib import Path

from classification import FASHION, pack_fashion
from recipe_runs import read_metrics

from paceline.data import RecordFile
from paceline.data.recordio import write_records

RECIPE = (
    "--network resnet8 --image-shape 3,28,28 --batch-size 32 --num-epochs 3 --lr-step-epochs cosine "
    "--data-nthreads 0 --disp-batches 1000"
)
MODES = {"even": "", "balance": "--balance", "dist_async": "--kv-store dist_async"}


def slowed_worker(seconds):
    """The real command, with a pause in each forward."""
    from paceline.cli import main
    from paceline.recipes.classify.task import Classification

    loss, slowness = Classification.loss, 3 if os.environ["RANK"] == "3" else 1
    readings = deque(maxlen=6)  # of this thread's CPU time, each with the size of the batch that followed

    def slow_loss(task, batch):
        readings.append((time.thread_time(), images := len(batch[0])))
        real = min(((later - earlier) / count for (earlier, count), (later, _) in pairwise(readings)), default=0)
        time.sleep(images * (slowness * (float(seconds) / 32 + real) - real))
        return loss(task, batch)

    Classification.loss = slow_loss
    main()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=0.12)
    parser.add_argument("--images", type=int, default=9600)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    args, more = parser.parse_known_args()
    train, val = pack_fashion(FASHION, args.out.parent / "fashion-data")
    args.out.mkdir(exist_ok=True)
    write_records(args.out / "train.rec", RecordFile(train)[: args.images])

    launch = [sys.executable, "-m", "paceline", "launch", "--launcher", "local", "-n", "4"]
    worker = [sys.executable, __file__, "worker", args.seconds, "train", "classify", *RECIPE.split(), *more]
    for mode in args.modes:
        flags = ["--data-train", args.out / "train.rec", "--data-val", val, *MODES[mode].split()]
        command = [*launch, *worker, *flags, "--out", args.out / mode]
        subprocess.run(list(map(str, command)), check=True, env={"OMP_NUM_THREADS": "1"} | os.environ)
        speed = read_metrics(args.out / mode, "train")[-1]["samples_per_second"]
        accuracy = read_metrics(args.out / mode, "validation")[-1]["accuracy"]
        print(f"{mode}: {speed:.1f} images per second in the last epoch, accuracy {accuracy:.4f}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["worker"]:
        _, seconds = sys.argv.pop(1), sys.argv.pop(1)
        slowed_worker(seconds)
    else:
        main()
