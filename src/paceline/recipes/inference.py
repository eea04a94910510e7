"""`evaluate` and `predict`, for a run of any recipe."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from paceline import telemetry
from paceline.data.images import CorruptDataError
from paceline.errors import DiskError, InputError, PacelineError
from paceline.recipes import EvaluateOptions, PredictOptions
from paceline.recipes.classify.task import Classifier
from paceline.recipes.detect.detector import Detector
from paceline.recipes.run_folder import CHECKPOINTS
from paceline.recipes.task import Predictor, validate
from paceline.recipes.trainer import devices
from paceline.recipes.trainer.progress import print_progress
from paceline.recipes.trainer.weights import Weights, read_progress, read_weights
from paceline.recipes.video.task import ClipClassifier
from paceline.runtime.collectives import broadcast, gather_json, require_same

_PREDICTORS: dict[str, Callable[[dict[str, Any], torch.device], Predictor]] = {
    "classify": Classifier,
    "detect": Detector,
    "video": ClipClassifier,
}


def evaluate(run: Path, options: EvaluateOptions) -> None:
    """Every rank calls it, but only rank 0's host needs the run."""
    job, data_val = devices.join(options.gpus), options.data_val
    weights = _read(run, options.best) if job.rank == 0 else None
    own = weights and [weights.facts, *((str(data_val), None) if data_val else _validation_data_of(run))]
    facts, path, own_box_orientation = gather_json(own)[0]
    predictor = _PREDICTORS[facts["task"]](facts, job.device)
    if isinstance(predictor, Detector):
        predictor.box_orientation = options.box_orientation or own_box_orientation
    if weights:
        predictor.model.load_state_dict(weights.tensors)
        print_progress(f"Evaluating {weights.origin} on {path}")
    broadcast([*predictor.model.parameters(), *predictor.model.buffers()])
    examples = predictor.open_validation(data_val or Path(path), skip_corrupt=options.skip_corrupt)
    require_same({"the examples in --data-val": len(examples)})

    def should_continue(evaluated: int) -> bool:
        telemetry.report_progress(evaluated * job.world_size, len(examples), 0)
        return True

    batch_size, processes = options.batch_size, options.data_nthreads
    scores = validate(
        job, predictor, examples, batch_size=batch_size, processes=processes, should_continue=should_continue
    )
    for line in scores.lines() if scores else ():
        print_progress(line)


def predict(run: Path, files: Sequence[Path], options: PredictOptions) -> Iterator[str | PacelineError]:
    """A line for each file, or why there is none."""
    _, tensors, facts = _read(run, options.best)
    predictor = _PREDICTORS[facts["task"]](facts, devices.choose_local_device(options.gpus))
    predictor.model.load_state_dict(tensors)
    predictor.model.eval().requires_grad_(False)
    for file in files:
        try:
            yield f"{file}\t{predictor.predict(file, options)}"
        except CorruptDataError as error:
            yield InputError(f"{error.reason}. Give the path of {predictor.input_description}.")
        except (DiskError, InputError) as error:
            yield error


def _read(run: Path, best: bool) -> Weights:
    weights = read_weights(run, best=best)
    if weights.facts.get("task") not in _PREDICTORS:
        raise InputError(f"{run} was not written by this version of `paceline train`. Name the --out folder of a run.")
    return weights


def _validation_data_of(run: Path) -> tuple[str, str | None]:
    """Its path, and the --box-orientation that it was read with."""
    if not ((run / CHECKPOINTS).is_dir() and (progress := read_progress(run)).data_val):
        raise InputError(f"{run} names no validation data of its own. Pass --data-val.")
    # A run that was trained elsewhere, such as on EC2, comes back to the same place beside its data.
    beside_run = progress.data_val_from_out and os.path.normpath(run.absolute() / progress.data_val_from_out)
    for path in progress.data_val, beside_run:
        if path and os.path.exists(path):  # noqa: PTH110 (Path.exists raises at another user's home folder)
            return path, progress.flags.get("--box-orientation")
    raise InputError(f"{run} was validated on {progress.data_val}, which does not exist here. Pass --data-val.")
