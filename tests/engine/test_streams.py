"""The stream and event code, under a checker that needs no GPU. Every loop must also give DDP's numbers."""

import gc
import weakref
from unittest import mock

import pytest
import torch

import paceline
from paceline._torch import patches
from paceline.checkpoint import Checkpoints
from paceline.comm import streams
from paceline.comm.communicator import Communicator
from paceline.engine import updater
from tests.engine import harness, test_factors, test_gradients
from tests.engine.harness import (
    STEPS,
    assert_same,
    give_each_rank_a_host,
    pair_the_ranks,
    plan_for_a_fast_link,
    plan_for_a_slow_link,
    train,
)
from tests.engine.test_clipping import clip
from tests.engine.test_cuda import LOOPS as ON_ANY_GPU
from tests.engine.test_cuda import read_first_on_a_second_stream, read_gradients_on_two_streams, read_on_a_second_stream
from tests.engine.test_ddp import use_buffers
from tests.engine.test_embeddings import look_up, train_tied
from tests.engine.test_equivalence import train_convolutions
from tests.engine.test_gradients import keep_gradients, read_gradients_through_aliases, train_plainly
from tests.engine.test_lowrank import LOW_RANK, train_clipped
from tests.engine.test_models import follow_route
from tests.engine.test_optimizers import use_lbfgs
from tests.server.jobs import on_workers
from tests.support.ranks import on_ranks
from tests.support.stream_checker import Tracer, find_races, sites_of_waits

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def save_and_restore(run, folder):
    model, optimizer, net = run.start()
    checkpoints = Checkpoints(folder / run.engine)
    for step in range(1, STEPS):
        run.step(net, optimizer)
        if step == 3:
            checkpoints.save(step, model=model, optimizer=optimizer)
    checkpoints.restore(model=model, optimizer=optimizer)
    run.step(net, optimizer)


def drop_the_model_while_it_updates(run):
    model, optimizer, net = run.start()
    for _ in range(4):
        run.step(net, optimizer)
    weight = weakref.ref(model[0].weight)
    run.models.clear()
    del model, optimizer, net, run.no_sync
    gc.collect()  # the engine
    gc.collect()  # and then the weights, which its hooks had kept
    run.see(run.batch() + 1, weight() is None)


def start_a_collective_at_once(run):
    run.start()
    if (tracer := streams.cuda_for(run.device)) is not None:
        tracer.note_tensors([], [], "the script's own collective", all_of_nccl=True)


def leave_a_layer_out(run):
    """Its update is still pending at the next backward."""
    model, optimizer, _ = run.start(unused=True)
    for step in range(STEPS):
        run.step(model if run.engine != "paceline" or step % 3 != 2 else model[2:], optimizer)


def read_the_optimizers_state(run):
    model, optimizer, net = run.start(make_optimizer=lambda model: torch.optim.Adam(model.parameters()))
    for step in range(STEPS):
        run.step(net, optimizer)
        if step == 3:
            run.see(optimizer.state[model[2].weight]["exp_avg"])


def use_the_store(run):
    store, shape = paceline.kvstore.create("dist_sync"), (300, 300)
    store.init(["a", "b"], [torch.zeros(shape), torch.zeros(shape)])
    for step in range(3):
        pushed, in_place, pulled = torch.full(shape, step + 1.0), torch.full(shape, step + 2.0), torch.empty(shape)
        handles = [store.pushpull("a", pushed, pulled, async_op=True), store.pushpull("b", in_place, async_op=True)]
        pushed.zero_()
        for handle in handles:
            handle.wait()
        assert (pulled == run.world_size * (step + 1)).all() and (in_place == run.world_size * (step + 2)).all()


# These wait only so that a time can be read.
FOR_STOPWATCHES = {"synchronize", "GradientSync._send_metadata"}
LOSSY = {"compression": "int4"}
ON_TWO_STREAMS = {
    f"two streams, {how}": ((read_gradients_on_two_streams, how), {})
    for how in ("logged", "clipped", "stepped", "zeroed")
}
ON_NCCL = {
    **ON_ANY_GPU,
    "second stream": ((read_on_a_second_stream,), {}),
    **ON_TWO_STREAMS,
    "two streams, buffer": ((read_first_on_a_second_stream, "buffer"), {}),
    "two streams, weight": ((read_first_on_a_second_stream, "weight"), {"update_in_backward": True}),
    "optimizer state": ((read_the_optimizers_state,), {}),
    "kept gradients": ((keep_gradients, "alias"), {}),
    "aliased gradients": ((read_gradients_through_aliases, True), {}),
    "whole step": ((use_lbfgs,), {}),
    "layer left out": ((leave_a_layer_out,), {"inexact": True}),
    "dropped": ((drop_the_model_while_it_updates,), {}),
    "own collective": ((start_a_collective_at_once,), {}),
    "used rows": ((look_up,), {}),
    "tied": ((train_tied, ""), {}),
    "factors": ((*test_factors.LOOPS["plain"][0],), {"factors": True}),
    "codec": ((clip, "norm"), LOSSY),
    "low rank": ((train_clipped,), LOW_RANK | {"uncompressed": "0.weight"}),
    "auto": ((train_plainly,), {"compression": "auto", "inexact": True}),
    "wrapper": ((train_convolutions,), {"engine": "wrapper"}),
    **{how: ((use_buffers, how), {"engine": "wrapper"}) for how in ("written on rank 0", "switched off", "evaluate")},
}
ON_GLOO = {name: ON_NCCL[name] for name in ("convolutions", "stock clipping", "ema", "tied", "factors", "codec")}
BY_HOST = {name: ON_NCCL[name] for name in ("convolutions", "codec", "low rank")}
# A backward that waits for some buckets leaves their gradients unguarded.
USING_GRADIENTS = {
    **{how: ((test_gradients.handle_gradient, how, True), {}) for how in ("read", "edit data", "replace", "drop")},
    "kept gradient itself": ((keep_gradients, "itself"), {}),
    "aliased gradients": ON_NCCL["aliased gradients"],
    "alias from a hook": ((test_gradients.keep_an_alias_in_a_hook, True), {}),
    "read by another hook": ((test_gradients.read_gradient_in_backward, False), {}),
    "unused on one rank": ((follow_route, "unused on one rank", True), {}),
    "penalty": ((test_gradients.penalise_the_gradient,), {}),
    "codec": ((train_plainly,), LOSSY),
}
ON_A_FAST_LINK = (
    USING_GRADIENTS
    | ON_TWO_STREAMS
    | {name: ON_NCCL[name] for name in (*ON_ANY_GPU, "second stream", "kept gradients", "tied", "factors", "wrapper")}
)
ON_A_FULL_GPU = {name: ON_NCCL[name] for name in ("convolutions", "many steps", "second stream", "tied")}


def leave_no_spare_memory():
    give_each_rank_a_host()
    Tracer.total_memory = 0


def trace_loops(loops, nccl, prepare, plan=plan_for_a_slow_link):
    """Each loop's trace, and the share of its updates that were deferred."""
    prepare()
    plan()
    traces = {}
    for name, ((loop, *args), options) in loops.items():
        options = dict(options)
        engine, is_exact = options.pop("engine", "paceline"), not options.pop("inexact", "compression" in options)
        harness.TINY_SLICE_BYTES = 2**16 if "factors" in options else 512
        expected = train("ddp", loop, args, options, held=False) if is_exact else None
        with Tracer().tracing(nccl=nccl) as tracer:
            found = train(engine, loop, args, options, held=False)
            gc.collect()
        if is_exact:
            assert_same(found, expected)
        traces[name] = list(tracer.trace), found.deferred_share
    return traces


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    checkpoints = {
        "checkpoint": ((save_and_restore, folder / "exact"), {}),
        "checkpoint with a codec": ((save_and_restore, folder / "lossy"), LOSSY),
    }
    with_servers = BY_HOST | {"store": ((use_the_store,), {"inexact": True})}
    jobs = {
        "NCCL": on_ranks(2, trace_loops, ON_NCCL | checkpoints, True, give_each_rank_a_host, seconds=300),
        "fast link": on_ranks(2, trace_loops, ON_A_FAST_LINK, True, give_each_rank_a_host, plan_for_a_fast_link),
        "slow link": on_ranks(2, trace_loops, USING_GRADIENTS, True, give_each_rank_a_host),
        "full GPU": on_ranks(2, trace_loops, ON_A_FULL_GPU, True, leave_no_spare_memory),
        "NCCL by host": on_ranks(4, trace_loops, BY_HOST, True, pair_the_ranks),
        "Gloo": on_ranks(2, trace_loops, ON_GLOO, False, give_each_rank_a_host),
        "servers": on_workers(4, 2, trace_loops, with_servers, True, pair_the_ranks),
    }
    return {
        (job, name, rank): traced
        for job, ranks in jobs.items()
        for rank, by_name in enumerate(ranks[:2])
        for name, traced in by_name.items()
    }


def test_every_access_is_in_order(traces):
    assert {key: races for key, (trace, _) in traces.items() if (races := find_races(trace))} == {}


def test_the_loops_defer_their_updates(traces):
    undeferred = {name for (job, name, _), (_, share) in traces.items() if not share and job != "fast link"}
    assert undeferred <= {"whole step", "aliased gradients", "own collective", "store"}


def test_leaving_out_any_one_wait_is_noticed(traces):
    sites = {key: sites_of_waits(trace) for key, (trace, _) in traces.items()}
    every_site = set().union(*sites.values())
    unnoticed = {
        site
        for site in every_site
        if not any(find_races(trace, site) for key, (trace, _) in traces.items() if site in sites[key])
    }
    assert len(every_site) >= 25
    assert sorted(unnoticed - FOR_STOPWATCHES) == []


def keep_no_inputs(pending_update):
    return lambda work, parameters, guarded, inputs, *rest: pending_update(work, parameters, guarded, None, *rest)


def open_own_stream(open_channel):
    def open_apart(comm, *args):
        comm._nccl_executor = None
        return open_channel(comm, *args)

    return open_apart


class _Forgetful(set):
    def __sub__(self, other):
        return set()


FAULTS = {
    "an update's inputs are freed at once": (updater, "PendingUpdate", keep_no_inputs, "reuse of freed memory"),
    "only the current stream waits": (patches, "cuda_streams", lambda _: _Forgetful(), "may overtake"),
    "each channel has a stream": (Communicator, "open_nccl_channel", open_own_stream, "broadcast"),
}


def trace_with_a_fault(name):
    owner, attribute, spoil, _ = FAULTS[name]
    mock.patch.object(owner, attribute, spoil(getattr(owner, attribute))).start()
    loops = {name: ON_NCCL[name] for name in ("convolutions", "tensor rate", "second stream")}
    return [race for trace, _ in trace_loops(loops, True, give_each_rank_a_host).values() for race in find_races(trace)]


@pytest.mark.parametrize("name", FAULTS)
def test_other_faults_are_noticed(name):
    races, _ = on_ranks(2, trace_with_a_fault, name)
    assert any(FAULTS[name][-1] in race for race in races), races
