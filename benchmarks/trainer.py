"""Times one unchanged Trainer script under DDP and under `--replace-ddp`, on two test hosts with limited links.

As root, from the project's folder, with nothing else running. It downloads distilgpt2, and takes about 15 minutes:

    python -m benchmarks.trainer

The model really computes, on one core for each host. The load is the time that the link needs for one all-reduce,
divided by the time of forward and backward.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from huggingface_hub import snapshot_download

from tests.support.cluster import ssh_cluster

PAYLOAD_SHARE = 1448 / 1514  # of an Ethernet frame
# paceline gives glibc these settings by itself, so DDP gets them too.
VARIABLES = ["OMP_NUM_THREADS=1", f"MALLOC_MMAP_THRESHOLD_={2**25}", f"MALLOC_TRIM_THRESHOLD_={2**30}"]
WARMUP_STEPS = 5  # paceline chooses its codec and its number of connections in these

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--batch", type=int, default=8)
parser.add_argument("--loads", type=int, nargs="+", choices=[1, 15], default=[1, 15])
args = parser.parse_args()


def train(cluster, model, steps, *flags, extra=()):
    script = [Path(__file__).with_name("trainer_script.py"), model, "--steps", steps, "--batch", args.batch]
    launch = [sys.executable, "-m", "paceline", "launch", *cluster.flags(), *flags]
    launch += [f"--env={variable}" for variable in VARIABLES]
    result = subprocess.run(cluster.on(0, *launch, "python", *script, *extra), capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    for note in re.findall(r"\] (paceline: .*)", result.stderr):
        print(f"  {note}")
    return json.loads(re.search(r"figures (.*)", result.stdout)[1])


def seconds_per_step(figures, warmup):
    ends = figures["step_ends"]
    return (ends[-1] - ends[warmup - 1]) / (len(ends) - warmup)


with tempfile.TemporaryDirectory() as folder, ssh_cluster(2, Path(folder, "cluster")) as cluster:
    # The test hosts reach no hub.
    model = snapshot_download(
        "distilbert/distilgpt2",
        allow_patterns=["config.json", "merges.txt", "model.safetensors", "tokenizer*.json", "vocab.json"],
        local_dir=Path(folder, "model"),
    )
    unlimited = train(cluster, model, args.steps, extra=["--time-compute"])
    compute_seconds = median(unlimited["compute_seconds"][1:])
    print(
        f"Forward and backward take {compute_seconds:.2f} s. DDP's held-out loss is {unlimited['held_out_loss']:.4f}."
    )
    for load in args.loads:
        mbit = round(8 * unlimited["gradient_bytes"] / PAYLOAD_SHARE / (load * compute_seconds) / 1e6)
        for host in range(cluster.size):
            cluster.set_rate(host, f"{mbit}mbit")
        print(f"Load {load}, at {mbit} Mb/s", flush=True)
        # DDP's losses do not depend on the link, so on the slow one a few steps give all that is new.
        ddp_steps, ddp_warmup = (args.steps, WARMUP_STEPS) if load == 1 else (3, 2)
        ddp_seconds = seconds_per_step(train(cluster, model, ddp_steps), ddp_warmup)
        ours = train(cluster, model, args.steps, "--replace-ddp", "--compression", "none" if load == 1 else "auto")
        seconds = seconds_per_step(ours, WARMUP_STEPS)
        ratio = ddp_seconds / seconds
        gap = max(abs(a - b) for a, b in zip(ours["losses"], unlimited["losses"], strict=True))
        print(
            f"  A step takes {ddp_seconds:.2f} s under DDP and {seconds:.2f} s under paceline: {ratio:.2f}x.\n"
            f"  The held-out loss is {ours['held_out_loss']:.4f}, and a step's loss differs by at most {gap:.1e}.",
            flush=True,
        )
