"""What recording for `paceline report` costs a step.

    paceline launch --launcher local -n 2 python benchmarks/recording_cost.py --model resnet18 --size 64

A difference of under 1% is lost in the noise of real steps. So this adds up the time itself: all that the training
thread spends in recording, and all of the processor time of the recorder's thread, as if none of it were hidden.
It counts the spans too, which the engine takes even when nothing records them.
"""

import argparse
import os
import tempfile
import time
from collections import Counter

import torch
import torchvision

import paceline
from paceline import telemetry
from paceline.engine.engine import RecordingListener
from paceline.recording.recorder import VARIABLE, LayerTimer, Recorder

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--model", default="resnet18")
parser.add_argument("--batch", type=int, default=8)
parser.add_argument("--size", type=int, default=64)
parser.add_argument("--steps", type=int, default=100)
args = parser.parse_args()
spent_seconds = Counter()


def charge(account, owner, *names):
    def timed(function):
        def run(*arguments):
            began = time.thread_time()
            function(*arguments)
            spent_seconds[account] += time.thread_time() - began

        return run

    for name in names:
        setattr(owner, name, timed(getattr(owner, name)))


charge("hooks", RecordingListener, "before_backward", "gradients_arrived", "backward_ended")
charge("hooks", LayerTimer, "_module_begins")
charge("hooks", Recorder, "end_step")
charge("spans", telemetry, "record")
charge("the recorder's thread", Recorder, "_run")

with tempfile.TemporaryDirectory() as os.environ[VARIABLE]:
    job = paceline.init("cpu")
    model = torchvision.models.get_model(args.model, num_classes=10)
    model, optimizer = paceline.parallelize(model, torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9))
    images, labels = torch.randn(args.batch, 3, args.size, args.size), torch.randint(10, (args.batch,))
    began = time.perf_counter()
    for _ in range(args.steps):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    paceline.synchronize()
    seconds = time.perf_counter() - began
    Recorder.current.close(failed=False)

parts = ", ".join(f"{account} {spent / args.steps * 1000:.3f} ms" for account, spent in spent_seconds.items())
share = spent_seconds.total() / seconds
print(f"rank {job.rank}: recording costs {share:.2%} of a step of {seconds / args.steps * 1000:.0f} ms: {parts}")
