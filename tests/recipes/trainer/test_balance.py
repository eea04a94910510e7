"""`--balance` changes who computes each example, and nothing else."""

import time

import pytest
import torch
from torch import nn

from paceline.recipes.classify.task import Classification
from tests.recipes.runs import each, metrics, on_hosts, paceline, succeeded, weights

TRAIN = (
    "train classify --data-train ../train.rec --network resnet8 --image-shape 3,8,8 --global-batch-size 12 "
    "--num-epochs 8 --random-mirror 1 --lr 0.01 --data-nthreads 1"
)


def with_a_slow_worker(rank, flags):
    # BatchNorm's statistics are those of a rank's own share.
    nn.BatchNorm2d.forward = lambda self, x: x * self.weight[:, None, None] + self.bias[:, None, None]
    even = paceline(f"{TRAIN} {flags} --out even")
    loss, sizes = Classification.loss, []

    def slow_loss(task, batch):
        sizes.append(len(batch[0]))
        time.sleep(0.03 * rank * len(batch[0]))
        return loss(task, batch)

    Classification.loss = slow_loss
    return even, paceline(f"{TRAIN} {flags} --balance"), sizes


@pytest.mark.parametrize("flags", ["", "--update-on-kvstore --micro-batch-size 4"])
@pytest.mark.slow
def test_a_slow_worker_gets_less_and_the_weights_are_those_of_even_shares(folder, flags):
    (even, balanced, fast_sizes), (*endings, slow_sizes) = on_hosts("ab", with_a_slow_worker, flags)
    assert "the workers' shares of the batch are" in succeeded(balanced, even, *endings)
    assert sum(slow_sizes) < 0.8 * sum(fast_sizes)
    assert max(fast_sizes) <= (4 if flags else 10)
    torch.testing.assert_close(weights("a/run"), weights("a/even"), rtol=0, atol=1e-4)
    losses = [[line["loss"] for line in metrics(out, "train")] for out in ("a/run", "a/even")]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)


def test_an_asynchronous_store_is_not_balanced_too(folder):
    ((ending,),) = on_hosts("a", each, f"{TRAIN} --balance --kv-store dist_async")
    assert (ending.status, "--balance has no use with dist_async" in ending.output) == (2, True)
