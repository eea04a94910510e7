import math
import pickle

import pytest
import torch

from paceline import kvstore
from paceline.errors import InputError
from paceline.kvstore.remote import SLICE_BYTES, Placement
from paceline.schedules import MultiFactorScheduler
from tests.kvstore import checks
from tests.kvstore.checks import noise, pulled
from tests.support import needs


@pytest.mark.parametrize(("name", "cases"), [("local", 10), ("device", 12), ("nccl", 12)])
def test_results_are_mxnets(name, cases):
    assert len(checks.replay_mxnet(name, needs.shared("fixtures/mxnet/kvstore_cases.json"))) == cases


@pytest.mark.parametrize(
    "check",
    [
        checks.sums_are_those_of_one_process,
        checks.replies_never_overwrite_unsent_values,
        checks.every_dtype_is_summed,
        checks.row_sparse_pull_returns_only_those_rows,
        checks.a_change_on_any_worker_reaches_the_servers,
        checks.bad_arguments_raise_and_change_nothing,
        checks.a_counter_gives_each_number_once,
    ],
)
def test_checks_for_every_store(check):
    check("device")


def one_weight(optimizer, dtype=torch.float32):
    kv = kvstore.create("device")
    kv.set_optimizer(optimizer)
    kv.init(["weight", "bias"], [torch.ones(1, dtype=dtype), torch.ones(1, dtype=dtype)])
    return kv


def test_multipliers_apply_to_their_key_alone(caplog):
    optimizer = kvstore.optimizer("SGD", learning_rate=0.25, wd=0.5)
    optimizer.set_lr_mult({"bias": 2, "bais": 3})
    optimizer.set_wd_mult({"bias": 0})
    values = [torch.ones(1), torch.ones(1)]
    one_weight(optimizer).pushpull(["weight", "bias"], values)
    assert values == [1 - 0.25 * 1.5, 1 - 0.5]
    assert "'bais'" in caplog.text


def test_a_learning_rate_is_the_schedules_base_and_counting_can_begin_late():
    schedule = MultiFactorScheduler([10], factor=0.5)
    optimizer = kvstore.optimizer("sgd", learning_rate=0.5, lr_scheduler=schedule, begin_num_update=9)
    kv = one_weight(optimizer)
    for expected in (0.5, 0.25):
        kv.push("weight", torch.ones(1))
        assert pulled(kv, "weight", 1) == optimizer.learning_rate == expected


def test_updates_too_small_for_16_bits_add_up():
    kv = one_weight(kvstore.optimizer("sgd", learning_rate=2**-12), torch.bfloat16)
    for _ in range(64):
        kv.push("weight", torch.ones(1, dtype=torch.bfloat16))
    assert pulled(kv, "weight", 1, dtype=torch.bfloat16) == 1 - 2**-6


def test_mxnet_2bit_passes_on_nan_and_keeps_a_residual_that_can_be_saved():
    stores = [kvstore.create("device") for _ in range(3)]
    for kv in stores:
        kv.set_gradient_compression({"type": "2bit", "threshold": "0.5"})
        kv.init(0, torch.zeros(3))
    stores[0].push(0, torch.tensor([math.nan, -math.inf, 0.25]))
    assert pulled(stores[0], 0, 3).isnan().tolist() == [True, True, False]
    stores[1].load_rank_state_dict(stores[0].rank_state_dict(), same_workers=True)
    stores[2].load_rank_state_dict(stores[0].rank_state_dict(), same_workers=False)
    for kv, last in zip(stores, (0.5, 0.5, 0), strict=True):
        kv.push(0, torch.tensor([1, 0, 0.25]))
        assert pulled(kv, 0, 3).tolist() == [0.5, 0, last]


def test_state_that_does_not_fit_is_refused(tmp_path):
    kv, path = checks.training_store("local", "adam"), tmp_path / "states"
    kv.save_optimizer_states(path)
    (tmp_path / "cut").write_bytes(path.read_bytes()[:-9])
    (tmp_path / "mxnet").write_bytes(pickle.dumps({0: None}))
    for call, message in [
        (lambda: checks.training_store("local", "sgd").load_optimizer_states(path), "'adam', but the store has 'sgd'"),
        (lambda: one_weight(kvstore.optimizer("adam")).load_optimizer_states(path), r"'weight' needs shape \(1,\)"),
        (lambda: kv.load_optimizer_states(tmp_path / "cut"), "damaged"),
        (lambda: kv.load_optimizer_states(tmp_path / "mxnet"), "pickles"),
        (lambda: kv.load_optimizer_states(tmp_path / "absent"), "cannot read"),
        (lambda: kv.save_optimizer_states(tmp_path), "cannot be written: Is a directory"),
        (lambda: kv.load_state_dict(kv.state_dict() | {"version": 2}), "version 2"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kvstore.create("dsit_sync"), "but got 'dsit_sync'"),
        (lambda: kvstore.create("dist_sync", max_staleness=3), "only to dist_async"),
        (lambda: kvstore.create("dist_async", max_staleness=-1), "but got -1"),
        (lambda: kvstore.create("local").set_gradient_compression({"type": "2bit"}), "'local' store cannot"),
        (lambda: kvstore.create("device").set_gradient_compression({"type": "1bit"}), "'1bit'"),
        (
            lambda: kvstore.create("device").set_gradient_compression({"type": "2bit", "threshold": 0}),
            "finite positive number",
        ),
        (lambda: kvstore.optimizer("rmsprop"), "but got 'rmsprop'"),
        (lambda: kvstore.optimizer("adam", momentum=0.9), "adam has no setting 'momentum'"),
        (lambda: kvstore.optimizer("adam", beta1=1), "beta1"),
        (lambda: kvstore.optimizer("sgd", lr_scheduler=lambda update: 0.1), "do not run user code"),
        (lambda: kvstore.optimizer("sgd", lr_scheduler=MultiFactorScheduler([1])).set_learning_rate(1), "schedule"),
        (lambda: kvstore.register(dict), "subclass of KVStoreBase"),
    ],
)
def test_bad_settings_raise(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_another_back_end_is_made_by_name(monkeypatch):
    monkeypatch.setitem(kvstore.registered, "doubling", None)  # so that it is removed afterwards

    @kvstore.register
    class Doubling(kvstore.KVStoreBase):
        def pushpull(self, key, value, out=None, priority=0):
            value.mul_(2)

    kv, value = kvstore.create("Doubling"), torch.ones(1)
    kv.pushpull(0, value)
    assert (kv.type, value) == ("doubling", 2)
    assert not kv.is_capable("optimizer") and kvstore.create().is_capable("optimizer")


@pytest.mark.parametrize("servers", [1, 3, 7])
def test_slices_cover_each_value_once_and_servers_hold_equal_shares(servers):
    placement, held = Placement(servers), [0] * servers
    for shape in [(), (0, 4), (64, 3, 7, 7), (1000, 2048), (3, 200_001), *[(256,)] * 50, (2_000_003,)]:
        slices = placement.place(shape, 4)
        assert [0] + [span.stop for span in slices] == [span.start for span in slices] + [math.prod(shape)]
        for span in slices:
            assert 4 * (span.stop - span.start) <= SLICE_BYTES
            held[span.server] += 4 * (span.stop - span.start)
    assert max(held) - min(held) <= SLICE_BYTES


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_tensors_give_the_results_of_cpu_ones():
    results = []
    for device in ("cpu", "cuda"):
        kv, out = kvstore.create("device"), torch.empty(50, 9, device=device)
        kv.set_optimizer(kvstore.optimizer("adam"))
        kv.set_gradient_compression({"type": "2bit"})
        kv.init(0, noise(0, 50, 9).to(device))
        kv.push(0, [noise(1, 50, 9).to(device), noise(2, 50, 9)])
        kv.row_sparse_pull(0, out=out, row_ids=torch.tensor([3, 7], device=device))
        results.append(out.cpu())
    torch.testing.assert_close(*results)
