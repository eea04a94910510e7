"""A large Linear weight's gradient is computed in its bucket, and has DDP's numbers whatever the loop does."""

from unittest import mock

import torch

from paceline.exchange import linear_capture
from paceline.runtime import process
from tests.engine import harness
from tests.engine.harness import STEPS, assert_same, train
from tests.engine.test_embeddings import train_tied
from tests.engine.test_factors import LOOPS, WIDE, Net
from tests.support.ranks import on_ranks


def keep_every_gradient(run):
    model, optimizer, net = run.start(Net())
    kept = []
    for _ in range(STEPS):
        run.step(net, optimizer)
        kept.append(model.wide.weight.grad)
    run.see(*kept)


def train_with_small_weights_as_large():
    """For each loop, what DDP and paceline found, and how many products went straight to a bucket."""
    harness.TINY_SLICE_BYTES = 2**16
    mock.patch.object(process, "is_slow_to_free", lambda tensor: tensor.numel() >= WIDE**2).start()
    accumulate, places = linear_capture.LinearCapture.accumulate, []

    def note_place(capture, factors, place=None):
        accumulate(capture, factors, place)
        places.append(place is not None and capture.weight.grad.is_set_to(place))

    mock.patch.object(linear_capture.LinearCapture, "accumulate", note_place).start()
    loops = LOOPS | {"kept for good": ((keep_every_gradient,), {}, 0), "tied": ((train_tied, ""), {}, 0)}
    results = {}
    for name, ((loop, *args), options, _) in loops.items():
        places.clear()
        results[name] = [train(engine, loop, args, options, held=False) for engine in ("ddp", "paceline")], sum(places)
    return results


def test_ddps_numbers():
    results, other = on_ranks(2, train_with_small_weights_as_large)
    for name, ((expected, found), _) in results.items():
        assert_same(found, expected)
        torch.testing.assert_close(found.weights, other[name][0][1].weights, rtol=0, atol=0)
    placed = {name: results[name][1] for name in ("plain", "kept for good", "autocast", "large batches", "tied")}
    assert placed == {"plain": STEPS - 1, "kept for good": STEPS - 1, "autocast": 0, "large batches": 0, "tied": 0}
