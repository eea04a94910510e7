"""Times DDP and paceline in alternating stretches within the same processes, so that both see the same noise.

    paceline launch --launcher local -n 2 python benchmarks/side_by_side.py --model resnet18 --compile
    paceline launch --launcher local -n 2 python benchmarks/side_by_side.py --model vgg16 --trace vgg16.json

The model really computes. The trace opens in Perfetto.
"""

import argparse
import time
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist
import torchvision

import paceline
from paceline import telemetry
from paceline.plan.order import busy_seconds
from paceline.recording import perfetto_trace

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--model", default="resnet18")
parser.add_argument("--batch", type=int, default=8)
parser.add_argument("--size", type=int, default=224)
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--steps", type=int, default=3, help="in each stretch")
parser.add_argument("--compile", action="store_true")
parser.add_argument("--trace", type=Path, help="also time update_in_backward, and write its last stretch here")
args = parser.parse_args()
job = paceline.init()
images = torch.randn(args.batch, 3, args.size, args.size, device=job.device)
labels = torch.randint(1000, (args.batch,), device=job.device)


def build(engine):
    model = torchvision.models.get_model(args.model).to(job.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    if engine == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    else:
        paceline.parallelize(model, optimizer, update_in_backward=engine == "update_in_backward")
    return torch.compile(model) if args.compile else model, optimizer


def seconds_per_step(model, optimizer, steps):
    """From the end of one forward to the end of a later one, where no engine has work pending."""
    timestamps = []
    for step in range(steps + 1):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.item()
        timestamps.append(time.perf_counter())
        if step < steps:
            loss.backward()
            optimizer.step()
    return (timestamps[-1] - timestamps[0]) / steps


def count_graphs():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def describe_trace(spans):
    def intervals(*kinds):
        return [(span.start_seconds, span.end_seconds) for span in spans if span.kind in kinds]

    updating = busy_seconds(intervals("update"))
    within = updating + busy_seconds(intervals("backward")) - busy_seconds(intervals("update", "backward"))
    print(
        f"{within / updating:.0%} of the updates' {updating / args.steps * 1000:.0f} ms per step fall within backward"
    )
    args.trace.write_bytes(perfetto_trace({"rank 0": spans}))


engines, graphs = {}, {}
for name in ["ddp", "paceline", *(["update_in_backward"] if args.trace else [])]:
    before = count_graphs()
    engines[name] = build(name)
    seconds_per_step(*engines[name], steps=5)
    graphs[name] = count_graphs() - before
warm_graphs = count_graphs()
seconds = {name: [] for name in engines}
for _ in range(args.rounds):
    for name, engine in engines.items():
        dist.barrier()
        if args.trace:
            telemetry.keep_spans()
        seconds[name].append(seconds_per_step(*engine, steps=args.steps))
if job.rank == 0:
    for name, times in seconds.items():
        ratio = median(theirs / ours for theirs, ours in zip(seconds["ddp"], times, strict=True))
        compiled = f", {graphs[name]} graphs compiled" if args.compile else ""
        print(f"{name:20} {median(times) * 1000:7.0f} ms per step, {ratio:.2f}x DDP{compiled}")
    if args.compile:
        print(f"{count_graphs() - warm_graphs} graphs compiled again after the first steps")
    if args.trace:
        describe_trace(list(telemetry.spans))
dist.barrier()
