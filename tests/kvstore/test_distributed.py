import os

import pytest
import torch

from paceline import kvstore, telemetry
from paceline.errors import InputError
from paceline.kvstore import key_queue
from paceline.server import job_client
from tests.kvstore import checks
from tests.kvstore.checks import noise, pulled
from tests.launch.runs import User, by_rank
from tests.server.jobs import frozen, on_workers, server_pids
from tests.support import needs
from tests.support.ranks import on_ranks

JOBS = [(1, 0), (1, 2), (2, 1), (3, 0), (4, 3), (5, 2), (6, 1), (7, 0)]
if os.environ.get("PACELINE_TEST_EXAMPLES"):
    JOBS = [(workers, servers) for workers in range(1, 8) for servers in range(4)]


def sum_and_train():
    checks.sums_are_those_of_one_process("dist_sync")
    checks.optimizers_train_as_in_one_process("dist_device_sync")


@pytest.mark.parametrize(("workers", "servers"), JOBS)
def test_any_job_gives_the_results_of_one_process(workers, servers):
    on_workers(workers, servers, sum_and_train)


def replay(names, path):
    return [len(checks.replay_mxnet(name, path)) for name in names]


def test_results_through_servers_are_mxnets():
    path = needs.shared("fixtures/mxnet/kvstore_cases.json")
    assert on_workers(1, 2, replay, ["dist_sync", "dist_async"], path) == [[12, 8]]
    assert on_workers(2, 0, replay, ["dist_sync"], path, env={"PACELINE_SECRET": ""}) == [[12], [12]]


def run_the_other_checks(folder):
    checks.replies_never_overwrite_unsent_values("dist_sync")
    checks.every_dtype_is_summed("dist_sync")
    checks.row_sparse_pull_returns_only_those_rows("dist_sync")
    checks.state_moves_between_stores("dist_sync", folder)
    checks.a_change_on_any_worker_reaches_the_servers("dist_sync")
    checks.bad_arguments_raise_and_change_nothing("dist_sync")
    checks.a_counter_gives_each_number_once("dist_sync")
    workers_that_disagree_all_raise()
    keys_may_be_initialized_in_any_order()
    every_asynchronous_push_counts_once()
    a_gradient_that_is_too_stale_is_dropped()


def test_checks_for_every_store_and_for_distributed_ones(tmp_path):
    on_workers(3, 2, run_the_other_checks, tmp_path)


def workers_that_disagree_all_raise():
    odd = job_client().rank == 2
    with pytest.raises(InputError, match=r"same kind of store, .* and rank 2 for"):
        kvstore.create("dist_async" if odd else "dist_sync")
    kv = kvstore.create("dist_sync")
    with pytest.raises(InputError, match=r"key 'w' has shape \(3,\).* on rank 0, but shape \(4,\).* on rank 2"):
        kv.init("w", torch.ones(3 + odd))
    with pytest.raises(InputError, match="rank 0 called init and rank 2 barrier"):
        kv.barrier() if odd else kv.init("w", torch.ones(3))
    kv.init("w", torch.ones(5))
    assert pulled(kv, "w", 5).eq(1).all()


def keys_may_be_initialized_in_any_order():
    kv = kvstore.create("dist_sync")
    for key in [(start - kv.rank) % 3 for start in (2, 1, 0)]:
        kv.init(key, noise(key + 10 * kv.rank, 140_000 + key))
    assert all(torch.equal(pulled(kv, key, 140_000 + key), noise(key, 140_000 + key)) for key in range(3))


def every_asynchronous_push_counts_once():
    kv = kvstore.create("dist_async")
    kv.init(0, torch.zeros(150_001))
    with pytest.raises(InputError, match="dist_async needs an optimizer"):
        kv.push(0, torch.ones(150_001))
    kv.set_optimizer(kvstore.optimizer("sgd", learning_rate=1))
    kv.set_gradient_compression({"type": "2bit", "threshold": 4**kv.rank})
    signs = noise(0, 150_001).sign()
    steps, progress = telemetry.steps, telemetry._progress.done
    for _ in range(1 + kv.rank):
        kv.push(0, signs * 100)
    # The launcher must neither take this for a stall, nor expect equal numbers of steps.
    assert (telemetry.steps, telemetry._progress.done) == (steps, progress + 1 + kv.rank)
    kv.barrier()
    assert torch.equal(pulled(kv, 0, 150_001), -signs * (1 + 2 * 4 + 3 * 16))


def a_gradient_that_is_too_stale_is_dropped():
    kv, out = kvstore.create("dist_async", max_staleness=2), torch.empty(150_001)
    kv.set_optimizer(kvstore.optimizer("sgd", learning_rate=1))
    kv.init(0, torch.zeros(150_001))
    # Rank 1 is first two updates behind, which is allowed, and then three.
    for rank, gradient in [(0, 1), (0, 1), (1, 10), (0, 1), (0, 1), (0, 1), (1, 100), (1, 1000)]:
        if rank == kv.rank:
            kv.pushpull(0, torch.full_like(out, gradient), out=out)
        kv.barrier()
    assert pulled(kv, 0, 150_001).eq(-1015).all()
    assert kv.stale_pushes == (kv.rank == 1)


def overtake():
    kv = kvstore.create("dist_sync")
    large, small = torch.ones(2**24), torch.ones(10)
    kv.init(["large", "small"], [large, small])
    arrived = torch.zeros_like(large)
    for start in (lambda: kv.pull("large", out=arrived, async_op=True), lambda: kv.push("large", large, async_op=True)):
        # The server is stopped while both are queued, so that the speed of this machine does not matter.
        with frozen(server_pids()[0]):
            slow = start()
            urgent = kv.pushpull("small", small, priority=1, async_op=True)
            finished = []
            for name, handle in [("large", slow), ("small", urgent)]:
                handle._pending[0].future.add_done_callback(lambda _, name=name, log=finished: log.append(name))
        slow.wait()
        kv.pull("small", out=small)  # by when the callbacks have run
        assert finished == ["small", "large"]


def test_an_urgent_key_overtakes_a_large_one_in_both_directions():
    on_workers(1, 1, overtake)


def change_values_in_flight():
    kv, size = kvstore.create("dist_sync"), 2**21
    kv.init(0, torch.zeros(size))
    value, out = torch.ones(size), torch.empty(size)
    with frozen(server_pids()[0]):
        handle = kv.pushpull(0, value, out, async_op=True)
        value.fill_(2)
    handle.wait()
    assert out.eq(1).all()
    with frozen(server_pids()[0]):
        kv.push(0, value)
        value.fill_(3)
    assert pulled(kv, 0, size).eq(2).all()

    staging = kv._storage._keys[0].staging
    kv.pushpull(0, value, out)
    kv.pushpull(0, out, async_op=True).wait()
    assert out.eq(3).all() and staging.eq(2).all()


def test_a_value_is_copied_only_if_the_caller_may_change_it_in_flight():
    on_workers(1, 1, change_values_in_flight)


def run_far_ahead_in_opposite_orders():
    key_queue._BACKLOG_BYTES, key_queue._BACKLOG_PAUSE_SECONDS = 0, 0.2
    kv = kvstore.create("dist_sync")
    kv.init([0, 1], [torch.zeros(3), torch.zeros(3)])
    for key in (kv.rank, 1 - kv.rank):
        for step in range(50):
            kv.push(key, torch.full((3,), float(step)))
    assert pulled(kv, 0, 3).eq(98).all() and pulled(kv, 1, 3).eq(98).all()


def test_slowing_a_worker_down_cannot_deadlock():
    on_workers(2, 0, run_far_ahead_in_opposite_orders)


UNEVEN_WORKER = """
import torch, paceline
kv, weights = paceline.kvstore.create("dist_async"), torch.zeros(1)
kv.set_optimizer(paceline.kvstore.optimizer("sgd", learning_rate=1))
kv.init(0, weights)
for _ in range(1 + 4 * kv.rank):
    kv.push(0, torch.ones(1))
kv.barrier()
kv.pull(0, out=weights)
print(weights.item())
"""


def test_the_launcher_lets_asynchronous_workers_take_different_numbers_of_steps(tmp_path):
    user = User(tmp_path)
    try:
        result = user.run("launch", "-n", 2, "python", "-c", UNEVEN_WORKER)
    finally:
        user.clean_up()
    assert (result.returncode, by_rank(result.stdout)) == (0, {0: ["-6.0"], 1: ["-6.0"]}), result.stderr


def push_from_cuda():
    kv, out = kvstore.create("dist_device_sync"), torch.empty(300, 701, device="cuda")
    kv.broadcast(0, torch.ones_like(out), out=out)
    kv.set_gradient_compression({"type": "2bit"})
    kv.pushpull(0, [out, out.cpu()], out=out, async_op=True).wait()
    return out.unique().tolist()


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_tensors_travel():
    assert on_ranks(1, push_from_cuda, gpu=True) == [[0.5]]
