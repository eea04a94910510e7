"""Every read or write of a weight or a buffer right after `step()` acts on the updated value."""

import copy
import ctypes
import io
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.utils.dlpack import from_dlpack, to_dlpack

from paceline.engine import safety
from tests.engine.harness import STEPS, WIDTH, check, make_layers, make_mlp, train
from tests.support.ranks import on_ranks, outcomes_on_ranks


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=not isinstance(value, nn.Module))


def in_inference_mode(model):
    with torch.inference_mode():
        return model(torch.ones(1, WIDTH))


def in_a_forked_child(model):
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe()
    child = context.Process(target=lambda: sender.send(model[4].weight.tolist()))
    child.start()
    values = receiver.recv()
    child.join()
    return torch.tensor(values)


def copied(model):
    twin = copy.deepcopy(model)
    assert all(type(parameter) is nn.Parameter and not vars(parameter) for parameter in twin.parameters())
    return twin[4].weight


def on_another_thread(read, model):
    with ThreadPoolExecutor() as pool:
        return pool.submit(read, model).result()


READS = {
    "data": lambda model: model[4].weight.data,
    "item": lambda model: torch.tensor(model[4].weight[0, 0].item()),
    "numpy": lambda model: torch.from_numpy(model[4].weight.detach().numpy().copy()),
    "repr": lambda model: repr(model[4].bias)[:40],
    "keyword": lambda model: torch.add(torch.ones(WIDTH), other=model[4].bias),
    "foreach": lambda model: torch.stack(torch._foreach_norm(list(model.parameters()))),
    "vector": lambda model: nn.utils.parameters_to_vector(model.parameters()),
    "state_dict": lambda model: model.state_dict()["4.weight"],
    "save": lambda model: saved_and_loaded(model.state_dict())["4.weight"],
    "save a parameter": lambda model: saved_and_loaded(model[4].weight),
    "save the model": lambda model: saved_and_loaded(model)[4].weight,
    "pickle": lambda model: pickle.loads(pickle.dumps(model[4].weight)),
    "deepcopy": copied,
    "inference mode": in_inference_mode,
    "forked child": in_a_forked_child,
    "child forked by another thread": lambda model: on_another_thread(in_a_forked_child, model),
}


def read_on_one_rank(run, how):
    model, optimizer, net = run.start()
    for step in range(STEPS):
        run.step(net, optimizer)
        if step == 3:
            if run.rank == 0:
                run.see(READS[how](model))
            dist.barrier()


@pytest.mark.parametrize("how", READS)
def test_one_rank_alone_may_read(how):
    check(read_on_one_rank, how)


def assigned_as_data(tensor):
    other = torch.empty(0)
    other.data = tensor
    return other


scripted_double = torch.jit.CompilationUnit("def double(x):\n  return 2 * x\n").double

# Torch announces none of these to `__torch_function__`.
UNANNOUNCED_READS = [
    torch.tensor,
    lambda tensor: torch.as_tensor(tensor, dtype=torch.float64),
    lambda tensor: torch.asarray(tensor, copy=True, requires_grad=False),
    torch.Tensor,
    torch.zeros(1).new_tensor,
    lambda tensor: torch.no_grad()(torch.empty(0).set_)(tensor),
    assigned_as_data,
    lambda tensor: from_dlpack(to_dlpack(tensor)),
    vmap(torch.sum),
    grad(lambda tensor: tensor.square().sum()),
    nn.Parameter,
    scripted_double,
    lambda tensor: on_another_thread(torch.tensor, tensor),
]


def read_unannounced(run, what):
    model, optimizer, net = run.start()
    weight = model[4].weight
    for read in [None, None, *UNANNOUNCED_READS]:
        optimizer.zero_grad()
        run.backward(net)
        if read and what == "gradient":
            run.see(read(weight.grad))
        optimizer.step()
        if read and what != "gradient":
            run.see(read(weight if what == "weight" else optimizer.state[weight]["momentum_buffer"]))


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("what", ["weight", "gradient", "state"])
def test_reads_that_torch_does_not_announce(what):
    check(read_unannounced, what, note=...)


def take_gradients_of_each_example(run):
    model, optimizer, net = run.start()
    for _ in range(STEPS):
        run.step(net, optimizer)
        loss = grad(lambda weights, row: functional_call(model, weights, (row,)).square().mean())
        run.see(vmap(loss, (None, 0))(dict(model.named_parameters()), run.batch())["4.bias"])


def test_a_function_transform_over_all_weights():
    check(take_gradients_of_each_example, overlaps=None, note=...)


def ask_for_types(run):
    model, optimizer, net = run.start()
    for _ in range(STEPS):
        run.step(net, optimizer)
        for parameter in model.parameters():
            run.see(isinstance(parameter, nn.Parameter), torch.is_tensor(parameter.grad), isinstance(parameter, list))


def test_asking_for_a_weights_type_keeps_the_overlap():
    check(ask_for_types)


def evaluate_with_padding(run):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, dropout=0, batch_first=True)
    model, optimizer, net = run.start(nn.TransformerEncoder(layer, 1))
    padding = torch.tensor([[False, False, True], [False, True, True]])
    for step in range(4):
        run.step(net, optimizer, batch=run.batch(2, 3, WIDTH))
        if step == 3:
            with torch.no_grad():
                run.see(model.eval()(run.batch(2, 3, WIDTH), src_key_padding_mask=padding))


def test_a_transformer_evaluates_by_its_usual_kernels():
    check(evaluate_with_padding)


def write_after_step(run, how):
    model, optimizer, net = run.start()
    saved = copy.deepcopy(model.state_dict())
    for step in range(STEPS):
        run.step(net, optimizer)
        if step != 3:
            continue
        if how == "load_state_dict":
            model.load_state_dict(saved)
        elif how == "clamp":
            with torch.no_grad():
                model[4].weight.clamp_(-0.1, 0.1)
        elif how == "zero":
            nn.init.zeros_(model[4].weight)
        elif how == "assign data":
            model[4].weight.data = torch.ones(WIDTH, WIDTH) / WIDTH


@pytest.mark.parametrize("how", ["load_state_dict", "clamp", "zero", "assign data"])
def test_a_write_comes_after_the_update(how):
    check(write_after_step, how)


def at_address(address, length):
    return torch.frombuffer((ctypes.c_float * length).from_address(address), dtype=torch.float32)


def hold_an_alias(run, how, taken_in_step):
    model, optimizer, net = run.start()
    for step in range(STEPS + 2):
        run.step(net, optimizer)
        if step == taken_in_step:
            alias = {
                "data": lambda: model[4].weight.data,
                "view": lambda: model[4].weight[1:],
                "numpy": lambda: torch.from_numpy(model[4].weight.detach().numpy()),
                "state_dict": lambda: model.state_dict()["4.weight"][0],
                "momentum": lambda: optimizer.state[model[4].weight]["momentum_buffer"].view(-1),
                "address": lambda: at_address(model[4].weight.data_ptr(), WIDTH),
            }[how]()
        if step >= taken_in_step:
            run.see(alias.data)


@pytest.mark.parametrize("how", ["data", "view", "numpy", "state_dict", "momentum", "address"])
def test_an_alias_taken_earlier_is_current(how):
    check(hold_an_alias, how, 3, note="by another name")


def keep_the_last_checkpoint(run, use):
    model = make_mlp()
    model[4].weight = model[0].weight
    model, optimizer, net = run.start(model)
    for step in range(STEPS + 2):
        run.step(net, optimizer)
        if step == 0:
            checkpoint = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        elif step == 4 and use == "save":
            run.see(*saved_and_loaded(checkpoint)["model"].values())
        elif step == 4 and use == "write":
            checkpoint["model"]["4.weight"].mul_(0.5)
        elif step == 4:
            run.see(checkpoint["optimizer"]["state"][2]["momentum_buffer"], torch.tensor(checkpoint["model"]["2.bias"]))


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("use", ["read", "save", "write"])
def test_a_state_dict_that_is_kept_stays_current_and_keeps_the_overlap(use):
    check(keep_the_last_checkpoint, use)


def train_with_batch_norm(run, aliased):
    first, second, _ = make_layers()
    model, optimizer, net = run.start(nn.Sequential(first, nn.BatchNorm1d(WIDTH), second, nn.BatchNorm1d(WIDTH)))
    alias = model[3].running_var.data if aliased else model[3].running_var
    run.seen.append(statistics := [])
    for step in range(STEPS):
        run.step(net, optimizer)
        if step in (2, 4):
            statistics += [alias.tolist(), *(buffer.tolist() for buffer in model.buffers())]
            with torch.no_grad():
                statistics.append(model.eval()(torch.ones(2, WIDTH)).tolist())
            model.train()


def batch_norm_under_both(aliased):
    return [train(engine, train_with_batch_norm, (aliased,)).seen[0] for engine in ("ddp", "paceline")]


@pytest.mark.parametrize("aliased", [False, True])
def test_every_rank_has_rank_zeros_statistics_after_a_step(aliased):
    (under_ddp, _), (under_ddp_on_rank_one, _) = results = on_ranks(2, batch_norm_under_both, aliased)
    assert under_ddp != under_ddp_on_rank_one
    assert [ours for _, ours in results] == [under_ddp, under_ddp]


class GrowsABuffer(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.register_buffer("history", torch.zeros(1))
        self.register_buffer("flag", torch.tensor(True))

    def forward(self, x):
        output = super().forward(x + self.history.mean())
        self.history = torch.cat([self.history, x.mean().view(1)])
        return output


def grow_a_buffer(run):
    _, optimizer, net = run.start(GrowsABuffer())
    for _ in range(STEPS):
        run.step(net, optimizer)


def test_a_buffer_that_forward_replaces_and_reads():
    check(grow_a_buffer)


class Shifted(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.register_buffer("shift", torch.zeros(WIDTH))
        self.register_buffer("examples", torch.tensor(0))

    def forward(self, x):
        return super().forward(x + self.shift)


def write_buffers_after_step(run, how):
    model, optimizer, net = run.start(Shifted())
    for step in range(STEPS):
        run.step(net, optimizer)
        if how == "alike":
            model.shift += step
        elif how == "never read":
            model.examples += run.rank
        elif how == "apart":
            model.shift.data.add_(run.rank)
        elif how == "replaced on rank 0" and run.rank == 0:
            model.shift = torch.full((WIDTH,), step + 1.0)


@pytest.mark.parametrize("how", ["alike", "never read"])
def test_the_loop_may_write_buffers(how):
    check(write_buffers_after_step, how)


@pytest.mark.parametrize(("how", "writer"), [("apart", 1), ("replaced on rank 0", 0)])
def test_a_forward_that_reads_a_buffer_written_differently_is_an_error(how, writer):
    failures = outcomes_on_ranks(2, train, "paceline", write_buffers_after_step, (how,))
    assert "the loop wrote to shift after backward" in failures[writer].message


def read_weights_and_then_stop(run):
    model, optimizer, net = run.start()
    with mock.patch.object(safety, "warn_of_reader", wraps=safety.warn_of_reader) as probe:
        for _ in range(50):
            run.step(net, optimizer)
            run.see(*model.parameters())
    assert probe.call_count <= 18 * len(list(model.parameters()))
    for _ in range(20):
        run.step(net, optimizer)


def test_a_loop_that_keeps_reading_weights_is_probed_rarely_and_gets_the_overlap_once_it_stops():
    check(read_weights_and_then_stop, overlaps="some", note="reads weights or optimizer state after step()")


def transform_the_first_forward(run, how, writes):
    model, optimizer, net = run.start(Shifted())

    def with_shift(shift):
        return torch.func.functional_call(model, {"shift": shift}, torch.ones(WIDTH))

    for step in range(STEPS):
        run.step(net, optimizer)
        if writes:
            model.shift += step
        if how == "vmap":
            run.see(torch.func.vmap(model)(run.batch()))
        elif how == "grad":
            run.see(torch.func.grad(lambda batch: model(batch).sum())(run.batch()))
        elif how == "other buffers":
            run.see(torch.func.vmap(with_shift)(run.batch()))
        elif how == "inference":
            with torch.inference_mode():
                run.see(model(run.batch()))
        else:
            run.see(torch.jit.trace(model, run.batch(), check_trace=False).graph.str().count("aten::"))


@pytest.mark.parametrize("how", ["vmap", "grad", "other buffers", "inference", "trace"])
@pytest.mark.parametrize("writes", [False, True])
def test_the_first_forward_to_use_the_buffers_may_be_transformed(how, writes):
    check(transform_the_first_forward, how, writes, overlaps=None, note=...)


def write_apart_before_a_transform(run, how):
    model, optimizer, net = run.start(Shifted())
    for _ in range(STEPS):
        with torch.autograd.forward_ad.dual_level():
            run.step(vmap(net) if how == "vmap" else net, optimizer)
        model.shift += run.rank


@pytest.mark.parametrize("how", ["vmap", "forward mode"])
def test_a_transformed_forward_that_reads_a_buffer_written_differently_is_an_error(how):
    failures = outcomes_on_ranks(2, train, "paceline", write_apart_before_a_transform, (how,))
    assert "the loop wrote to shift after backward" in failures[1].message


def update_statistics_in_two_forwards(run, how):
    model, optimizer, net = run.start(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)))
    for _ in range(STEPS):
        if how == "trace":
            torch.jit.trace(model, run.batch(), check_trace=False)
        else:
            with torch.no_grad(), torch.autograd.forward_ad.dual_level():
                model(run.batch())
        run.step(net, optimizer)
        model[1].running_mean.norm()


@pytest.mark.parametrize("how", ["trace", "forward mode"])
def test_what_a_transformed_forward_writes_does_not_count_as_the_loops(how):
    check(update_statistics_in_two_forwards, how, overlaps=None, note=...)


def zero_through_a_kept_state_dict(run):
    model, optimizer, net = run.start()
    kept = model.state_dict()
    for step in range(STEPS):
        run.step(net, optimizer)
        if step == 3:
            kept["4.weight"].zero_()
            run.see(model[4].weight)


def test_zeroing_a_weight_by_another_name():
    check(zero_through_a_kept_state_dict)
