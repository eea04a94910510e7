"""The program of a benchmark's workers. It times every model under every engine, and rank 0 prints the results.

A model is one of torchvision's classifiers on synthetic images, or a replay of it. A replay has a network's parameters
and timing but not its computation, so that a few cores can emulate several GPUs. Each layer sleeps for its share of the
FLOPs, as a host waits for its GPU. Gradients, updates and codecs are real.
"""

import ctypes
import difflib
import gc
import os
import re
import sys
import time
from contextlib import suppress
from functools import cached_property
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torchvision
from PIL import Image
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, AdamW, Optimizer
from torch.utils.flop_counter import FlopCounterMode
from torchvision.transforms.functional import pil_to_tensor

import paceline
from paceline import telemetry
from paceline.bench.results import this_machine
from paceline.bench.suite import SOLO, Engine, Model
from paceline.bench.trials import TRIAL_PREFIX, Trial, TrialPlan
from paceline.comm.communicator import identify_host
from paceline.data.shapes import draw_shapes
from paceline.errors import InputError
from paceline.recording.recorder import count_sent_bytes
from paceline.runtime import process
from paceline.runtime.collectives import gather_json
from paceline.runtime.job import Job

_TRAINING_IMAGES, _TEST_IMAGES = 1024, 256
_WITH_AUXILIARY_HEADS = ("googlenet", "inception_v3")
_FORWARD_SHARE = 1 / 3  # Backward takes twice the FLOPs of forward.

_TIMING_LR, _ACCURACY_LR = 1e-4, 0.02  # The first is small enough to avoid NaN, which changes the speed.
_ADAMW_LR_SHARE = 1 / 20
_POWERSGD_RANK = 4
_ONE_BUCKET_MB = 2**20


class BenchModel:
    def __init__(self, name: str, model: Model, job: Job) -> None:
        self.model, self.job = model, job
        self._network = _network_name(name, model)
        with torch.device("meta"):
            meta_network = _build(self._network)
        self.gradient_bytes = sum(parameter.nbytes for parameter in meta_network.parameters())
        self._layers = trace_layers(meta_network, model.size) if model.replay_ms else []

    def build(self) -> nn.Module:
        """Returns a new network, with the same weights every time."""
        torch.manual_seed(0)
        replay_ms = self.model.replay_ms
        network = Replay(self._layers, replay_ms / 1000, self.job.rank) if replay_ms else _build(self._network)
        return network.to(self.job.device)

    def batch(self, step: int) -> tuple[Tensor, Tensor]:
        if self.model.replay_ms:
            return torch.zeros(1, 1, device=self.job.device), torch.zeros(1, dtype=torch.long, device=self.job.device)
        images, labels = self._training_set
        generator = torch.Generator().manual_seed(step * self.job.world_size + self.job.rank)
        chosen = torch.randint(len(labels), (self.model.batch,), generator=generator)
        return self._enlarge(images[chosen]), labels[chosen].to(self.job.device)

    @torch.no_grad()
    def accuracy(self, network: nn.Module) -> float:
        network.eval()
        images, labels = _draw(_TEST_IMAGES, seed=1)
        predictions = [network(self._enlarge(batch)).argmax(1).cpu() for batch in images.split(self.model.batch)]
        return float((torch.cat(predictions) == labels).float().mean())

    @cached_property
    def _training_set(self) -> tuple[Tensor, Tensor]:
        return _draw(_TRAINING_IMAGES, seed=0)

    def _enlarge(self, images: Tensor) -> Tensor:
        enlarged: Tensor = nn.functional.interpolate(images.to(self.job.device), self.model.size)
        return enlarged


def check_network(name: str, model: Model) -> None:
    network, known = _network_name(name, model), torchvision.models.list_models(torchvision.models)
    if network not in known:
        advice = ", ".join(difflib.get_close_matches(network, known) or ["resnet50"])
        raise InputError(
            f"model {name}: torchvision has no network {network!r}. Set network to one such as {advice}, "
            "or give the model a command."
        )
    with torch.device("meta"):
        try:
            _build(network)(torch.empty(2 if model.replay_ms else model.batch, 3, model.size, model.size))
        except (RuntimeError, ValueError, AssertionError) as error:
            raise InputError(
                f"model {name}: {network} cannot train on {model.batch} images of size {model.size} ({error}). "
                "Change its size or its batch."
            ) from error


def _network_name(name: str, model: Model) -> str:
    return (model.network or name).lower()


def _build(name: str) -> nn.Module:
    settings: dict[str, Any] = {"aux_logits": False, "init_weights": False} if name in _WITH_AUXILIARY_HEADS else {}
    network: nn.Module = torchvision.models.get_model(name, **settings)
    return network


def _draw(count: int, seed: int) -> tuple[Tensor, Tensor]:
    records = list(draw_shapes(count, seed))
    images = torch.stack([pil_to_tensor(Image.open(BytesIO(record.payload))) for record in records])
    return images / 127.5 - 1, torch.tensor([int(record.label[0]) for record in records])


class Layer(NamedTuple):
    shapes: list[torch.Size]
    share: float  # of the network's FLOPs


def trace_layers(meta_network: nn.Module, size: int) -> list[Layer]:
    """The layers of a network on the meta device, in the order in which forward first uses their parameters."""
    counter, parameters = FlopCounterMode(display=False), set(meta_network.parameters())
    starts: dict[Tensor, int] = {}

    class FirstUses(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if new := [each for each in (*args, *(kwargs or {}).values()) if isinstance(each, nn.Parameter)]:
                operations = counter.get_total_flops()
                starts.update({parameter: operations for parameter in new if parameter not in starts})
            return function(*args, **(kwargs or {}))

    with counter, FirstUses():
        meta_network(torch.empty(2, 3, size, size, device="meta"))
    total = counter.get_total_flops()
    # Parameters with no FLOPs between them, such as a BatchNorm's and the next convolution's, form one layer.
    shapes: dict[int, list[torch.Size]] = {}
    for parameter in [*starts, *(parameters - starts.keys())]:
        shapes.setdefault(starts.get(parameter, 0), []).append(parameter.shape)
    ends = [*list(shapes)[1:], total]
    return [Layer(shapes[start], (end - start) / total) for start, end in zip(shapes, ends, strict=True)]


class Replay(nn.Sequential):
    def __init__(self, layers: list[Layer], step_seconds: float, rank: int) -> None:
        largest = max(shape.numel() for layer in layers for shape in layer.shapes)
        noise = torch.randn(largest, generator=torch.Generator().manual_seed(rank)) / 100
        super().__init__(*(_ReplayedLayer(layer.shapes, layer.share * step_seconds, noise) for layer in layers))


class _ReplayedLayer(nn.Module):
    def __init__(self, shapes: list[torch.Size], seconds: float, noise: Tensor) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(shape) for shape in shapes)
        self.seconds, self.noise = seconds, noise

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = _Sleep.apply(self, inputs, *self.weights)
        return outputs


class _Sleep(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, layer: _ReplayedLayer, inputs: Tensor, *weights: Tensor) -> Tensor:
        context.layer = layer
        for weight in weights:  # Read each weight, so that the layer waits for a pending update.
            weight.view(-1)[0].item()
        time.sleep(layer.seconds * _FORWARD_SHARE)
        return inputs.clone()

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        layer = context.layer
        end_seconds = time.perf_counter() + layer.seconds * (1 - _FORWARD_SHARE)
        gradients = [layer.noise[: each.numel()].view(each.shape).to(each.device, copy=True) for each in layer.weights]
        time.sleep(max(end_seconds - time.perf_counter(), 0))
        return None, *upstream, *gradients


def measure_steps(bench_model: BenchModel, engine: Engine, warmup: int, steps: int) -> dict[str, float]:
    device, (images, labels) = bench_model.job.device, bench_model.batch(0)
    bytes_before = _reset_peak_memory(device)
    network, optimizer = _distribute(engine, bench_model, _TIMING_LR)
    timestamps = []
    for step in range(warmup + steps + 1):
        loss = nn.functional.cross_entropy(network(images), labels)
        if step in (warmup, warmup + steps):
            # The end of forward is the only point at which no engine has work pending from an earlier step.
            loss.item()
            timestamps.append(time.perf_counter())
        if step < warmup + steps:
            _update(bench_model.model, optimizer, loss)
    metrics = {
        "step_seconds": (timestamps[1] - timestamps[0]) / steps,
        "memory_bytes": _peak_memory(device) - bytes_before,
    }
    if engine.library != SOLO:
        sent_before = _settled_sent_bytes()
        _update(bench_model.model, optimizer, loss)
        metrics["sent_bytes"] = _settled_sent_bytes() - sent_before
    return metrics


def measure_accuracy(bench_model: BenchModel, engine: Engine, steps: int) -> float:
    network, optimizer = _distribute(engine, bench_model, _ACCURACY_LR)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step in range(steps):
        images, labels = bench_model.batch(step)
        _update(bench_model.model, optimizer, nn.functional.cross_entropy(network(images), labels))
        schedule.step()
    return bench_model.accuracy(network)


def _update(model: Model, optimizer: Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    if model.max_grad_norm is not None:
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], model.max_grad_norm)
    optimizer.step()
    telemetry.show_life()


def _distribute(engine: Engine, bench_model: BenchModel, learning_rate: float) -> tuple[nn.Module, Optimizer]:
    network = bench_model.build()
    optimizer: Optimizer = SGD(network.parameters(), learning_rate, momentum=0.9)
    if bench_model.model.optimizer == "adamw":
        optimizer = AdamW(network.parameters(), learning_rate * _ADAMW_LR_SHARE, fused=True)
    if engine.library == "paceline":
        options: dict[str, Any] = dict.fromkeys(engine.options, True)
        return paceline.parallelize(network, optimizer, compression=engine.compression, **options)
    if engine.library == SOLO:
        return network, optimizer
    # PowerSGD starts collectives from callbacks, and Gloo hangs if those of two buckets interleave.
    needs_one_bucket = engine.compression == "powersgd" and bench_model.job.device.type == "cpu"
    ddp = DistributedDataParallel(
        network, gradient_as_bucket_view=True, bucket_cap_mb=_ONE_BUCKET_MB if needs_one_bucket else None
    )
    if engine.compression == "powersgd":
        state = powerSGD_hook.PowerSGDState(None, _POWERSGD_RANK, start_powerSGD_iter=2)
        ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    elif engine.compression != "none":
        ddp.register_comm_hook(None, getattr(default_hooks, f"{engine.compression}_compress_hook"))
    return ddp, optimizer


def _settled_sent_bytes() -> int:
    paceline.synchronize()
    _barrier()  # The other ranks have now received everything.
    sent_bytes = count_sent_bytes()
    _barrier()  # No rank may send again before all have counted.
    return sent_bytes


def _barrier() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    dist.all_reduce(torch.zeros(1))


def _reset_peak_memory(device: torch.device) -> int:
    """Frees what earlier trials left, and returns the bytes in use."""
    paceline.synchronize()
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    else:
        with suppress(AttributeError):  # Only glibc has it.
            ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    return _peak_memory(device)


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def run_trials(plan: TrialPlan) -> None:
    gc.freeze()  # Every trial collects garbage, which then need not walk all of torch's objects.
    job = paceline.init()
    process.keep_freed_memory()  # `parallelize` sets this too, which would favour the engines that run after it.
    machine = this_machine(torch.cuda.get_device_name(job.device) if job.device.type == "cuda" else None)
    machines = list({str(each): each for each in gather_json(machine.model_dump(mode="json"))}.values())
    hosts = len(set(gather_json(identify_host())))
    for name, model in plan.models.items():
        bench_model = BenchModel(name, model, job)
        for repeat in range(plan.repeats):
            # A different engine goes first in each repeat, so that a drift in the machine's speed averages out.
            first = repeat % len(plan.engines)
            for engine in map(Engine.parse, plan.engines[first:] + plan.engines[:first]):
                own = {}
                if engine.library != SOLO or job.rank == 0:
                    own = measure_steps(bench_model, engine, plan.warmup, plan.steps)
                    if model.accuracy_steps and engine.library != SOLO and repeat == 0:
                        own["accuracy"] = measure_accuracy(bench_model, engine, model.accuracy_steps)
                ranks = gather_json(own)
                if job.rank == 0:
                    metrics = {key: max(each.get(key, 0) for each in ranks) for key in own}
                    facts = {"gradient_bytes": bench_model.gradient_bytes, "hosts": hosts, "machines": machines}
                    trial = Trial.model_validate({"model": name, "engine": str(engine), "metrics": metrics, **facts})
                    os.write(1, f"{TRIAL_PREFIX}{trial.model_dump_json()}\n".encode())
    dist.destroy_process_group()


if __name__ == "__main__":
    run_trials(TrialPlan.model_validate_json(sys.argv[1]))
