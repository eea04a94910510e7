"""Which GPU `init` takes. The ranks are real processes, and the cards are stand-ins for what torch says of them."""

import os
import socket
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from paceline.errors import InputError
from paceline.runtime import job
from tests.support.ranks import on_ranks, outcomes_on_ranks


def pretend_cards(count, current):
    visible = os.getenv("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
    cuda = torch.cuda
    cuda.is_available, cuda.init, cuda.device_count = lambda: True, lambda: None, lambda: len(visible)
    cuda.get_device_properties = lambda index: SimpleNamespace(name="Card", uuid=f"card-{visible[index]}")
    cuda.current_device = lambda: current
    cuda.set_device = lambda device: setattr(cuda, "current_device", lambda: device.index)


def join(cards=4, masks=None, named=None, current=(0, 0), hosts="aa", launched=True):
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo")
    del os.environ["CUDA_VISIBLE_DEVICES"], os.environ["LOCAL_RANK"]
    os.environ.update({"CUDA_VISIBLE_DEVICES": masks[rank]} if masks else {})
    os.environ.update({"LOCAL_RANK": str(hosts[:rank].count(hosts[rank]))} if launched else {})
    socket.gethostname = lambda: hosts[rank]
    pretend_cards(cards, current[rank])
    try:
        device = job.init(named).device
    finally:
        dist.barrier()
    assert device == torch.device("cuda", torch.cuda.current_device())
    return device.index


def join_with(options):
    return join(**options)


@pytest.mark.parametrize(
    ("options", "indices"),
    [
        ({}, [0, 1]),
        ({"named": "cuda"}, [0, 1]),
        ({"launched": False}, [0, 1]),
        ({"launched": False, "hosts": "ab", "cards": 1}, [0, 0]),
        ({"masks": ["2", "3"]}, [0, 0]),
        ({"masks": ["2,3", "2,3"]}, [0, 1]),
        ({"current": (2, 3)}, [2, 3]),
        ({"current": (1, 0)}, [1, 0]),
        ({"masks": ["0", "0"], "named": "cuda:0"}, [0, 0]),
    ],
    ids=str,
)
def test_each_rank_gets_the_gpu_that_its_script_chose_or_else_one_of_its_own(options, indices):
    assert on_ranks(2, join_with, options) == indices


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cards": 1}, "local rank 1 needs GPU 1, but this host shows 1"),
        ({"masks": ["0", "0"]}, "ranks 0 and 1 would both train on the GPU card-0 of a"),
        ({"masks": ["0", "0"], "named": "cuda", "launched": False}, "would both train on the GPU card-0"),
        ({"masks": ["1,2", "0,1"]}, "would both train on the GPU card-1"),
    ],
    ids=str,
)
def test_a_rank_without_a_gpu_of_its_own_is_refused(options, message):
    _, failure = outcomes_on_ranks(2, join_with, options)
    assert failure.type == "InputError"
    assert message in failure.message


DRIVERLESS = {"sys/bus/pci/devices/0/vendor": "0x10de\n", "sys/bus/pci/devices/0/class": "0x030200\n"}


@pytest.mark.parametrize(
    ("files", "build", "visible", "expected"),
    [
        ({}, "13.0", None, False),
        ({"dev/nvidia0": ""}, "13.0", None, True),
        ({"dev/nvidia0": ""}, "13.0", "", False),
        ({"dev/nvidia0": ""}, "13.0", "-1", False),
        ({"dev/nvidia0": ""}, None, None, False),
        (DRIVERLESS, "13.0", "0", True),
        (DRIVERLESS | {"sys/bus/pci/devices/0/driver": ""}, "13.0", None, False),
        (DRIVERLESS | {"sys/bus/pci/devices/0/vendor": "0x8086\n"}, "13.0", None, False),
    ],
)
def test_a_card_that_torch_cannot_use_counts_unless_the_cpu_was_chosen(
    tmp_path, monkeypatch, files, build, visible, expected
):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", build)
    monkeypatch.setattr(os, "environ", {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
    assert job.has_gpu(tmp_path) == expected


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch can use this host's GPU")
def test_a_card_that_torch_cannot_use_is_an_error_and_not_a_run_on_the_cpu(monkeypatch):
    monkeypatch.setattr(job, "has_gpu", lambda: True)
    with pytest.raises(InputError, match=r"(?s)cannot use a GPU on .* set CUDA_VISIBLE_DEVICES="):
        job.init()
    assert not dist.is_initialized()
