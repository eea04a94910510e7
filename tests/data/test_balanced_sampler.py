"""With any shares, training under `BalancedSampler` is that of one process on the same global batches."""

import copy
import gc
import itertools
import math
import os
import pickle
import time

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import paceline
from paceline.data import BalancedSampler, balancing
from paceline.data.balancing import Abilities, divide
from paceline.errors import InputError
from tests.support.ranks import on_ranks

EXAMPLES, BATCH = 24 * 20 + 7, 24
INPUTS = torch.randn(EXAMPLES, 16, generator=torch.Generator().manual_seed(0))


class Model(nn.Module):
    def __init__(self, reentrant=False):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.reentrant = nn.Linear(16, 64), nn.Linear(64, 64), reentrant
        self.temperature = nn.Parameter(torch.ones(()))

    def forward(self, indices):
        hidden = self.first(INPUTS[indices]).tanh()
        output = checkpoint(self.second, hidden, use_reentrant=True) if self.reentrant else self.second(hidden)
        return (output * self.temperature - INPUTS[indices, :1]).square().mean(1)


def at_speeds(seconds_of):
    """Stand in for the clock: `seconds_of(rank, report)` is what a rank says that an example takes."""
    reports = itertools.count()
    balancing.Stopwatch.seconds_per_example = lambda _: seconds_of(dist.get_rank(), next(reports))


def ahead(loader):
    """As accelerate's loader does."""
    return (batch for batch, _ in itertools.pairwise(itertools.chain(loader, [None])))


def in_groups(loader):
    """As Trainer does, to accumulate."""
    batches = iter(loader)
    while group := list(itertools.islice(batches, 3)):
        yield from group


def indices_loader(sampler, workers=0, kind=DataLoader):
    torch.multiprocessing.current_process()._config["daemon"] = False
    context = "fork" if workers else None
    return kind(range(EXAMPLES), batch_sampler=sampler, num_workers=workers, multiprocessing_context=context)


LOOPS = {
    "the sampler itself": lambda sampler: map(torch.tensor, sampler),
    "a list": lambda sampler: map(torch.tensor, list(sampler)),
    "a loader": indices_loader,
    "loaders of different depths": lambda sampler: indices_loader(sampler, dist.get_rank()),
    "one batch ahead": lambda sampler: ahead(indices_loader(sampler)),
    "three at a time": lambda sampler: in_groups(indices_loader(sampler, 1)),
}


def train(loop, pieces=1, wrap="parallelize", reentrant=False, **options):
    """Returns each step's indices, and the weights."""
    paceline.init()
    at_speeds(lambda rank, report: 3 if rank == report // 2 % 3 else 1)
    model = forward = Model(reentrant)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    if wrap == "parallelize":
        model, optimizer = paceline.parallelize(model, optimizer, **options)
    else:
        forward = wrap(model)
    sampler, seen = BalancedSampler(EXAMPLES, global_batch_size=BATCH, model=forward, seed=1), []
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for indices in LOOPS[loop](sampler):
            optimizer.zero_grad()
            *early, last = indices.tensor_split(min(pieces, len(indices)))
            for piece in early:
                with forward.no_sync():
                    (forward(piece).sum() / len(indices)).backward()
            (forward(last).sum() / len(indices)).backward()
            optimizer.step()
            seen.append(indices.tolist())
    return seen, model.state_dict()


def check_against_one_process(outcomes, tolerance=1e-5):
    steps = [list(itertools.chain(*shares)) for shares in zip(*(seen for seen, _ in outcomes), strict=True)]
    for epoch in steps[:21], steps[21:]:
        assert sorted(itertools.chain(*epoch)) == list(range(EXAMPLES))
        assert list(map(len, epoch)) == [BATCH] * 20 + [7]
    assert steps[:21] != steps[21:]
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for indices in steps:
        optimizer.zero_grad()
        model(torch.tensor(indices)).mean().backward()
        optimizer.step()
    for _, weights in outcomes:
        torch.testing.assert_close(weights, model.state_dict(), rtol=0, atol=tolerance)
        torch.testing.assert_close(weights, outcomes[0][1], rtol=0, atol=0)


def train_each(cases):
    return [train(loop, **options) for loop, options in cases]


def test_any_way_to_take_batches_gives_one_processs_weights():
    cases = [(loop, {}) for loop in LOOPS] + [(loop, {"pieces": 2}) for loop in list(LOOPS)[-3:]]
    cases += [("a loader", {"reentrant": True}), ("a loader", {"factors": True})]
    cases += [
        ("a loader", {"wrap": wrap}) for wrap in (paceline.DistributedDataParallel, nn.parallel.DistributedDataParallel)
    ]
    for (loop, _), outcomes in zip(cases, zip(*on_ranks(3, train_each, cases), strict=True), strict=True):
        # A list is drawn before anything is measured, so only its last batch is uneven.
        assert any(len(indices) > 8 for seen, _ in outcomes for indices in seen) == (loop != "a list")
        check_against_one_process(outcomes)


def train_on_separate_hosts(cases):
    paceline.comm.communicator.identify_host = lambda: os.environ["RANK"]
    return train_each(cases)


def test_every_codec_keeps_the_replicas_equal_and_near_one_process():
    tolerances = {"bf16": 2e-3, "int8": 5e-3, "int4": 2e-2, "2bit": 5e-2, "lowrank": 5e-2}
    cases = [("a loader", {"compression": name}) for name in tolerances]
    results = zip(*on_ranks(3, train_on_separate_hosts, cases), strict=True)
    for outcomes, tolerance in zip(results, tolerances.values(), strict=True):
        check_against_one_process(outcomes, tolerance)


def shares_by_the_real_clock(wrap):
    """Rank 1 is slow for an epoch, and then rank 0. The loop also waits for the other rank to average its loss."""
    job, model = paceline.init(), Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model, optimizer = (wrap(model), optimizer) if wrap else paceline.parallelize(model, optimizer)
    sampler, shares = BalancedSampler(EXAMPLES, BATCH, model), []
    for slow_rank in 1, 0:
        for indices in sampler:
            time.sleep(len(indices) * (0.01 if job.rank == slow_rank else 0.001))
            (loss := model(torch.tensor(indices)).mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            dist.all_reduce(loss.detach())
        shares.append(sampler.shares)
    return shares


@pytest.mark.parametrize("wrap", [None, nn.parallel.DistributedDataParallel])
@pytest.mark.slow
def test_the_shares_follow_the_worker_that_is_slow(wrap):
    (first, second), others = on_ranks(2, shares_by_the_real_clock, wrap)
    assert [first, second] == others
    assert first[0] > 2 * first[1] and second[1] > 2 * second[0]


def take_steps(folder, steps, kind):
    """Resumes, and returns the indices of the next steps."""
    paceline.init()
    at_speeds(lambda rank, report: 1 + 2 * rank)
    model = Model()
    model, optimizer = paceline.parallelize(model, torch.optim.SGD(model.parameters(), lr=0.1))
    sampler = BalancedSampler(EXAMPLES, BATCH, model)
    loader = indices_loader(sampler, 1, kind)
    stateful = {"position": loader if kind is StatefulDataLoader else sampler}
    checkpoints = paceline.Checkpoints(folder)
    done, seen = checkpoints.restore(**stateful) or 0, []
    for epoch in range(done // len(sampler) if kind is StatefulDataLoader else sampler.epoch, 3):
        sampler.set_epoch(epoch)
        for indices in loader:
            model(indices).mean().backward()
            optimizer.step()
            seen.append(indices.tolist())
            if len(seen) == steps:
                checkpoints.save(done + steps, **stateful)
                return seen
    return seen


@pytest.mark.parametrize(
    ("kind", "runs"), [(DataLoader, [(2, 13), (3, 8), (1, 9)]), (StatefulDataLoader, [(2, 13), (2, 17)])]
)
@pytest.mark.slow
def test_a_resumed_run_goes_on_with_the_same_global_batches(tmp_path, kind, runs):
    def global_batches(folder, workers, steps):
        shares = zip(*on_ranks(workers, take_steps, tmp_path / folder, steps, kind), strict=True)
        return [list(itertools.chain(*step)) for step in shares]

    resumed = [batch for workers, steps in runs for batch in global_batches("resumed", workers, steps)]
    assert resumed == global_batches("unbroken", 1, 30)


def use_limits_and_leave_other_code_alone():
    job, model = paceline.init(), Model()
    with pytest.raises(InputError, match="add up to 20, which is less than the global batch of 24"):
        BalancedSampler(EXAMPLES, BATCH, model, max_batch_size=10)
    with pytest.raises(InputError, match="disagree on seed"):
        BalancedSampler(EXAMPLES, BATCH, model, seed=job.rank)
    with pytest.raises(InputError, match="`global_batch_size` must be an integer of at least 2"):
        BalancedSampler(EXAMPLES, 1, model)
    lengths = [len(BalancedSampler(count, 4, model, drop_last=drop)) for drop in (False, True) for count in (8, 9, 10)]
    assert lengths == [2, 2, 3, 2, 2, 2]
    assert list(BalancedSampler(9, 4, model, shuffle=False)) == [[[0, 1], [4, 5, 6]], [[2, 3], [7, 8]]][job.rank]
    assert list(BalancedSampler(3, 4, model, shuffle=False)) == [[[0, 1]], [[2]]][job.rank]

    sampler = BalancedSampler(EXAMPLES, BATCH, model, max_batch_size=6 if job.rank else None)
    pickle.dumps(copy.deepcopy(model))
    weight = nn.Parameter(torch.ones(()))
    for _ in sampler:
        (inside,) = torch.autograd.grad(2 * weight, weight)
        (2 * weight).backward()
        break
    (100 * weight).backward()
    return sampler.shares, inside.item(), weight.grad.item()


def test_limits_hold_bad_arguments_are_named_and_a_backward_after_the_loop_is_not_weighted():
    assert on_ranks(2, use_limits_and_leave_other_code_alone) == [([18, 6], 2, 103), ([18, 6], 2, 101)]


def unusual_loops():
    job, model = paceline.init(), nn.Linear(1, 1, bias=False)
    weight = [1.5, 0.5][job.rank]
    at_speeds(lambda rank, report: 1)

    def new_sampler():
        return BalancedSampler(240, BATCH, model, max_batch_size=6 if job.rank else None)

    def gradient(rows):
        model.zero_grad()
        model(torch.ones(rows, 1)).mean().backward()
        return model.weight.grad.item()

    for indices in new_sampler():
        hidden = model(torch.ones(len(indices), 1))
        (detached := hidden.detach().requires_grad_()).mean().backward()
        (hidden * detached.grad).sum().backward()
    assert model.weight.grad.item() == pytest.approx(10 * weight), "a backward in two stages"

    torch.multiprocessing.current_process()._config["daemon"] = False
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = DataLoader(range(240), batch_sampler=new_sampler(), **options)
    assert [gradient(len(indices)) for indices in loader] == pytest.approx([weight] * 10)
    assert gradient(5) == pytest.approx(1), "a backward after the epoch"

    for step, indices in enumerate(itertools.islice(sampler := new_sampler(), 6)):
        if step not in (1, 2):
            gradient(len(indices))
    state = sampler.state_dict()
    assert state["examples"] == 6 * BATCH, "skipped batches"

    (sampler := new_sampler()).load_state_dict(state)
    next(iter(sampler))
    assert [sampler.state_dict(), len(list(sampler)), len(list(sampler))] == [state, 4, 10], "a look at one batch"

    for indices in itertools.islice(sampler := new_sampler(), 3):
        next(iter(sampler))
        assert gradient(len(indices)) == pytest.approx(weight), "a look at one batch within a step"
    assert sampler.state_dict()["examples"] == 3 * BATCH

    (sampler := new_sampler()).load_state_dict(state | {"examples": 240})
    loader = indices_loader(sampler, 1)
    assert [len(list(loader)) for _ in range(2)] == [0, 10], "a resume at the end of an epoch"

    at_speeds(lambda rank, report: 3 if rank == report % 2 else 1)
    for loop, backwards in (lambda batches: itertools.islice(batches, 3, None), 1), (ahead, 2):
        for indices in loop(BalancedSampler(EXAMPLES, BATCH, model, drop_last=True)):
            assert [gradient(len(indices)) for _ in range(backwards)] == pytest.approx([len(indices) / 12] * backwards)

    for rows in 1, 100:
        with pytest.raises(InputError, match="cannot tell which batch"):
            [gradient(rows) for _ in ahead(new_sampler())]
    with pytest.raises(InputError, match="two BalancedSamplers"):
        [gradient(len(indices)) for indices, _ in zip(new_sampler(), new_sampler(), strict=True)]


def test_unusual_loops_get_the_right_weights_and_position_or_an_error():
    assert on_ranks(2, unusual_loops) == [None, None]


def under_frameworks():
    import lightning
    from accelerate.data_loader import prepare_data_loader

    class Task(lightning.LightningModule):
        def training_step(self, indices):
            orders.setdefault(self.current_epoch, []).extend(indices.tolist())
            return self.model(indices).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    task, orders = Task(), {}
    task.model = Model()
    loader = indices_loader(BalancedSampler(EXAMPLES, BATCH, task.model))
    with pytest.raises(InputError, match=r"out of accelerator\.prepare"):
        list(prepare_data_loader(loader, num_processes=2, process_index=0, even_batches=False))
    lightning.Trainer(accelerator="cpu", max_epochs=2, barebones=True).fit(task, loader)
    return orders


@pytest.mark.slow
def test_lightning_shuffles_each_epoch_anew_and_accelerate_may_not_divide_the_batches_again():
    (orders,) = on_ranks(1, under_frameworks)
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(EXAMPLES))
    assert orders[0] != orders[1]


def collect_garbage_in_a_fork():
    paceline.init()
    gc.disable()
    model = Model()
    model, optimizer = paceline.parallelize(model, torch.optim.SGD(model.parameters(), lr=0.1))
    cycle = [model, optimizer, BalancedSampler(EXAMPLES, BATCH, model)]
    cycle.append(cycle)
    del model, optimizer, cycle
    if (child := os.fork()) == 0:
        gc.collect()
        os._exit(0)
    status = os.waitpid(child, 0)[1]
    gc.collect()
    dist.barrier()
    return status


def test_a_loaders_process_may_collect_a_sampler_and_a_model_that_its_parent_has_dropped():
    assert on_ranks(2, collect_garbage_in_a_fork, seconds=40) == [0, 0]


@given(st.lists(st.floats(0.01, 1), min_size=1, max_size=4), st.integers(4, 19), st.integers(5, 19))
@settings(derandomize=True, max_examples=100, deadline=None)
def test_no_other_shares_finish_sooner(seconds, examples, limit):
    abilities = Abilities(tuple(seconds), (math.inf, *[limit] * (len(seconds) - 1)))
    shares, least = divide(examples, abilities), min(2, examples // len(seconds))
    choices = itertools.product(*(range(least, int(min(most, examples)) + 1) for most in abilities.limits))
    allowed = [choice for choice in choices if sum(choice) == examples]
    assert shares in allowed
    assert abilities.step_seconds(shares) == pytest.approx(min(map(abilities.step_seconds, allowed)))
