"""What the comparison of the replicas' weights costs, as a share of the training time.

    python benchmarks/digest_cost.py --model resnet50 --batch 4

One step in 200 is checked, which is far below the noise of real steps. So this times a digest and a step separately, in
processor time on one thread. The all-reduce of three numbers for each parameter runs in the background and is left out.
"""

import argparse
import time

import torch
import torchvision

from paceline.engine.consistency import steps_between_checks
from paceline.engine.digests import summarise_all

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--model", default="resnet50")
parser.add_argument("--batch", type=int, default=4)
options = parser.parse_args()

torch.set_num_threads(1)
model = torchvision.models.get_model(options.model)
optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)
images = torch.randn(options.batch, 3, 224, 224)


def step():
    optimizer.zero_grad()
    model(images).square().mean().backward()
    optimizer.step()


def digest():
    summarise_all(list(model.parameters()))


def best_seconds(function):
    times = []
    for _ in range(3):
        start = time.process_time()
        function()
        times.append(time.process_time() - start)
    return min(times)


step_seconds, digest_seconds = best_seconds(step), best_seconds(digest)
share = digest_seconds / (steps_between_checks() * step_seconds)
print(f"step {step_seconds * 1000:.0f} ms, digest {digest_seconds * 1000:.0f} ms: {share:.3%} of the training time")
