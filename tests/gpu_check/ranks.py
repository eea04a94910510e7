"""What the ranks of `parts.py` run. They share one GPU, or in a rehearsal take the CPU for one."""

import os
import time
import traceback
from contextlib import nullcontext
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
import torchvision
from torch import nn

import paceline
from paceline.comm import communicator, streams
from paceline.comm.executor import SerialExecutor
from paceline.engine.registry import engine_of
from paceline.exchange import selector
from tests.engine import harness
from tests.engine.harness import assert_same, plan_for_a_slow_link, train
from tests.engine.test_cuda import share_the_card_over_nccl, start_collectives_as_on_nccl

IS_REHEARSAL = "GPU_CHECK_REHEARSAL" in os.environ
LEAST_DEFERRED_SHARE = 0.15
_DELAY_CYCLES = 4_000_000  # about 2 ms, which is far longer than these loops' kernels


def join(ranks_per_host=1):
    rank = int(os.environ["RANK"])
    mock.patch.object(communicator, "identify_host", lambda: str(rank // ranks_per_host)).start()
    if IS_REHEARSAL:
        start_collectives_as_on_nccl()
    else:
        share_the_card_over_nccl()
    return paceline.init().device


def delay_every_stream():
    """A missing wait then changes the weights."""
    submit = SerialExecutor.submit

    def submit_late(executor, task, *arguments):
        def late():
            if executor._stream is not None and not IS_REHEARSAL:
                torch.cuda._sleep(_DELAY_CYCLES)
            task()

        return submit(executor, late, *arguments)

    mock.patch.object(SerialExecutor, "submit", submit_late).start()


def compare_with_ddp(loops, ranks_per_host):
    """For each loop, the share of its updates that were deferred, this rank's weights, and any failure."""
    join(ranks_per_host)
    plan_for_a_slow_link()
    delay_every_stream()
    results = {}
    for name, ((loop, *args), options) in loops.items():
        options = dict(options)
        engine, failure = options.pop("engine", "paceline"), None
        harness.TINY_SLICE_BYTES = 2**16 if "factors" in options else 512
        expected, found = (train(each, loop, args, options, held=False) for each in ("ddp", engine))
        try:
            assert_same(found, expected, **{"rtol": 0.05, "atol": 0.02} if "compression" in options else {})
            assert found.deferred_share > LEAST_DEFERRED_SHARE, "the overlap is off"
        except AssertionError:
            failure = traceback.format_exc(limit=0)
        results[name] = found.deferred_share, found.weights, failure
    return results


def measure_communicators():
    """The GPU's free memory falls by what both ranks take. A second model should take over the first one's."""
    device, taken = join(), []
    dist.all_reduce(torch.zeros(1, device=device))
    for _ in range(2):
        before = _free_megabytes(device)
        model = nn.Linear(8, 8).to(device)
        paceline.parallelize(model, torch.optim.SGD(model.parameters()))
        paceline.synchronize()
        taken.append(before - _free_megabytes(device))
        engine_of(model).close()
    return dict(zip(("first model", "next model"), taken, strict=True))


def _free_megabytes(device):
    """Counting what torch's caches on both ranks hold."""
    dist.all_reduce(torch.zeros(1, device="cpu"))
    return 0 if IS_REHEARSAL else round((torch.cuda.mem_get_info(device)[0] + 2 * torch.cuda.memory_reserved()) / 1e6)


def _make_resnet(device):
    model = torchvision.models.resnet18() if IS_REHEARSAL else torchvision.models.resnet50()
    images = torch.randn((2, 3, 32, 32) if IS_REHEARSAL else (64, 3, 224, 224), device=device)
    return model.to(device), torch.optim.SGD(model.parameters(), 1e-4, 0.9), images


def _make_transformer(device):
    """GPT-2 medium's blocks."""
    width, depth, tokens = (64, 2, (2, 8)) if IS_REHEARSAL else (1024, 24, (4, 512))
    with device:
        block = partial(nn.TransformerEncoderLayer, width, 16, 4 * width, batch_first=True, norm_first=True)
        model = nn.Sequential(*(block() for _ in range(depth)))
        return model, torch.optim.AdamW(model.parameters(), 1e-5, fused=True), torch.randn(*tokens, width)


def time_steps(facts):
    """One rank's milliseconds a step. Its collectives send nothing, so any difference from DDP is the engine's own."""
    device = join()
    for name, make in ("ResNet-50", _make_resnet), ("transformer", _make_transformer):
        for engine in "ddp", "paceline", "deferred":
            model, optimizer, batch = make(device)
            net = nn.parallel.DistributedDataParallel(model) if engine == "ddp" else model
            with harness.planning_for(slowdown=1.5) if engine == "deferred" else nullcontext():
                if engine != "ddp":
                    paceline.parallelize(model, optimizer)
                for extra in "plain", "item", "clip":
                    step = partial(_take_step, net, optimizer, batch, extra)
                    facts.setdefault(name, {}).setdefault(extra, {})[engine] = _time(step, device)


def _take_step(net, optimizer, batch, extra):
    with torch.autocast("cuda", torch.bfloat16, enabled=batch.is_cuda):
        loss = net(batch).float().square().mean()
    loss.backward()
    if extra == "clip":
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if extra == "item":
        loss.item()


def _time(step, device):
    seconds = []
    for count in (2, 1) if IS_REHEARSAL else (10, 16):  # The first run warms up.
        start = time.perf_counter()
        for _ in range(count):
            step()
        paceline.synchronize()
        streams.wait_for_current_stream(device)
        seconds.append((time.perf_counter() - start) / count)
    return round(1000 * seconds[-1], 2)


def time_the_wire():
    """What the plan measures for 32 MB of gradients, beside `auto`'s probe and a plain all-reduce of them."""
    device = join()
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(8))).to(device)
    model, optimizer = paceline.parallelize(model, torch.optim.SGD(model.parameters(), 1e-3))
    for _ in range(8):
        _take_step(model, optimizer, torch.randn(8, 1024, device=device), "item")
        paceline.synchronize()
    engine = engine_of(model)
    values = nn.utils.parameters_to_vector(model.parameters()).detach()
    plain = _time(lambda: dist.all_reduce(values), device)
    probed = values.nbytes / selector.measure_link(engine.settled_selector().context)
    planned = engine.sync._reducer.layout.wire_seconds
    return {"plan": round(1000 * planned, 2), "probe": round(1000 * probed, 2), "all_reduce": plain}
