"""What cannot work is an error that names its cause, and never a hang or a wrong number."""

import gc
import os
import subprocess
import sys
import threading
import time
import weakref
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import paceline
from paceline.engine import guard
from paceline.errors import InputError, PacelineError
from paceline.exchange.all_reduce import AllReduce
from tests.engine.harness import STEPS, WIDTH, Run, check, hold_slices_back, make_mlp, make_sgd, train
from tests.support.ranks import Failure, job_variables, on_ranks, outcomes_on_ranks


def failures(world_size, loop, *args):
    return outcomes_on_ranks(world_size, train, "paceline", loop, args, {}, False)


def start_differing(run, how):
    model = make_mlp()
    if run.rank == 2 and how == "shape":
        model[4] = nn.Linear(WIDTH, 7)
    elif run.rank == 2 and how == "depth":
        model.append(nn.Linear(WIDTH, WIDTH))
    elif run.rank == 2 and how == "dtype":
        model[2].double()
    elif run.rank == 2 and how == "frozen":
        model[0].bias.requires_grad_(False)
    run.start(model)


@pytest.mark.parametrize(
    ("how", "named"),
    [("shape", "(7, 12), float32"), ("depth", "5.weight"), ("dtype", "float64"), ("frozen", "cpu, frozen")],
)
def test_models_that_differ_are_refused_on_every_rank(how, named):
    for failure in failures(3, start_differing, how):
        assert failure.type == "InputError"
        assert "rank 2 on" in failure.message
        assert named in failure.message


def come_to_differ(run, how):
    model = make_mlp()
    model.register_buffer("cache", torch.zeros(2))
    _, optimizer, net = run.start(model)
    for step in range(STEPS):
        if (step, run.rank) == (3, 1) and how == "frozen":
            model[0].requires_grad_(False)
        if (step, run.rank) == (3, 1) and how == "buffer":
            model.cache = torch.zeros(500)
        run.step(net, optimizer)


@pytest.mark.parametrize("how", ["frozen", "buffer"])
def test_models_that_come_to_differ(how):
    other, changed = failures(2, come_to_differ, how)
    assert "have come to differ in step 4" in changed.message
    assert isinstance(other, Failure)


def take_uneven_steps(short_rank, then_barrier):
    rank = paceline.init().rank
    model = make_mlp()
    model, optimizer = paceline.parallelize(model, make_sgd(model))
    for _ in range(3 if rank == short_rank else 5):
        model(torch.ones(WIDTH)).sum().backward()
        optimizer.step()
    if then_barrier:
        dist.barrier()


@pytest.mark.parametrize("short_rank", [0, 1])
def test_a_rank_that_runs_out_of_batches_and_exits_is_named(short_rank):
    failure = outcomes_on_ranks(2, take_uneven_steps, short_rank, False)[1 - short_rank]
    assert f"in step 4, but rank {short_rank} exited after step 3" in failure.message


def test_a_rank_that_runs_out_of_batches_and_waits_at_a_barrier_is_named():
    outcomes = outcomes_on_ranks(3, take_uneven_steps, 2, True)
    assert all(isinstance(outcome, Failure) for outcome in outcomes)
    assert any("took 4, but rank 2 took 3" in outcome.message for outcome in outcomes)


def pause_on_one_rank(run):
    _, optimizer, net = run.start()
    for step in range(STEPS):
        run.step(net, optimizer)
        if (step, run.rank, run.engine) == (2, 0, "paceline"):
            time.sleep(5)  # a long evaluation: past the time in which uneven steps are reported


@pytest.mark.slow
def test_a_slow_rank_is_no_error():
    check(pause_on_one_rank)


def refusal(build):
    with pytest.raises(InputError) as caught:
        build()
    return str(caught.value)


def collect_refusals():
    def parallelize(model, **options):
        return paceline.parallelize(model, make_sgd(model), **options)

    _, optimizer = parallelize(make_mlp())
    return {
        "1.weight has a sparse": refusal(
            lambda: parallelize(nn.Sequential(nn.Tanh(), nn.Embedding(3, 3, sparse=True)))
        ),
        "weight has no values yet": refusal(lambda: parallelize(nn.LazyLinear(3))),
        "without that wrapper": refusal(lambda: parallelize(nn.parallel.DistributedDataParallel(make_mlp()))),
        "pass the inner one": refusal(lambda: paceline.parallelize(make_mlp(), SimpleNamespace(base=optimizer))),
        "optimizer was parallelized already": refusal(lambda: paceline.parallelize(make_mlp(), optimizer)),
        "got SGD and Sequential": refusal(lambda: paceline.parallelize(optimizer, make_mlp())),
        "but got 'int3'": refusal(lambda: parallelize(make_mlp(), compression="int3")),
        "max_grad_norm must be a positive": refusal(lambda: parallelize(make_mlp(), max_grad_norm=0)),
    }


def test_bad_arguments_are_refused_by_name():
    for expected, message in on_ranks(1, collect_refusals)[0].items():
        assert expected in message


def make_a_sparse_gradient(run):
    model, _, _ = run.start()
    nn.functional.embedding(torch.tensor([1]), model[2].weight, sparse=True).sum().backward()


def test_a_sparse_gradient_is_refused_by_name():
    assert all("2.weight has a sparse gradient" in failure.message for failure in failures(2, make_a_sparse_gradient))


def convert_too_late(run, final_type):
    model, optimizer, net = run.start()
    model.double().to(final_type)
    run.step(net, optimizer, batch=run.batch().to(final_type))


@pytest.mark.parametrize("final_type", [torch.float64, torch.float32])
def test_converting_the_model_afterwards_is_an_error(final_type):
    for failure in failures(2, convert_too_late, final_type):
        assert failure.message.startswith("0.weight")
        assert "after parallelize" in failure.message


def convert_after_deferred_steps(run, final_type):
    model, optimizer, net = run.start()
    for _ in range(STEPS):
        run.step(net, optimizer)
    model.double().to(final_type)
    run.step(net, optimizer, batch=run.batch().to(final_type))


@pytest.mark.parametrize("final_type", [torch.float64, torch.float32])
def test_a_conversion_in_the_middle_of_training_is_refused_before_any_update(final_type):
    for outcome in outcomes_on_ranks(2, train, "paceline", convert_after_deferred_steps, (final_type,)):
        assert isinstance(outcome, Failure) and "after parallelize" in outcome.message


def convert_module(layer):
    layer.double()


def convert_data(layer):
    layer.weight.data = layer.weight.data.double()


def convert_before_step(run, convert):
    model, optimizer, net = run.start()
    for _ in range(3):
        run.step(net, optimizer)
    run.backward(net)
    convert(model[2])
    optimizer.step()


@pytest.mark.parametrize("convert", [convert_module, convert_data])
def test_a_conversion_between_backward_and_step_is_refused(convert):
    assert all(failure.message.startswith("2.weight changed") for failure in failures(2, convert_before_step, convert))


def convert_to_an_equal_size(run):
    model, optimizer, net = run.start(make_mlp().bfloat16())
    for step in range(STEPS):
        optimizer.zero_grad()
        run.backward(net, batch=run.batch().to(model[0].weight.dtype))
        if step == 3:
            model.half()
        optimizer.step()


def grow_a_weight(run):
    """Autograd goes on calling its hook, with a gradient that it has summed to the old shape."""
    model, optimizer, _ = run.start(nn.PReLU())
    for step in range(STEPS):
        if step == 3:
            model.weight.data = model.weight.data.repeat(WIDTH)
        optimizer.zero_grad()
        (model.weight * run.batch()).sum().backward()
        optimizer.step()


@pytest.mark.parametrize("loop", [convert_to_an_equal_size, grow_a_weight])
def test_a_change_is_refused_even_if_the_hooks_have_just_run(loop):
    assert all("weight changed from" in failure.message for failure in failures(2, loop))


class Hides(nn.Linear):
    """Hands its weight to TorchScript, as a custom kernel would to C++."""

    hiding = True
    multiply = torch.jit.CompilationUnit("def multiply(x, weight):\n  return x @ weight\n").multiply

    def forward(self, x):
        return (type(self).multiply(x, self.weight) if self.hiding else x @ self.weight) + self.bias


def hide_a_read(run, from_step):
    model, optimizer, net = run.start(nn.Sequential(nn.Linear(WIDTH, WIDTH), Hides(WIDTH, WIDTH)))
    for step in range(STEPS):
        model[1].hiding = step >= from_step
        run.step(net, optimizer)


@pytest.mark.parametrize("from_step", [0, 4])
def test_a_weight_that_forward_hands_to_cpp_keeps_the_overlap(from_step):
    check(hide_a_read, from_step)


def take_a_backward_alone(run, from_the_usual_line, finished):
    model, optimizer, net = run.start()
    for step in range(STEPS):
        if (step, run.rank) == (3, 0):
            run.backward(net) if from_the_usual_line else model(torch.ones(WIDTH)).sum().backward()
        run.step(net, optimizer)
        finished.append(model[4].weight.sum().item())


def count_steps_until_the_error(from_the_usual_line):
    finished = []
    with pytest.raises(PacelineError, match=r"model\.no_sync\(\)"):
        take_a_backward_alone(Run("paceline", {}), from_the_usual_line, finished)
    return len(finished)


@pytest.mark.parametrize("from_the_usual_line", [False, True])
def test_a_backward_on_one_rank_alone_enters_no_other_ranks_step(from_the_usual_line):
    assert on_ranks(2, count_steps_until_the_error, from_the_usual_line) == [3, 3]


def look_at_weights_after_a_backward_alone(make_optimizer, held):
    run = Run("paceline", {})
    with ExitStack() as patches:
        if held:
            hold_slices_back(patches)
        model, optimizer, net = run.start(make_optimizer=make_optimizer)
        for _ in range(3):
            run.step(net, optimizer)
        before = [parameter.detach().clone() for parameter in model.parameters()]
        with pytest.raises(PacelineError, match="rank 0 ran a backward"):
            if run.rank == 0:
                run.backward(net)
                run.see(model[0].weight.grad)
            run.step(net, optimizer)
            paceline.synchronize()
    with guard.bypassed():
        return all(map(torch.equal, model.parameters(), before))


class OwnSgd(torch.optim.SGD):
    def __init__(self, model):
        super().__init__(model.parameters(), 0.1)


@pytest.mark.parametrize(("make_optimizer", "held"), [(make_sgd, True), (make_sgd, False), (OwnSgd, False)])
def test_no_weight_changes_even_if_that_rank_reads_its_gradient(make_optimizer, held):
    assert on_ranks(2, look_at_weights_after_a_backward_alone, make_optimizer, held) == [True, True]


def take_a_backward_alone_and_wait(run):
    _, optimizer, net = run.start()
    for step in range(STEPS):
        if (step, run.rank) == (3, 0):
            run.backward(net)
            dist.barrier()
        run.step(net, optimizer)


@pytest.mark.slow
def test_a_rank_that_waits_at_a_barrier_after_its_own_backward_is_named():
    assert "rank 0 called no step() after the last backward" in failures(2, take_a_backward_alone_and_wait)[1].message


def diverge(run, steps, change):
    model, optimizer, net = run.start()
    for step in range(steps):
        if (step, run.rank) == (3, 1):
            model[2].bias.data[5] += change
        run.step(net, optimizer)


def test_replicas_that_have_diverged_end_the_job():
    for failure in failures(3, diverge, 12, 1e-4):
        assert "in step 10, 2.bias differed between ranks" in failure.message


def test_divergence_later_in_a_run_is_found_too():
    def late(outcome):
        return "in step 5, 2.bias differed" in outcome.message

    arguments = ("paceline", diverge, (8, 1e-4), {"update_in_backward": True}, False)
    assert all(map(late, outcomes_on_ranks(2, train, *arguments, env={"PACELINE_CHECK_EVERY": "5"})))


def diverge_by_rounding_on_another_processor():
    with mock.patch.object(torch.backends.cpu, "get_cpu_capability", lambda: os.environ["RANK"]):
        return train("paceline", diverge, (12, 1e-4), held=False).weights


def test_different_processors_may_round_differently():
    first, second = on_ranks(2, diverge_by_rounding_on_another_processor)
    assert not torch.equal(first[3], second[3])


def run_out_of_memory_in_the_exchange():
    def allocate_too_much(*_):
        torch.empty(2**50)

    with mock.patch.object(AllReduce, "reduce_across_hosts", allocate_too_much):
        train("paceline", diverge, (2, 0), held=False)


def test_running_out_of_memory_is_not_called_a_lost_connection():
    for failure in outcomes_on_ranks(2, run_out_of_memory_in_the_exchange):
        assert "can't allocate memory" in failure.message and "connection" not in failure.message


def fail_in_backward(run, failing_step):
    def fail(_):
        raise MemoryError

    model, optimizer, net = run.start(nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(3))))
    for step in range(STEPS):
        if step == failing_step and run.engine == "paceline":
            with pytest.raises(MemoryError):
                inputs = torch.ones(WIDTH, requires_grad=True)
                inputs.register_hook(fail)
                model(inputs).sum().backward()
        optimizer.zero_grad(set_to_none=False)
        run.backward(net)
        optimizer.step()


def test_a_backward_that_failed_before_sending_can_be_run_again():
    check(fail_in_backward, 0)


def test_a_backward_that_failed_after_sending_is_an_error():
    for failure in outcomes_on_ranks(2, train, "paceline", fail_in_backward, (3,)):
        assert "an exception ended the last backward" in failure.message


def train_and_drop_models():
    for _ in range(3):
        model = make_mlp()
        model, optimizer = paceline.parallelize(model, make_sgd(model))
        for _ in range(3):
            model(torch.ones(WIDTH)).sum().backward()
            optimizer.step()
        paceline.synchronize()
        dist.barrier()
    del model, optimizer
    gc.collect()
    ours = [thread for thread in threading.enumerate() if thread.name.startswith("paceline")]
    for thread in ours:
        thread.join(10)
    return [thread.name for thread in ours if thread.is_alive()]


def test_a_dropped_model_takes_its_threads_and_connections_with_it():
    assert on_ranks(2, train_and_drop_models) == [[], []]


def drop_a_model_with_work_pending(options):
    def loop(run):
        model, optimizer, net = run.start(nn.Sequential(make_mlp(), nn.BatchNorm1d(WIDTH)))
        for _ in range(4):
            run.step(net, optimizer)
        tensors = [*model.parameters(), *model.buffers(), *(parameter.grad for parameter in model.parameters())]
        run.models.clear()
        return list(map(weakref.ref, tensors))

    with ExitStack() as patches:
        hold_slices_back(patches)
        references = loop(Run("paceline", options))
    deadline = time.monotonic() + 20
    while any(reference() is not None for reference in references) and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.05)
    return sum(reference() is not None for reference in references)


@pytest.mark.parametrize("options", [{}, {"update_in_backward": True, "factors": True, "compression": "int8"}], ids=str)
def test_a_model_that_is_dropped_right_after_a_step_is_freed(options):
    assert on_ranks(2, drop_a_model_with_work_pending, options) == [0, 0]


ENDS_MID_EXCHANGE = """
import sys, torch, paceline
job = paceline.init()
model = torch.nn.Sequential(*(torch.nn.Linear(2000, 2000) for _ in range(4)))
model, optimizer = paceline.parallelize(model, torch.optim.SGD(model.parameters(), 0.1), compression=sys.argv[1])
for _ in range(2):
    model(torch.ones(2000)).sum().backward()
    optimizer.step()
if job.rank == 0:
    torch.distributed.destroy_process_group()
    sys.exit(7)
print(float(model[3].bias.detach().sum()))
"""


@pytest.mark.slow
@pytest.mark.parametrize("compression", ["none", "lowrank"])
def test_a_rank_that_exits_at_once_still_sends_its_share_and_keeps_its_status(compression):
    command = [sys.executable, "-c", ENDS_MID_EXCHANGE, compression]
    ranks = [
        subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True)
        for variables in job_variables(2)
    ]
    try:
        outputs = [rank.communicate(timeout=120)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [7, 0]
    # The second step adds its gradient of ones to the first's. Torch 2.9 prints lines of its own before that.
    assert float(outputs[1].splitlines()[-1]) == pytest.approx(-0.1 * (1 + 2) * 2000, abs=3)
