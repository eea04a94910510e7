"""A training step with nothing in it but the host's work: real numbers of tensors and slices, and no arithmetic.

One process plays the last of eight hosts. Tensors, slices and DDP's buckets are all a thousandth of their real size.
Streams are `FakeCuda`'s. Paceline's collectives go to torch's fake process group, which only copies each share, and
DDP's return at once. The plan is told of evenly spaced gradients, and of a link that takes as long as forward and
backward together, or a twentieth of that.
"""

import math
from contextlib import nullcontext
from unittest import mock

import torch
import torch.distributed as dist
import torchvision
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import paceline
from paceline.exchange import topology
from paceline.exchange.layout import Layout
from paceline.exchange.reducer import Reduction
from tests.support.fake_cuda import FakeCuda
from tests.support.lone_host import play_the_last_host

SHRINK = 1024
WORLD_SIZE = 8
BACKWARD_SECONDS = 0.06
LOADS = {"deferred": 1.0, "fast link": 0.05}
ENGINES = ("alone", "ddp", *LOADS)
EXTRAS = {
    "accumulate": "run a further backward under no_sync",
    "scale": "use a GradScaler, as a loop in fp16 does",
    "log": "compute each gradient's norm, before any clipping",
    "clip": "call clip_grad_norm_",
    "early": "let paceline update weights during backward",
    "average": "update a moving average of the model",
}


def gpt2_medium():
    width, tokens = 1024, nn.Embedding(50257, 1024)

    def block():
        attention = nn.Sequential(nn.Linear(width, 3 * width), nn.Dropout(), nn.Linear(width, width), nn.Dropout())
        mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width), nn.Dropout())
        return nn.Sequential(nn.LayerNorm(width), attention, nn.LayerNorm(width), mlp)

    head = nn.Linear(width, 50257, bias=False)
    head.weight = tokens.weight
    return nn.Sequential(tokens, nn.Embedding(1024, width), *(block() for _ in range(24)), nn.LayerNorm(width), head)


MODELS = {
    "ResNet-50": (torchvision.models.resnet50, lambda weights: torch.optim.SGD(weights, 1e-6, 0.9, foreach=True)),
    "GPT-2 medium": (gpt2_medium, lambda weights: torch.optim.AdamW(weights, 1e-6, fused=True)),
}


class Skeleton(nn.Module):
    """A model's modules, with tiny tensors. Forward reads each of those with one operation."""

    def __init__(self, make_model):
        super().__init__()
        with torch.device("meta"):
            self.model = make_model()
        shrunk = {id(tensor): _shrink(tensor) for tensor in (*self.model.parameters(), *self.model.buffers())}
        self.reads = []
        for module in self.model.modules():
            for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                setattr(module, name, shrunk[id(tensor)])
                if tensor.is_floating_point():
                    self.reads.append((shrunk[id(tensor)], torch.ones_like(shrunk[id(tensor)])))

    def forward(self, _batch):
        total = 0
        for tensor, ones in self.reads:
            total = torch.dot(tensor, ones) + total
        return total


def _shrink(tensor):
    small = torch.ones(math.ceil(tensor.numel() / SHRINK), dtype=tensor.dtype)
    return nn.Parameter(small) if isinstance(tensor, nn.Parameter) else small


class _ForDDP(dist.ProcessGroup):
    """DDP needs a collective's tensors back, which torch's fake group does not give."""

    def allreduce(self, tensors, _options=None):
        future = torch.futures.Future()
        future.set_result(tensors)
        return torch._C._distributed_c10d._create_work_from_future(future)

    broadcast = allreduce

    def getBackendName(self):
        return "fake"


def join_fake_job():
    """For a process of its own. Returns the `FakeCuda`."""
    torch.set_num_threads(1)
    play_the_last_host(WORLD_SIZE)
    choose_slice_bytes, plan_next_step, measure = topology.choose_slice_bytes, Layout.plan_next_step, Reduction.measure
    cuda = FakeCuda().install()

    def shrunk_slice_bytes(hosts, model_bytes, **job):
        return choose_slice_bytes(hosts, model_bytes * SHRINK, **job) // SHRINK

    def plan_for_the_load(layout, timing, **options):
        if timing is not None:
            ready_seconds = [BACKWARD_SECONDS * priority / len(layout.priorities) for priority in layout.priorities]
            wire_seconds = cuda.load * 1.5 * BACKWARD_SECONDS
            timing = timing._replace(ready_seconds=ready_seconds, seconds_per_byte=wire_seconds / layout.sliced_bytes)
        plan_next_step(layout, timing, **options)

    def measure_no_tail(*arguments):
        return (timing := measure(*arguments)) and timing._replace(tail_seconds=0.0)

    for owner, name, stand_in in [
        (topology, "choose_slice_bytes", shrunk_slice_bytes),
        (Reduction, "measure", measure_no_tail),
        (Layout, "plan_next_step", plan_for_the_load),
    ]:
        mock.patch.object(owner, name, stand_in).start()
    return cuda


def make_step(cuda, model_name, engine, extras=()):
    """A function that takes one training step, with some of `EXTRAS`."""
    make_model, make_optimizer = MODELS[model_name]
    net = model = Skeleton(make_model)
    weights = list(model.parameters())
    optimizer = make_optimizer(weights)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn()) if "average" in extras else None
    if engine == "ddp":
        group = _ForDDP(WORLD_SIZE - 1, WORLD_SIZE)
        net = nn.parallel.DistributedDataParallel(
            model, process_group=group, bucket_cap_mb=25 / SHRINK, init_sync=False
        )
    elif engine != "alone":
        paceline.parallelize(model, optimizer, update_in_backward="early" in extras)
    scaler = torch.amp.GradScaler("cpu", enabled="scale" in extras)

    def step():
        cuda.load = LOADS.get(engine)
        if "accumulate" in extras:
            with getattr(net, "no_sync", nullcontext)():
                scaler.scale(net(None)).backward()
        loss = net(None)
        cuda.catch_up()
        scaler.scale(loss).backward()
        if "log" in extras or "clip" in extras:
            scaler.unscale_(optimizer)
        if "log" in extras:
            torch.stack([weight.grad.norm() for weight in weights])
        if "clip" in extras:
            nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        scaler.step(optimizer)
        scaler.update()
        if average is not None:
            average.update_parameters(model)
        optimizer.zero_grad()

    return step
