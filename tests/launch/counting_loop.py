"""A user's own loop that survives restarts, and whose weights count how often each example was trained on.

It trains until the end of an epoch in which the file `finish` exists.
"""

import argparse
import itertools
import time
from pathlib import Path

import torch
import torch.distributed as dist

import paceline

EXAMPLES, GLOBAL_BATCH = 480, 24
ALL_COUNTED = "every example was counted once an epoch"


def command(cluster, *flags):
    return ["python", __file__, cluster.scratch / "run", *flags]


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.counts = torch.nn.Parameter(torch.zeros(EXAMPLES))

    def forward(self, examples):
        """A step of the mean over the global batch, at a rate of 1, adds 1 to each of its examples."""
        return -GLOBAL_BATCH * self.counts[examples].mean()


def main(folder, save_every, hold):
    job = paceline.init("cpu")
    model = Counter()
    model, optimizer = paceline.parallelize(model, torch.optim.SGD(model.parameters(), lr=1))
    sampler = paceline.data.BalancedSampler(EXAMPLES, GLOBAL_BATCH, model)
    stateful = {"model": model, "optimizer": optimizer, "sampler": sampler}
    checkpoints = paceline.Checkpoints(folder)
    step = checkpoints.restore(**stateful) or 0
    for epoch in itertools.count(sampler.epoch):
        sampler.set_epoch(epoch)
        for examples in sampler:
            step += 1
            if job.rank == 0:
                print(f"step {step} on {job.world_size} workers")
            while step == hold and not Path("go").exists():
                time.sleep(0.05)
            time.sleep(0.005 * len(examples))
            optimizer.zero_grad()
            model(torch.tensor(examples)).backward()
            optimizer.step()
            if step % save_every == 0:
                checkpoints.save(step, **stateful)
            checkpoints.save_if_stopped(step, **stateful)
        dist.all_reduce(finishes := torch.tensor(int(Path("finish").exists())))
        if finishes:
            break
    torch.testing.assert_close(model.counts.detach(), torch.full([EXAMPLES], epoch + 1.0), rtol=0, atol=0.01)
    if job.rank == 0:
        print(f"{ALL_COUNTED}: {epoch + 1} epochs, {step} steps")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--hold", type=int, help="the step before which the ranks wait for the file `go`")
    main(**vars(parser.parse_args()))
