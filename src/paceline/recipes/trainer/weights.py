"""Writes and reads `model.safetensors`, and reads the weights in other scripts' files without running their code."""

import errno
import json
import pickle
import zipfile
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from paceline import checkpoint
from paceline.data.class_names import same_classes
from paceline.errors import InputError, file_error
from paceline.recipes.run_folder import CHECKPOINTS, WEIGHTS
from paceline.recipes.task import NORMALIZATION_KEYS, Predictor, Task
from paceline.recipes.trainer.progress import Progress

FORMAT_VERSION = 1
_UNREADABLE = (
    OSError,
    EOFError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
    pickle.PickleError,
    safetensors.SafetensorError,
)

# Averaged weights come first, as in timm's own loader.
_USUAL_KEYS = ("state_dict_ema", "model_ema", "ema_state_dict", "state_dict", "model", "model_state_dict")
_MAX_NETWORKS = 4
_MAX_PREFIX_DEPTH = 4


class Weights(NamedTuple):
    origin: str
    tensors: dict[str, Tensor]
    facts: dict[str, Any]  # a predictor's if paceline saved them, and otherwise at most its `NORMALIZATION_KEYS`


def serialize_weights(predictor: Predictor) -> bytes:
    """The model's ordinary `state_dict`, with its facts as JSON under the metadata key "paceline"."""
    tensors = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in predictor.model.state_dict().items()}
    # One entry, because safetensors writes several in a random order, and equal runs should give equal files.
    metadata = {"paceline": json.dumps({"format_version": FORMAT_VERSION, **predictor.facts})}
    return safetensors.torch.save(tensors, metadata)


def read_weights(path: Path, *, best: bool = False) -> Weights:
    """A file's, or a run's: its final weights, or else its newest checkpoint's. No code is unpickled."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Name a run's --out folder, or a file of weights.")
    if not path.is_dir():
        if best:
            raise InputError(f"{path} is a single file, so --best has nothing to choose from. Name the run's folder.")
        return _read_file(path)
    if (path / WEIGHTS).exists() and not best:
        return _read_file(path / WEIGHTS)
    progress = read_progress(path, best=best)
    tensors = checkpoint.read(path / CHECKPOINTS, "model", best=best)
    return Weights(f"the checkpoint of step {progress.step} in {path}", tensors, progress.facts)


def read_progress(out: Path, *, best: bool = False) -> Progress:
    progress = Progress()
    progress.load_state_dict(checkpoint.read(out / CHECKPOINTS, "run", best=best))
    return progress


def load_initial_weights(task: Task, path: Path) -> tuple[str, dict[str, Any]]:
    """Keeps the task's own head if the classes differ.

    Returns a line for the user, and what is known of the `NORMALIZATION_KEYS` that the weights were trained with.
    """
    origin, saved, facts = read_weights(path)
    model, head = task.predictor.model, task.reset_head()
    own = model.state_dict()
    # Old files lack BatchNorm's counters, which nothing reads.
    optional = head | {name for name in own if name.endswith("num_batches_tracked")}
    choices = [("", saved)] if "task" in facts else unwrapped(saved)
    prefix, chosen = min(choices, key=lambda choice: len(_mismatched(_convert(task, choice[1]), own, optional)))
    tensors = _convert(task, chosen)
    if mismatches := _mismatched(tensors, own, optional):
        network = f"--network {facts['network']}" if "network" in facts else "the --network that they were made for"
        raise InputError(
            f"the weights of {origin} do not fit this network: {len(mismatches)} tensors, such as {mismatches[0]}, are "
            f"missing, extra or of another shape. Pass {network}."
        )
    names, own_names = facts.get("class_names"), task.predictor.facts.get("class_names")
    renamed = names and own_names and not same_classes(names, own_names)
    new_head = bool(head.intersection(_mismatched(tensors, own, set())) or renamed)
    model.load_state_dict(own | {name: tensor for name, tensor in tensors.items() if not (new_head and name in head)})
    line = f"Loaded the weights of {origin}"
    if len(chosen) < len(saved):
        line += f" that are named {prefix}* ({len(chosen)} of {len(saved)} tensors)"
    if new_head:
        line += ", with a new head" + " because the classes differ" * (head <= tensors.keys())
    return line, task.published_normalization(chosen) | {
        name: facts[name] for name in NORMALIZATION_KEYS if name in facts
    }


def _convert(task: Task, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Inception's side heads are for training only."""
    return task.convert_weights({name: each for name, each in tensors.items() if not name.lower().startswith("aux")})


def _mismatched(tensors: dict[str, Tensor], own: dict[str, Tensor], optional: set[str]) -> list[str]:
    """The names that are missing, of another shape or extra."""
    missing = [name for name in own if name not in tensors or tensors[name].shape != own[name].shape]
    return [name for name in (*missing, *sorted(tensors.keys() - own.keys())) if name not in optional]


def _read_file(path: Path) -> Weights:
    try:
        if path.suffix.lower() == ".safetensors":
            with safetensors.safe_open(path, "pt") as file:
                facts = json.loads((file.metadata() or {}).get("paceline", "{}"))
            key, tensors = find_state_dict(safetensors.torch.load_file(path))
        else:
            saved = load_without_code(path)
            key, tensors = find_state_dict(saved)
            facts = saved_normalization(saved)
    except _UNREADABLE as error:
        # torch's reader of archives answers a truncated file with EINVAL.
        if isinstance(error, OSError) and error.errno != errno.EINVAL:
            raise file_error(f"{path} cannot be read", error, "Check the file and its permissions.") from error
        raise InputError(
            f"{path} cannot be read as weights ({type(error).__name__}). Give a state_dict that safetensors or "
            'torch.save wrote, alone or under the key "state_dict". Whole pickled models, TorchScript and '
            "MXNet's .params files are not read."
        ) from error
    if facts.pop("format_version", FORMAT_VERSION) > FORMAT_VERSION:
        raise InputError(f"a newer paceline wrote {path}. Upgrade paceline to use it.")
    return Weights(str(path) if key is None else f'"{key}" in {path}', tensors, facts)


def load_without_code(path: Path) -> Any:
    """What `torch.save` wrote. Objects that torch deems unsafe, such as a script's settings, become placeholders."""
    unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
    placeholders = [(_Placeholder, name) for name in unsafe if name != "argparse.Namespace"]
    with torch.serialization.safe_globals([Namespace, *placeholders]):
        return torch.load(path, "cpu", weights_only=True)


def find_state_dict(saved: Any) -> tuple[str | None, dict[str, Tensor]]:
    """The key under which it was saved among other things, if any, and the state dict."""
    if _is_state_dict(saved):
        return None, saved
    found = [key for key, value in saved.items() if _is_state_dict(value)] if isinstance(saved, dict) else []
    usual = [key for key in _USUAL_KEYS if key in found]
    if not usual and len(found) != 1:
        raise ValueError("no state_dict, or several")
    key = (usual or found)[0]
    return key, saved[key]


def saved_normalization(saved: Any) -> dict[str, list[float]]:
    """The --mean and --std that timm's train.py was given, as a predictor's facts."""
    arguments = getattr(saved.get("args"), "__dict__", {})
    return {
        f"rgb_{name}": [float(value) for value in values] * (3 // len(values))
        for name in ("mean", "std")
        if isinstance(values := arguments.get(name), list | tuple) and len(values) in (1, 3)
    }


def unwrapped(tensors: dict[str, Tensor]) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Each prefix under which the network may lie, with the tensors under it. The empty prefix is first.

    DistributedDataParallel and AveragedModel add "module.", and a Lightning module adds its own attribute's name.
    """
    # torch.compile may have wrapped any layer.
    tensors = {name.replace("_orig_mod.", ""): tensor for name, tensor in tensors.items()}
    paths = (name.split(".", _MAX_PREFIX_DEPTH)[:-1] for name in tensors)
    sizes = Counter(".".join([*path[:depth], ""]) for path in paths for depth in range(len(path) + 1))
    prefixes = [prefix for prefix, size in sizes.items() if size >= len(tensors) / _MAX_NETWORKS]
    for prefix in sorted(prefixes, key=lambda prefix: (bool(prefix), "ema" not in prefix)):
        yield prefix, {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


class _Placeholder:
    """Takes the place of any class or function. Nothing is imported or called."""

    def __new__(cls, *_: Any) -> Any:
        # The one type that torch's unpickler will give both items, as for a subclass of dict, and any state.
        placeholder: Counter[Any] = Counter()
        vars(placeholder)["__setstate__"] = lambda state: None
        return placeholder


def _is_state_dict(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and bool(value)
        and all(isinstance(name, str) and isinstance(tensor, Tensor) for name, tensor in value.items())
    )
