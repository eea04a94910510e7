"""`paceline.DistributedDataParallel` does what torch's class does, in the same script."""

import copy
import gc
import io
import sys
import weakref
from contextlib import nullcontext
from functools import partial
from types import ModuleType

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import paceline
from paceline.engine.registry import engine_of
from tests.engine import harness
from tests.engine.harness import STEPS, WIDTH, assert_same, make_mlp, make_sgd, train
from tests.engine.test_averaging import keep_an_average
from tests.engine.test_clipping import clip, scale_the_loss
from tests.engine.test_gradients import accumulate, train_plainly
from tests.engine.test_models import follow_route
from tests.engine.test_optimizers import train_a_gan, use_a_second_optimizer, use_hooks_and_a_closure, use_lbfgs
from tests.support.ranks import on_ranks, outcomes_on_ranks

pytestmark = pytest.mark.slow
check = partial(harness.check, engine="wrapper")


@pytest.mark.parametrize(
    "loop",
    [
        (train_plainly,),
        (accumulate, True),
        (clip, "norm"),
        (scale_the_loss, True, True, True),
        (keep_an_average, "torchvision"),
        (follow_route, "different on every rank", True),
        (use_hooks_and_a_closure,),
        (use_a_second_optimizer,),
        (train_a_gan,),
    ],
    ids=lambda loop: loop[0].__name__,
)
def test_the_loops_of_parallelize_keep_the_overlap(loop):
    check(*loop)


@pytest.mark.parametrize("options", [{"max_grad_norm": 0.05}, {"update_in_backward": True}, {"factors": True}], ids=str)
def test_the_options_of_parallelize(options):
    check(train_plainly, **options)


def test_a_loop_that_clips_is_observed_before_any_update_in_backward():
    check(clip, "norm", update_in_backward=True, note="update_in_backward is off")


def test_verification():
    check(clip, "norm", job={"env": {"PACELINE_VERIFY": "3"}}, note="verified 3 steps")


def test_an_optimizer_that_needs_all_gradients():
    check(use_lbfgs, overlaps=False, note="LBFGS is not known")


def shard_the_optimizer(run):
    net = run.wrap(model := make_mlp())
    optimizer = ZeroRedundancyOptimizer(net.parameters(), optim.Adam, lr=0.01)
    for _ in range(STEPS):
        run.step(net, optimizer)
    run.see(*model.parameters())


def test_an_optimizer_that_steps_another():
    check(shard_the_optimizer, overlaps=False, note="ZeroRedundancyOptimizer is not known")


def change_optimizers(run):
    net = run.wrap(model := make_mlp())
    earlier = []
    for kind in (optim.Adam, optim.AdamW):
        optimizer = kind(net.parameters(), 0.01)
        scheduler = optim.lr_scheduler.StepLR(optimizer, 2)
        take_step = optimizer.step  # as Accelerate does under a GradScaler
        for _ in range(STEPS):
            optimizer.zero_grad()
            run.backward(net)
            take_step()
            scheduler.step()
        earlier.append(weakref.ref(optimizer))
    gc.collect()
    run.see(*model.parameters(), earlier[0]() is None)


def test_optimizers_that_are_made_later_and_dropped():
    check(change_optimizers)


def share_an_optimizer(run):
    encoder, decoder, scale = run.wrap(make_mlp()), run.wrap(make_mlp()), nn.Parameter(torch.ones(()))
    optimizer = optim.Adam([*encoder.parameters(), *decoder.parameters(), scale], 0.01)
    for _ in range(STEPS):
        optimizer.zero_grad()
        run.backward(lambda batch: decoder(encoder(batch)) * scale)
        run.see(nn.utils.clip_grad_norm_([*encoder.parameters(), *decoder.parameters()], 0.05))
        optimizer.step()
    run.see(*optimizer.param_groups[0]["params"])


def test_one_optimizer_for_two_wrappers_and_a_parameter_that_stays_local():
    check(share_an_optimizer)


def decide_by_forward(run, how):
    model, optimizer, net = run.start()
    for step in range(STEPS):
        optimizer.zero_grad()
        if how == "flag":
            net.require_backward_grad_sync = False
            run.backward(net)
            net.require_backward_grad_sync = True
        elif how == "forward within no_sync":
            with net.no_sync():
                loss = net(run.batch()).sum()
            loss.backward()
        elif how == "module" or run.rank == 0:
            run.backward(net.module)
        run.see(model[0].weight.grad)
        if how == "as Lightning does":
            loss = net.module(run.batch()).sum()
            net.reducer._rebuild_buckets()
            net.reducer.prepare_for_backward([])
        else:
            loss = net(run.batch()).sum()
        with net.no_sync() if step % 2 else nullcontext():
            loss.backward()
        optimizer.step()


@pytest.mark.parametrize("how", ["flag", "forward within no_sync", "module", "module on one rank", "as Lightning does"])
def test_a_backward_is_averaged_only_after_a_synchronised_forward(how):
    check(decide_by_forward, how)


def use_buffers(run, how):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, WIDTH))
    model[1].running_mean.normal_()
    net = run.wrap(model, broadcast_buffers=how != "off")
    optimizer = make_sgd(net)
    for step in range(STEPS):
        if how == "accumulate":
            with net.no_sync():
                run.backward(net)
        run.step(net, optimizer)
        run.see(*model.buffers())
        if how == "written on rank 0" and run.rank == 0:
            model[1].running_var.mul_(2)
        elif how == "switched off" and step == 2:
            net.broadcast_buffers = False
        elif how == "evaluate" and step % 3 == 2:
            with torch.no_grad():
                run.see(net.eval()(run.batch()), net(run.batch()))
            net.train()


@pytest.mark.parametrize("how", ["plainly", "off", "switched off", "accumulate", "written on rank 0", "evaluate"])
def test_buffers_are_rank_0s_only_from_the_next_forward(how):
    check(use_buffers, how)


class Recomputing(nn.Sequential):
    def forward(self, x):
        return self[4](checkpoint(self[2], self[0](x), use_reentrant=True))


def pass_arguments(run, arguments):
    model = Recomputing(*make_mlp()) if arguments.get("static_graph") else make_mlp()
    if "init_sync" in arguments:
        torch.manual_seed(0)
        model = make_mlp()
    net = run.wrap(model, **arguments)
    optimizer = make_sgd(net)
    for _ in range(STEPS):
        run.step(net, optimizer)
    run.see(isinstance(net, DistributedDataParallel), list(net.state_dict()), *model.parameters())


@pytest.mark.parametrize(
    "arguments",
    [{"gradient_as_bucket_view": True, "bucket_cap_mb": 1}, {"static_graph": True}, {"init_sync": False}],
    ids=str,
)
def test_torchs_arguments(arguments):
    check(pass_arguments, arguments, note="reentrant" if "static_graph" in arguments else None)


def train_in_groups(run):
    groups = [dist.new_group(ranks) for ranks in ([0, 2], [1, 2])]
    for group in groups:
        if dist.get_rank(group) >= 0:
            model = nn.Sequential(make_mlp(), nn.BatchNorm1d(WIDTH))
            net = run.wrap(model, process_group=group)
            optimizer = make_sgd(net)
            for _ in range(STEPS):
                run.step(net, optimizer)
            run.see(*model.state_dict().values())


def test_process_groups_of_some_ranks():
    check(train_in_groups, world_size=3, job={"env": {"PACELINE_VERIFY": "2"}}, note=...)


def train_a_copy(run, how):
    _, optimizer, net = run.start(nn.Sequential(make_mlp(), nn.Tanh()))
    for _ in range(2):
        run.step(net, optimizer)
    if run.rank == 0:
        run.see(copy.deepcopy(net)(torch.ones(WIDTH)))
    torch.save(net, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False).train(how == "train")
    optimizer = make_sgd(loaded)
    for _ in range(2 * STEPS):
        run.step(loaded, optimizer)
    run.see(*loaded.parameters())


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_a_pickled_wrapper_trains_on_an_engine_of_its_own(mode):
    check(train_a_copy, mode)


def do_what_ddp_allows(run, how):
    model = nn.Sequential(make_mlp(), nn.BatchNorm1d(WIDTH))
    model[0].register_parameter("frozen", nn.Parameter(torch.ones(2), requires_grad=False))
    _, optimizer, net = run.start(model)
    if how == "evaluate first":
        with torch.inference_mode():
            run.see(net.eval()(run.batch()))
        net.train()
    elif how == "make the state on one rank" and run.rank == 0:
        get_state_dict(net, optim.Adam(net.parameters()))
    for step in range(STEPS):
        run.step(net, optimizer)
        if step == 2 and how == "convert what is frozen":
            model[0].frozen.data = model[0].frozen.data.half()
        elif step == 2 and how == "attach a frozen network on one rank" and run.rank == 0:
            model[1].probe = nn.Linear(1, 1).requires_grad_(False)
    run.see(*model[0].parameters())
    run.models.clear()


@pytest.mark.parametrize(
    "how",
    ["evaluate first", "make the state on one rank", "convert what is frozen", "attach a frozen network on one rank"],
)
def test_what_ddp_allows(how):
    check(do_what_ddp_allows, how)


def add_a_parameter_unannounced(run):
    model, optimizer, net = run.start()
    run.step(net, optimizer)
    model[0]._parameters["extra"] = nn.Parameter(torch.ones(1))
    run.step(net, optimizer)
    optimizer.zero_grad()
    run.backward(model)
    run.see(model[0].bias.grad)


def test_a_backward_that_finds_a_new_parameter_is_the_only_one_averaged():
    check(add_a_parameter_unannounced, overlaps=None)


def ask_for_torchs_reducer(run, how):
    model = nn.Sequential(nn.Embedding(9, WIDTH, sparse=how == "sparse gradients"), make_mlp())
    net = run.wrap(model)
    optimizer = optim.SGD(net.parameters(), 0.1)

    def take_steps(count):
        for _ in range(count):
            run.step(net, optimizer, batch=run.batch().abs().long())

    take_steps(3)
    if how == "a communication hook":
        net.register_comm_hook(None, default_hooks.fp16_compress_hook)
    with net.join(enable=how == "join()"):
        take_steps(2 + run.rank * (how == "join()"))
    run.see(*model.parameters())


@pytest.mark.parametrize("how", ["sparse gradients", "a communication hook", "join()"])
def test_what_the_engine_cannot_do_is_left_to_torch(how):
    check(ask_for_torchs_reducer, how, overlaps=None, note=how)


def test_a_disabled_join_keeps_the_engine():
    check(ask_for_torchs_reducer, "")


def wrap_twice(run, how):
    shared = make_mlp()
    models = [shared, shared] if how == "again" else [nn.Sequential(shared, nn.Linear(WIDTH, WIDTH)) for _ in range(2)]
    nets = [run.wrap(model) for model in models]
    optimizers = [optim.SGD(net.parameters(), 0.1) for net in nets]
    for step in range(STEPS):
        which = 1 if how == "again" else step % 2
        run.step(nets[which], optimizers[which])
    run.see(*nets[0].parameters(), *nets[1].parameters())


def test_wrappers_that_share_parameters():
    check(wrap_twice, "again")
    check(wrap_twice, "in part", overlaps=False, note=...)


def nest_wrappers(run):
    inner = run.wrap(make_mlp())
    outer = run.wrap(inner, static_graph=True)
    optimizer = make_sgd(inner)
    for net in [inner, outer] * STEPS:
        run.step(net, optimizer)
    run.see(*inner.parameters())


def test_a_static_graph_around_another_wrapper():
    check(nest_wrappers, overlaps=False, note=...)


def clip_without_the_engine():
    paceline.init()
    paceline.DistributedDataParallel(nn.Embedding(3, 3, sparse=True), max_grad_norm=1.0)


def test_clipping_is_never_dropped_silently():
    (failure,) = outcomes_on_ranks(1, clip_without_the_engine)
    assert "max_grad_norm needs paceline's engine" in failure.message


def replace_after_imports():
    torchs = DistributedDataParallel.__mro__[0:1]
    expected = train("ddp", train_plainly, held=False)
    framework = sys.modules["framework"] = ModuleType("framework")
    framework.DDP = torchs[0]
    derived = type("Derived", torchs, {})
    earlier = DistributedDataParallel(make_mlp())
    paceline.replace_ddp(compression="int8")
    ours = paceline.DistributedDataParallel
    assert framework.DDP is nn.parallel.DistributedDataParallel is DistributedDataParallel is ours
    nets = [derived(make_mlp()), ours(make_mlp(), compression="bf16")]
    assert all(isinstance(net, ours) and isinstance(net, torchs) for net in [*nets, earlier])
    chosen = [engine_of(net.module).options.compression for net in nets]
    paceline.replace_ddp()
    return chosen, expected, train("ddp", train_plainly)


def test_replace_ddp_reaches_names_and_subclasses_that_exist_already():
    for chosen, expected, found in on_ranks(2, replace_after_imports):
        assert chosen == ["int8", "bf16"]
        assert_same(found, expected)


def drop_a_wrapper():
    paceline.init()
    net = paceline.DistributedDataParallel(model := make_mlp())
    optimizer = make_sgd(model)
    for _ in range(3):
        net(torch.ones(WIDTH)).sum().backward()
        optimizer.step()
    engine = weakref.ref(engine_of(model))
    del net
    gc.collect()
    optimizer.zero_grad()
    (model(torch.ones(WIDTH)).sum() * dist.get_rank()).backward()
    optimizer.step()
    dist.barrier()
    return engine() is None, bool(model[4].bias.grad.any())


def test_the_engine_ends_with_its_wrapper():
    assert on_ranks(2, drop_a_wrapper) == [(True, False), (True, True)]
