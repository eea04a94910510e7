"""`factors=True` gives DDP's numbers whatever a loop does to a Linear layer, and sends factors wherever it can."""

import copy
import io
import pickle
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import paceline
from paceline.exchange import factors, linear_capture
from tests.engine import harness
from tests.engine.harness import STEPS, assert_same, train
from tests.engine.test_cuda import on_a_gpu, share_the_card_over_gloo, start_collectives_as_on_nccl
from tests.support.ranks import on_ranks

WIDE = 192


class Net(nn.Module):
    def __init__(self, middle=None):
        super().__init__()
        self.first, self.wide, self.last = nn.Linear(12, WIDE), nn.Linear(WIDE, WIDE), nn.Linear(WIDE, 3)
        self.middle = middle

    def forward(self, x, *args):
        x = self.first(x).tanh()
        return self.last(self.middle(self.wide, x, *args) if self.middle else self.wide(x).relu_())


def plainly(run, middle=None, shape=(4, 12)):
    _, optimizer, net = run.start(Net(middle))
    for _ in range(STEPS):
        run.step(net, optimizer, batch=run.batch(*shape))


def twice(layer, x):
    return layer(layer(x).tanh())


def also_elsewhere(layer, x):
    return layer(x) + x @ layer.weight


def checkpointed(layer, x):
    return checkpoint(layer, x, use_reentrant=False)


def checkpointed_reentrantly(layer, x):
    return checkpoint(layer, x, use_reentrant=True)


def around_a_reentrant_checkpoint(layer, x):
    return layer(checkpointed_reentrantly(layer, layer(x).tanh()).tanh())


def with_rows(run, rows):
    _, optimizer, net = run.start(Net())
    for step in range(STEPS):
        run.step(net, optimizer, batch=run.batch(rows[step] if run.rank == 1 else 4, 12))


def maybe(layer, x, used):
    return layer(x) if used else x


def sometimes_unused(run):
    model, optimizer, net = run.start(Net(maybe), unused=True)
    for step in range(STEPS):
        run.step(net, optimizer, step != 4 and (step != 2 or run.rank == 0))
        run.see(model.wide.weight.grad)


def keep_gradients(run):
    model, optimizer, net = run.start(Net())
    for _ in range(STEPS):
        optimizer.zero_grad(set_to_none=False)
        run.backward(net)
        run.see(model.wide.weight.grad)
        optimizer.step()


def accumulate_once(run):
    model, optimizer, net = run.start(Net())
    for step in range(STEPS):
        optimizer.zero_grad()
        if step == 3:
            with run.no_sync():
                run.backward(net)
            run.see(model.wide.weight.grad)
        run.backward(net)
        optimizer.step()


def penalise_gradients(run, of_weight):
    model, optimizer, net = run.start(Net())
    for _ in range(STEPS):
        optimizer.zero_grad()
        batch = run.batch().requires_grad_()
        loss = net(batch).square().mean()
        (slope,) = torch.autograd.grad(loss, model.wide.weight if of_weight else batch, create_graph=True)
        run.see(slope)
        (loss + slope.square().sum()).backward()
        optimizer.step()


def hook_later(run):
    model, optimizer, net = run.start(Net())
    for step in range(STEPS):
        if step == 2:
            model.wide.weight.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
        run.step(net, optimizer)


def refill_the_batch(run):
    _, optimizer, net = run.start(nn.Linear(WIDE, WIDE, bias=False))
    batch = run.batch(4, WIDE)
    for _ in range(STEPS):
        run.step(net, optimizer, batch=batch)
        batch.copy_(run.batch(4, WIDE))


def start_from_a_copy(run):
    model = Net()
    if run.engine == "paceline":
        paceline.parallelize(model, torch.optim.SGD(model.parameters(), 0.1), factors=True)
    _, optimizer, net = run.start(copy.deepcopy(model))
    for _ in range(STEPS):
        run.step(net, optimizer)


def use_autocast(run):
    _, optimizer, net = run.start(Net())
    for _ in range(STEPS):
        optimizer.zero_grad()
        with torch.autocast(run.device.type, torch.bfloat16):
            loss = net(run.batch()).float().square().mean()
        loss.backward()
        optimizer.step()


# The loop, its options, and in how many steps the wide layer must have gone as factors.
LOOPS = {
    "plain": ((plainly,), {}, 6),
    "in backward": ((plainly,), {"update_in_backward": True}, 6),
    "clipped": ((plainly,), {"max_grad_norm": 0.01}, 6),
    "not clipped": ((plainly,), {"max_grad_norm": 100.0}, 6),
    "clipped alone": ((refill_the_batch,), {"max_grad_norm": 0.01}, 6),
    "sequences": ((plainly, None, (2, 3, 12)), {}, 6),
    "called twice": ((plainly, twice), {}, 6),
    "checkpointed": ((plainly, checkpointed), {}, 6),
    "kept gradients": ((keep_gradients,), {}, 6),
    "refilled batch": ((refill_the_batch,), {}, 6),
    "autocast": ((use_autocast,), {}, 6),
    "unequal batches": ((with_rows, [4, 1, 7, 2, 4, 5]), {}, 6),
    "empty batches": ((with_rows, [0, 4, 0, 4, 4, 4]), {}, 6),
    "copied": ((start_from_a_copy,), {}, 6),
    "unused": ((sometimes_unused,), {}, 6),
    "one large batch": ((with_rows, [4, 4, 500, 4, 4, 4]), {}, 5),
    "accumulated": ((accumulate_once,), {}, 5),
    "hooked": ((hook_later,), {}, 2),
    "large batches": ((plainly, None, (500, 12)), {}, 0),
    "used elsewhere": ((plainly, also_elsewhere), {}, 0),
    "reentrant": ((plainly, checkpointed_reentrantly), {}, 0),
    "input penalty": ((penalise_gradients, False), {}, 0),
    "weight penalty": ((penalise_gradients, True), {}, 6),
}


def train_counting_products(names, prepare, held):
    if prepare:
        prepare()
    harness.TINY_SLICE_BYTES = 2**16
    results = {}
    for name in names:
        (loop, *args), options, _ = LOOPS[name]
        expected = train("ddp", loop, args, options, held=False)
        counts = Counter()
        with (
            mock.patch.object(factors.torch.nn.functional, "pad", count(torch.nn.functional.pad, counts, "gathered")),
            mock.patch.object(linear_capture, "multiply", count(linear_capture.multiply, counts, "local")),
        ):
            results[name] = expected, train("paceline", loop, args, options | {"factors": True}, held), counts
    return results


def count(function, counts, name):
    def counted(*args, **kwargs):
        counts[name] += 1
        return function(*args, **kwargs)

    return counted


def check_loops(names, prepare=None, held=True, **job):
    ranks = on_ranks(3, train_counting_products, names, prepare, held, **job)
    for results in ranks:
        for name, (expected, found, counts) in results.items():
            # Under autocast DDP rounds each rank's product to bfloat16.
            assert_same(found, expected, **{"rtol": 0.02, "atol": 2e-3} if name == "autocast" else {})
            torch.testing.assert_close(found.weights, ranks[0][name][1].weights, rtol=0, atol=0)
            assert counts["gathered"] == LOOPS[name][2], name
    return ranks[0]


def test_ddps_numbers():
    results = check_loops(list(LOOPS))
    assert results["plain"][2]["local"] == 1  # only the first step, which observes, computes the rank's own gradient
    for name in ("plain", "not clipped"):
        assert results[name][1].deferred_share > harness.MOST and not results[name][1].notes
    assert sum("wide.weight is no longer sent as factors" in note for note in results["hooked"][1].notes) == 1


@pytest.mark.parametrize("prepare", [pytest.param(share_the_card_over_gloo, marks=on_a_gpu)])
def test_ddps_numbers_on_a_gpu(prepare):
    check_loops(list(LOOPS), prepare, gpu=True)


def start_hosts_on_nccl():
    start_collectives_as_on_nccl()
    harness.give_each_rank_a_host()


def test_beside_nccl():
    check_loops(["plain", "unused", "one large batch"], start_hosts_on_nccl, held=False)


def test_the_verifier_confirms_factors():
    results = check_loops(["plain", "kept gradients"], env={"PACELINE_VERIFY": "3"})
    assert all("verified 3 steps" in str(found.notes) for _, found, _ in results.values())


def start_after_zero_gradients(run):
    model = Net()
    nn.init.zeros_(model.last.weight)
    _, optimizer, net = run.start(model)
    for _ in range(STEPS):
        run.step(net, optimizer)


def round_differently():
    def multiply_on_another_processor(*args, **kwargs):
        return multiply(*args, **kwargs).mul_(1 + 2e-7 * dist.get_rank())

    harness.TINY_SLICE_BYTES = 2**16
    multiply = factors.multiply
    with mock.patch.object(factors, "multiply", multiply_on_another_processor):
        return [
            (train("ddp", loop, held=False), train("paceline", loop, options={"factors": True}))
            for loop in (plainly, start_after_zero_gradients)
        ]


def test_replicas_stay_equal_on_hosts_that_round_products_differently():
    for (expected, first), (_, second) in zip(*on_ranks(2, round_differently), strict=True):
        assert_same(first, expected)
        torch.testing.assert_close(first.weights, second.weights, rtol=0, atol=0)


def freeze_between_forward_and_backward(run):
    model, optimizer, net = run.start(Net())
    for step in range(STEPS):
        optimizer.zero_grad()
        model.wide.weight.requires_grad_()
        loss = net(run.batch()).square().mean()
        model.wide.weight.requires_grad_(step != 2)
        loss.backward()
        run.see(model.wide.weight.grad)
        optimizer.step()


def convert_and_convert_back(run):
    model, optimizer, net = run.start(Net())
    for step in range(STEPS):
        run.step(net, optimizer)
        if step == 2:
            model.wide.double().float()


def train_as_ddp_cannot():
    harness.TINY_SLICE_BYTES = 2**16
    loops = [(plainly, (around_a_reentrant_checkpoint,)), (freeze_between_forward_and_backward, ())]
    loops.append((convert_and_convert_back, ()))
    return [[train("paceline", *loop, {"factors": on}, held=False) for on in (True, False)] for loop in loops]


def test_factors_change_nothing_in_loops_that_ddp_refuses():
    for found, expected in on_ranks(2, train_as_ddp_cannot)[0]:
        assert_same(found, expected)


def count_saved_weights():
    paceline.init()
    layer, saved = nn.Linear(WIDE, WIDE), []
    paceline.parallelize(layer, torch.optim.SGD(layer.parameters(), 0.1), factors=True)
    with torch.autocast("cpu"), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        layer(layer(layer(layer(torch.randn(2, WIDE)))))
    return len({tensor.data_ptr() for tensor in saved if tensor.numel() == WIDE**2})


def test_autocast_keeps_no_copy_of_the_weight_for_each_call():
    assert on_ranks(2, count_saved_weights) == [1, 1]


def compare_one_step_with_a_codec():
    def loop(run):
        model, _, net = run.start(Net())
        run.backward(net)
        run.see(model.wide.weight.grad, model.first.weight.grad)

    return [
        train(e, loop, options={"factors": True, "compression": "bf16"}, held=False).seen for e in ("ddp", "paceline")
    ]


def test_factors_stay_exact_beside_a_codec():
    (_, wide, first), (_, our_wide, our_first) = on_ranks(2, compare_one_step_with_a_codec)[0]
    torch.testing.assert_close(our_wide, wide, rtol=1e-5, atol=1e-8)
    assert 1e-4 < (our_first - first).norm() / first.norm() < 1e-2


def use_a_model_that_captures_factors():
    paceline.init()
    model = nn.Sequential(nn.Linear(WIDE, WIDE), nn.Tanh())
    paceline.parallelize(model, torch.optim.SGD(model.parameters(), 0.1), factors=True)
    batch = torch.randn(2, WIDE)
    scripted = torch.jit.script(model)
    scripted.save_to_buffer()
    torch.save(model, saved := io.BytesIO())
    assert b"paceline" not in saved.getvalue()
    others = [scripted, torch.jit.trace(model, batch), torch.fx.symbolic_trace(model), torch.vmap(model)]
    others += [torch.compile(model, backend="eager", fullgraph=True), torch.export.export(model, (batch,)).module()]
    for other in others:
        torch.testing.assert_close(other(batch), model(batch))
    expected = torch.autograd.grad(model(batch).sum(), model[0].weight)[0]
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin(batch).sum().backward()
        torch.testing.assert_close(twin[0].weight.grad, expected)
    return "forward" in vars(model[0]), model[0].weight.grad


def test_a_model_that_captures_factors_can_still_be_copied_saved_and_compiled():
    assert on_ranks(2, use_a_model_that_captures_factors) == [(True, None)] * 2
