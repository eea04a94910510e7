"""Times real models on one GPU, which plays one of several hosts on an emulated link: `python -m benchmarks.gpu`.

    python -m benchmarks.gpu resnet50 --gbit 100 25 10
    python -m benchmarks.gpu gpt2 --gbit 1 --entrants ddp:powersgd paceline:2bit paceline:lowrank

The arithmetic, the streams, the codecs and the host's work are real. `gpu_link.py` stands in for NCCL. Scaling is a
lone worker's step time divided by the entrant's. Two things slightly favour paceline: its small messages between the
hosts take no time, and DDP's process group is in Python.
"""

import argparse
import gc
import os
from functools import partial
from unittest import mock

import torch
import torchvision
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

import paceline
from benchmarks.gpu_link import GroupForDDP, GroupForPaceline, Link
from paceline.codecs import COMPRESSIONS
from paceline.comm.communicator import Communicator
from paceline.comm.streams import DeviceEvent
from paceline.engine.registry import engine_of
from tests.support.fake_cuda import FakeCuda
from tests.support.lone_host import play_the_last_host

ENTRANTS = ["ddp", "ddp:bf16", "ddp:powersgd", "paceline", *(f"paceline:{name}" for name in COMPRESSIONS)]
WARM_UP_STEPS = 12  # The plan times its first eight, and the tenth takes a digest of the weights.


def make_resnet50(batch_size):
    """With SGD."""
    model = torchvision.models.resnet50().to(memory_format=torch.channels_last)
    images = torch.randn(batch_size or 128, 3, 224, 224).to(memory_format=torch.channels_last)
    labels = torch.randint(1000, (len(images),))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, 0.9)
    return model, optimizer, lambda net: nn.functional.cross_entropy(net(images), labels), False


def make_gpt2(batch_size, **sizes):
    """Hugging Face's, with fused AdamW and clipping. Tokens follow Zipf's law, as words do."""
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(**sizes))
    tokens = (model.config.vocab_size ** torch.rand(batch_size or 16, model.config.n_positions)).long() - 1
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    return model, optimizer, lambda net: net(tokens, labels=tokens).loss, True


MODELS = {
    "resnet50": make_resnet50,
    "gpt2": make_gpt2,
    "gpt2-medium": partial(make_gpt2, n_embd=1024, n_layer=24, n_head=16),
    "gpt2-tiny": partial(make_gpt2, n_embd=64, n_layer=1, n_head=2, n_positions=16),
}


def wrap_in_ddp(model, link, hook):
    group = GroupForDDP(link)
    net = nn.parallel.DistributedDataParallel(model, process_group=group, gradient_as_bucket_view=True, init_sync=False)
    if hook == "bf16":
        net.register_comm_hook(group, default_hooks.bf16_compress_hook)
    elif hook == "powersgd":
        net.register_comm_hook(
            powerSGD_hook.PowerSGDState(group, 4, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook
        )
    return net


def make_step(arguments, link, entrant):
    """The model, and a function that takes one step."""
    torch.manual_seed(0)
    with link.device:
        model, optimizer, compute_loss, clips = MODELS[arguments.model](arguments.batch_size)
    engine, _, compression = entrant.partition(":")
    net = wrap_in_ddp(model, link, compression) if engine == "ddp" else model
    if engine == "paceline":
        paceline.parallelize(model, optimizer, compression=compression or "none")

    def step():
        with torch.autocast(link.device.type, torch.bfloat16, enabled=not arguments.rehearse):
            loss = compute_loss(net)
        loss.backward()
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if arguments.item:
            loss.item()

    return model, step


def time_steps(step, count, device):
    """Milliseconds a step, by the GPU's clock, from a point in one step to the same point in a later one."""
    step()
    start = DeviceEvent(device)
    for _ in range(count):
        step()
    return 1000 * start.seconds_until_now() / count


def measure(arguments, link, entrant):
    """Milliseconds a step, and the peak of the GPU's memory in MB."""
    gc.collect()
    if not arguments.rehearse:
        torch._C._cuda_clearCublasWorkspaces()  # Each of the last entrant's streams has one.
        torch.cuda.reset_peak_memory_stats()
    model, step = make_step(arguments, link, entrant)
    time_steps(step, WARM_UP_STEPS, link.device)
    milliseconds = time_steps(step, arguments.steps, link.device)
    if entrant.startswith("paceline"):
        engine_of(model).close()
    return milliseconds, 0 if arguments.rehearse else torch.cuda.max_memory_allocated() / 1e6


def parse_arguments(words=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--gbit", type=float, nargs="+", default=[100, 25, 10], help="the link's speeds")
    parser.add_argument("--hosts", type=int, default=4)
    parser.add_argument("--batch-size", type=int, help="by default 128 images, or 16 texts of 1,024 tokens")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--item", action="store_true", help="read the loss after every step")
    parser.add_argument("--entrants", nargs="+", choices=ENTRANTS, default=["ddp", "paceline"])
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU, with stand-ins for the streams")
    return parser.parse_args(words)


def join_emulated_job(arguments):
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")  # as under the launcher
    if arguments.rehearse:
        FakeCuda().install()
    link = Link(arguments.hosts, torch.device("cpu" if arguments.rehearse else "cuda:0"))
    play_the_last_host(arguments.hosts)
    mock.patch.object(Communicator, "_open_nccl_group", lambda *_: GroupForPaceline(link)).start()
    return link


def race(arguments, link):
    alone, alone_megabytes = measure(arguments, link, "alone")
    card = "stand-ins" if arguments.rehearse else torch.cuda.get_device_name()
    print(f"{arguments.model} alone on {card}: {alone:.1f} ms a step, {alone_megabytes:,.0f} MB")
    for link.gbit in arguments.gbit:
        for entrant in arguments.entrants:
            milliseconds, megabytes = measure(arguments, link, entrant)
            timing = f"{milliseconds:7.1f} ms, scaling {alone / milliseconds:.2f}"
            print(f"{link.gbit:6g} Gb/s  {entrant:18} {timing}, {megabytes - alone_megabytes:+,.0f} MB", flush=True)


if __name__ == "__main__":
    arguments = parse_arguments()
    race(arguments, join_emulated_job(arguments))
