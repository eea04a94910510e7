"""What is stored comes back exactly, from this version's files and from earlier ones."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim import lr_scheduler

from paceline import checkpoint
from paceline.checkpoint import snapshot
from paceline.checkpoint.folder import MANIFEST
from paceline.engine import aliases
from paceline.errors import InputError
from tests.checkpoint.states import assert_same, every_kind, random_states

FORMAT_1 = Path(__file__).with_name("format_1")


def round_trip(state):
    return snapshot.load("thing", snapshot.Snapshot("thing", state).to_files().__getitem__)


@pytest.mark.parametrize("make_state", [every_kind, random_states])
def test_values_keep_their_types_and_bits(make_state):
    state = make_state()
    assert_same(round_trip(state), state)


def test_restored_optimizer_state_is_no_view_and_so_keeps_its_overlap():
    images = torch.ones(2, 3, 2, 2).to(memory_format=torch.channels_last)
    restored = round_trip([torch.ones(3), torch.tensor(1.0), torch.ones(2, dtype=torch.cfloat), images])
    assert aliases.find_unguardable(restored) == set()


def test_torchs_own_states_come_back_as_they_were():
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4)).to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters())
    schedulers = [
        lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9),
        lr_scheduler.ReduceLROnPlateau(optimizer),
        lr_scheduler.SequentialLR(
            optimizer, [lr_scheduler.LambdaLR(optimizer, lambda _: 1), lr_scheduler.MultiStepLR(optimizer, [3])], [2]
        ),
    ]
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model(torch.randn(2, 2, 5, 5)).square().sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    for item in model, optimizer, scaler, *schedulers:
        assert_same(round_trip(item.state_dict()), item.state_dict())


def test_a_model_with_tied_weights_gives_a_file_that_plain_safetensors_loads():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    files = snapshot.Snapshot("model", model.state_dict()).to_files()
    torch.testing.assert_close(safetensors.torch.load(files["model.safetensors"]), dict(model.state_dict()))


def test_what_would_need_a_pickle_is_refused_with_its_path():
    with pytest.raises(InputError, match=r"cannot save thing\['groups'\]\[0\], which has the type function"):
        round_trip({"groups": [lambda: 0]})


def test_format_1_stays_readable():
    assert_same(checkpoint.read(FORMAT_1, "kinds"), every_kind())


def test_a_newer_format_is_neither_read_nor_skipped(tmp_path):
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    (tmp_path / "step-00000009-save-2").mkdir()
    (tmp_path / "step-00000009-save-2" / MANIFEST).write_text(json.dumps({"format": 2}))
    with pytest.raises(InputError, match="has format 2, but this version of paceline reads format 1"):
        checkpoint.read(tmp_path, "kinds")


def test_any_changed_or_missing_byte_of_a_manifest_is_noticed(tmp_path):
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    (file,) = tmp_path.glob(f"*/{MANIFEST}")
    whole = file.read_bytes()
    for index in range(len(whole)):
        for changed in whole[:index], whole[:index] + bytes([whole[index] ^ 1]) + whole[index + 1 :]:
            file.write_bytes(changed)
            with pytest.raises(InputError, match="has no intact checkpoint"):
                checkpoint.read(tmp_path, "kinds")
