"""Trains a small ResNet on Fashion-MNIST with each codec, and compares test accuracy with the exact exchange's.

    paceline launch --launcher local -n 4 python benchmarks/accuracy.py accuracy.jsonl
    python benchmarks/accuracy.py accuracy.jsonl --report

To time the training on four workers and no servers, over emulated links of 5 Mb/s, run this as root:

    unshare --net python -m paceline.bench.emulation 5mbit 4 0 \\
        python benchmarks/accuracy.py timed.jsonl --seeds 0 --time --entrants 2bit int8 ddp-16bit ddp ddp-powersgd

Each finished run is a line of the results file, and is not run again. The data is Debian's dataset-fashion-mnist.
"""

import argparse
import copy
import gzip
import itertools
import json
import sys
import time
from pathlib import Path
from statistics import mean

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

import paceline
from paceline.codecs.codec import CODECS

OURS = ["none", *CODECS, "lowrank"]
THEIRS = ["ddp", "ddp-16bit", "ddp-powersgd"]
GLOBAL_BATCH = 512
PEAK_RATE = 0.1
TARGET_PERCENT = 90
ALLOWED_LOSS_POINTS = 0.5
STEPS_BETWEEN_SNAPSHOTS = 10


def convolution(inputs, outputs, size=3, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.branch = nn.Sequential(convolution(width, width), nn.ReLU(True), convolution(width, width))

    def forward(self, inputs):
        return (inputs + self.branch(inputs)).relu_()


def small_resnet():
    return nn.Sequential(
        *(convolution(1, 32, size=5, stride=2), nn.MaxPool2d(2), nn.ReLU(True), Residual(32)),
        *(convolution(32, 32, stride=2), nn.ReLU(True), Residual(32)),
        *(nn.Flatten(), nn.Linear(32 * 4 * 4, 10)),
    ).to(memory_format=torch.channels_last)


def read_split(folder, name):
    def read(kind, header_bytes):
        content = gzip.decompress((folder / f"{name}-{kind}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=header_bytes)

    return read("images-idx3", 16).view(-1, 1, 28, 28), read("labels-idx1", 8).long()


def predict(model, images):
    """In float32: autocast would round the gradients before a codec could."""
    return model((images - 73.0) / 90)


def distribute(entrant, model, optimizer):
    if entrant in OURS:
        return paceline.parallelize(model, optimizer, compression=entrant)[0]
    model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    if entrant == "ddp-16bit":
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    if entrant == "ddp-powersgd":
        state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=4, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return model


def train(entrant, seed, epochs, images, labels):
    """Yields the seconds so far and the network, at moments when no engine has work pending."""
    torch.manual_seed(seed)
    network = small_resnet()
    used = len(labels) // GLOBAL_BATCH * GLOBAL_BATCH
    batches = torch.cat([torch.randperm(len(labels))[:used] for _ in range(epochs)]).view(-1, GLOBAL_BATCH)
    optimizer = torch.optim.SGD(network.parameters(), lr=PEAK_RATE, momentum=0.9, weight_decay=5e-4, nesterov=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, PEAK_RATE, len(batches), pct_start=0.15, anneal_strategy="linear", cycle_momentum=False
    )
    model = distribute(entrant, network, optimizer)
    dist.barrier()
    start = time.perf_counter()
    for step, batch in enumerate(batches[:, dist.get_rank() :: dist.get_world_size()]):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(predict(model, images[batch]), labels[batch], label_smoothing=0.1)
        if step % STEPS_BETWEEN_SNAPSHOTS == 0:
            yield time.perf_counter() - start, copy.deepcopy(network.state_dict())
        loss.backward()
        optimizer.step()
        schedule.step()
    weights = copy.deepcopy(network.state_dict())
    yield time.perf_counter() - start, weights


@torch.no_grad()
def percent_right(weights, images, labels):
    """Of rank 0's weights and buffers, with the images shared out."""
    network = small_resnet().eval()
    network.load_state_dict(weights)
    for buffer in network.buffers():
        dist.broadcast(buffer, 0)
    share = torch.arange(dist.get_rank(), len(labels), dist.get_world_size())
    right = sum((predict(network, images[batch]).argmax(1) == labels[batch]).sum() for batch in share.split(250))
    dist.all_reduce(right)
    return 100 * right.item() / len(labels)


def read_results(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def run_missing(args):
    job = paceline.init("cpu")
    training, test = read_split(args.data, "train"), read_split(args.data, "t10k")
    done = [{(run["seed"], run["entrant"]) for run in read_results(args.results)}]
    dist.broadcast_object_list(done)
    missing = [run for run in itertools.product(args.seeds, args.entrants) if run not in done[0]]
    for seed, entrant in missing[: args.most_runs]:
        snapshots = list(train(entrant, seed, args.epochs, *training))
        seconds, weights = snapshots[-1]
        run = {"entrant": entrant, "seed": seed, "percent": percent_right(weights, *test), "seconds": seconds}
        if args.time:
            good = (seconds for seconds, weights in snapshots if percent_right(weights, *test) >= TARGET_PERCENT)
            run["seconds_to_target"] = next(good, None)
        if job.rank == 0:
            with args.results.open("a") as results:
                print(json.dumps(run), file=results)
            print(run, flush=True)
    dist.barrier()


def report(runs):
    """Prints a table, and returns whether every codec is close enough to the exact exchange."""
    exact = {run["seed"]: run["percent"] for run in runs if run["entrant"] == "none"}
    close = True
    for entrant in OURS + THEIRS:
        if not (own := [run for run in runs if run["entrant"] == entrant]):
            continue
        line = f"{entrant:13}" + "".join(f"{run['percent']:7.2f}" for run in own)
        line += f"   mean {mean(run['percent'] for run in own):.2f}%"
        if gains := [run["percent"] - exact[run["seed"]] for run in own if run["seed"] in exact]:
            line += f"   {mean(gains):+.2f} points from exact"
            close &= entrant in THEIRS or mean(gains) >= -ALLOWED_LOSS_POINTS
        for seconds in (run["seconds_to_target"] for run in own if "seconds_to_target" in run):
            line += f"   {TARGET_PERCENT}% " + ("never" if seconds is None else f"after {seconds:.1f} s")
        print(line)
    return close


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--report", action="store_true", help="only print the results, and fail if a codec lags")
    parser.add_argument("--entrants", nargs="+", choices=OURS + THEIRS, default=OURS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--most-runs", type=int, help="stop after this many")
    parser.add_argument("--time", action="store_true", help=f"also find when accuracy first reached {TARGET_PERCENT}%%")
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    args = parser.parse_args()
    if args.report:
        sys.exit(0 if report(read_results(args.results)) else f"a codec lost over {ALLOWED_LOSS_POINTS} points")
    run_missing(args)
