"""On a CPU, gives the optimizer a large weight in blocks, so that all passes over one block stay within the cache."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, optim

BLOCK_VALUES = 2**19

_ELEMENTWISE = (optim.SGD, optim.Adam, optim.AdamW)

Group = dict[str, Any]
States = dict[Tensor, dict[str, Any]]


def is_large(weight: Tensor) -> bool:
    return weight.is_cpu and weight.numel() > 4 * BLOCK_VALUES


def in_blocks(optimizer: optim.Optimizer, groups: Sequence[Group], states: States) -> tuple[list[Group], States]:
    """Groups and states for one step, which then has the same result to the last bit."""
    # Several threads would each round the end of their part of a block without vector instructions, so differently.
    if type(optimizer) not in _ELEMENTWISE or torch.get_num_threads() > 1:
        return list(groups), states
    split_groups, split_states = [], States()
    for group in groups:
        blocks = States()
        for weight in group["params"]:
            gains = is_large(weight) and not group["fused"] and not group["foreach"]
            blocks |= _split(weight, states[weight]) if gains else {weight: states[weight]}
        split_groups.append(group | {"params": list(blocks)})
        split_states |= blocks
    return split_groups, split_states


def _split(weight: Tensor, state: dict[str, Tensor]) -> States:
    assert weight.grad is not None
    moments = {name: value for name, value in state.items() if value.shape == weight.shape}
    tensors = weight, weight.grad, *moments.values()
    if not all(map(Tensor.is_contiguous, tensors)):
        return {weight: state}
    blocks = States()
    for block, gradient, *own in zip(*(tensor.view(-1).split(BLOCK_VALUES) for tensor in tensors), strict=True):
        block.grad = gradient
        # Every block counts the step, and only the first may do so in the real state.
        count = {"step": state["step"].clone()} if blocks and "step" in state else {}
        blocks[block] = state | count | dict(zip(moments, own, strict=True))
    return blocks
