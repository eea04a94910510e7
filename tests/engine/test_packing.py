import gc
import math

import pytest
import torch

from paceline.engine.packing import PackedTensors


def make_tensors():
    return [
        torch.zeros(0),
        torch.zeros(16),  # exactly one block
        torch.tensor(3),
        torch.zeros(0, dtype=torch.int64),
        torch.full((5, 7), math.nan, dtype=torch.float16).t(),
        torch.zeros(65, dtype=torch.bool),
    ]


def pack(tensors):
    packed = PackedTensors(tensors, torch.device("cpu"))
    packed.copy_from(tensors)
    return packed


@pytest.mark.parametrize("changed", [[], [1], [2], [4], [5], [1, 2, 4, 5]])
@pytest.mark.parametrize("end", [0, -1])
def test_a_change_to_either_end_of_a_tensor_is_found_in_that_tensor_alone(changed, end):
    packed = pack(tensors := make_tensors())
    for position in changed:
        tensors[position][(end,) * tensors[position].dim()] = 1
    assert packed.find_differing(tensors) == changed
    packed.copy_to(tensors)
    torch.testing.assert_close(tensors, make_tensors(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("tensors", [[], [torch.zeros(0)]])
def test_no_values(tensors):
    assert pack(tensors).find_differing(tensors) == []


def test_no_further_copy_of_large_tensors_is_kept():
    packed = pack(tensors := [torch.zeros(2**21 + 16)])
    packed.find_differing(tensors)
    copies = [found for found in gc.get_objects() if type(found) is torch.Tensor and found.shape == packed.flat.shape]
    assert len(copies) == 1
