"""A compiled model gets DDP's numbers and keeps the overlap, and the guard never makes it compile again."""

from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from torch import nn

import paceline
from paceline.engine import guard
from paceline.errors import PacelineError
from paceline.exchange import topology
from tests.engine.harness import STEPS, WIDTH, check, hold_slices_back, make_layers, make_sgd, train
from tests.support import needs
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.slow


def train_compiled(run, what):
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("inductor" if what == "with inductor" else "aot_eager")(graph, inputs)

    first, second, third = make_layers()
    model = nn.Sequential(first, nn.BatchNorm1d(WIDTH), nn.Sequential(second, nn.Tanh()), third)
    model = Residual(model)  # Around DDP, torch compiles nothing of a model that has only its own classes.
    if what == "before parallelize":
        model = torch.compile(model, backend=backend)
    elif what == "one layer":
        model.inner[2] = torch.compile(model.inner[2], backend=backend)
    _, optimizer, net = run.start(model)
    for step in range(STEPS + 1):
        if (what, step) in [("after parallelize", 0), ("with inductor", 0), ("in mid-run", 3)]:
            net = torch.compile(net, backend=backend, fullgraph=run.engine == "paceline")
        run.step(net, optimizer)
    assert len(graphs) == 1 or run.engine == "ddp"
    for _ in range(2):
        run.step(net.train(), optimizer)
        with torch.no_grad():
            run.see(net.eval()(run.batch()))


@pytest.mark.parametrize("what", ["before parallelize", "after parallelize", "one layer", "in mid-run"])
def test_compiled_once_with_ddps_numbers(what):
    check(train_compiled, what)


@pytest.mark.parametrize("what", ["before parallelize", "after parallelize"])
def test_compiled_inside_or_around_the_wrapper(what):
    check(train_compiled, what, engine="wrapper")


@pytest.mark.timeout(420)  # With an empty cache, Inductor runs the C++ compiler for minutes on a busy machine.
def test_the_default_compiler():
    needs.programs("g++")
    check(train_compiled, "with inductor", job={"seconds": 400})


def compile_the_whole_step(run):
    _, optimizer, net = run.start()

    def step(batch):
        optimizer.zero_grad()
        net(batch).square().mean().backward()
        nn.utils.clip_grad_norm_(net.parameters(), 0.05)
        optimizer.step()

    if run.engine == "paceline":
        step = torch.compile(step, backend="aot_eager")
    for _ in range(STEPS):
        step(run.batch())


def test_a_compiled_training_step():
    check(compile_the_whole_step, overlaps=None, note=...)


def trace_the_backward(run):
    _, optimizer, net = run.start()
    torch._dynamo.config.trace_autograd_ops = True

    def forward_and_backward(batch):
        net(batch).square().mean().backward()

    if run.engine == "paceline":
        forward_and_backward = torch.compile(forward_and_backward, backend="aot_eager")
    for _ in range(STEPS):
        optimizer.zero_grad()
        forward_and_backward(run.batch())
        optimizer.step()


@pytest.mark.skipif(not hasattr(torch._dynamo.config, "trace_autograd_ops"), reason="needs a later torch")
def test_gradients_are_averaged_where_dynamo_would_trace_the_backward():
    check(trace_the_backward, overlaps=None, note=...)


def use_compiled_autograd(run):
    torch._dynamo.config.compiled_autograd = True
    with pytest.raises(PacelineError, match="compiled_autograd = False"):
        compile_the_whole_step(run)


def test_compiled_autograd_is_refused():
    on_ranks(2, train, "paceline", use_compiled_autograd)


class Rebinding(nn.Linear):
    def forward(self, batch):
        self.mean = batch.mean()
        return super().forward(batch)


def rebind_a_buffer_in_one_graph(run):
    model = Rebinding(WIDTH, WIDTH)
    model.register_buffer("mean", torch.zeros(()))
    _, optimizer, net = run.start(model)
    net = torch.compile(net, backend="aot_eager", fullgraph=run.engine == "paceline")
    for _ in range(STEPS):
        run.step(net, optimizer)


def test_rebinding_a_buffer_breaks_no_graph():
    check(rebind_a_buffer_in_one_graph, overlaps=None, note=...)


def compile_equal_blocks(run, as_function):
    torch.compiler.reset()
    graphs = []
    blocks = [nn.Sequential(layer, nn.Tanh()) for layer in make_layers(6)]
    options = {"backend": lambda graph, _: graphs.append(graph) or graph, "fullgraph": True}
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), *map(Residual, blocks))
    for block in model[1:]:
        if as_function:
            block.forward = torch.compile(block.forward, **options)
        else:
            block.compile(**options)
    _, optimizer, net = run.start(model)
    for _ in range(STEPS):
        run.step(net, optimizer)
    assert len(graphs) == 1


class Residual(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return x + self.inner(x)


@pytest.mark.parametrize("as_function", [False, True])
def test_equal_blocks_go_on_sharing_one_compilation(as_function):
    check(compile_equal_blocks, as_function)


def list_guards_as_graphs_run():
    model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(4)))
    graphs, guarded = [], []

    def backend(graph, inputs):
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        graphs.append(graph)

        def run(*arguments):
            outputs = compiled(*arguments)
            guarded.append([guard.is_guarded(layer.weight) for layer in model])
            return outputs

        return run

    with ExitStack() as patches:
        hold_slices_back(patches)
        patches.enter_context(mock.patch.object(topology, "choose_slice_bytes", lambda *_, **__: 2**22))
        model, optimizer = paceline.parallelize(model, make_sgd(model))
        compiled = torch.compile(model, backend=backend, fullgraph=True)
        for _ in range(4):
            optimizer.zero_grad()
            compiled(torch.ones(1, 1024)).mean().backward()
            optimizer.step()
        paceline.synchronize()
    return len(graphs), guarded[-4:]


def test_a_large_graph_is_split_and_each_part_waits_only_for_its_own_weights():
    still_guarded = [[layer > graph for layer in range(4)] for graph in range(4)]
    assert on_ranks(2, list_guards_as_graphs_run) == [(4, still_guarded)] * 2
