"""Where a job begins: from scratch, from given weights, or from a checkpoint."""

import json
import math
import os
from dataclasses import replace
from typing import Any

from paceline.checkpoint import Checkpoints
from paceline.data.class_names import class_key
from paceline.errors import InputError
from paceline.flags import flag_name
from paceline.recipes import TrainingOptions
from paceline.recipes.run_folder import WEIGHTS, check_writable, contains_run, epoch_weights
from paceline.recipes.task import NORMALIZATION_KEYS, Task
from paceline.recipes.trainer.progress import Progress, print_progress, shared_flags
from paceline.recipes.trainer.weights import load_initial_weights
from paceline.runtime.collectives import gather_json, require_same
from paceline.runtime.job import Job

_INSTEAD = "To start another run from its weights, pass --weights and a new --out."


def is_resuming(options: TrainingOptions) -> bool:
    return options.resume or os.environ.get("PACELINE_RESTART", "0") != "0"


def check_folders(job: Job, options: TrainingOptions) -> None:
    check_writable("--out", options.out)
    if not is_resuming(options) and contains_run(options.out):
        advice = (
            "Choose another folder." if options.benchmark else "Pass --resume to continue, or choose another folder."
        )
        raise InputError(f"--out {options.out} already holds a run. {advice}")
    if options.model_prefix and job.rank == 0:
        check_writable("--model-prefix", options.model_prefix.parent)


def describe_run(job: Job, task: Task, options: TrainingOptions) -> Progress:
    """A run that has not begun. Every rank calls it, and all must describe the same run."""
    # A .rec is often copied to the other hosts without the file that names its classes. Its labels are compared below.
    named = [names for names in gather_json(task.predictor.facts["class_names"]) if names]
    task.predictor.facts["class_names"] = task.predictor.facts["class_names"] or next(iter(named), None)
    facts = json.loads(json.dumps(task.predictor.facts))
    flags, global_batch_size = shared_flags(options) | task.data_facts, options.global_batch(job.world_size)
    fixed = facts | {name: flags[name] for name in ("--data-train", "--seed", "--optimizer")}
    fixed |= {"--update-on-kvstore": options.updates_on_store, "--kv-store dist_async": options.asynchronous}
    require_same(flags | fixed | {"the global batch": global_batch_size, "--resume": is_resuming(options)})
    if options.num_examples not in (None, len(task.training_set)):
        raise InputError(
            f"--num-examples is {options.num_examples}, but {options.data_train} has {len(task.training_set)}. "
            "Remove the flag: the count comes from the data."
        )
    return Progress(
        fixed=fixed,
        flags=flags,
        facts=facts,
        data_val=str(options.data_val.absolute()) if options.data_val else None,
        data_val_from_out=os.path.relpath(options.data_val, options.out) if options.data_val else None,
        world_size=job.world_size,
        global_batch_size=global_batch_size,
        shares=job.world_size,
        steps_per_epoch=math.ceil(len(task.training_set) / global_batch_size),
    )


def find_saved(checkpoints: Checkpoints, options: TrainingOptions) -> Progress | None:
    """The newest checkpoint's progress."""
    checkpoints.lock()
    saved = Progress()
    if checkpoints.restore(run=saved) is None:
        if (options.out / WEIGHTS).exists():
            raise InputError(f"--out {options.out} holds a finished run, but no checkpoint to resume. {_INSTEAD}")
        print_progress(f"There is no checkpoint in {options.out}, so the run starts from the beginning.")
        return None
    return saved


def classes_to_keep(saved: Progress, wanted: Progress) -> list[str] | None:
    """The run's own classes, if the data has no others but spells or numbers them in another way."""
    own: list[str] | None = saved.facts.get("class_names")
    found = wanted.facts.get("class_names")
    return own if own and found and own != found and {*map(class_key, found)} <= {*map(class_key, own)} else None


def resume_run(job: Job, task: Task, options: TrainingOptions, saved: Progress) -> TrainingOptions:
    """Fit a checkpoint's progress to this job's workers and flags. Returns the options with the run's own defaults."""
    # A normalisation that no flag set may have come with the initial weights, which are not read again.
    unset = [
        name for name in NORMALIZATION_KEYS if not (saved.flags.get(flag_name(name)) or getattr(options, name, None))
    ]
    task.predictor.set_normalization({name: saved.facts[name] for name in unset})
    options, wanted = _fill_in(job, task, options, saved.defaults)
    _check_is_same_run(saved, wanted, options)
    print_progress(f"Resuming from the checkpoint of step {saved.step}")
    for name, value in wanted.flags.items():
        if (before := saved.flags.get(name, value)) != value:
            print_progress(f"{name} has changed from {_as_text(before)} to {_as_text(value)}.")
    if saved.world_size != wanted.world_size:
        print_progress(f"The global batch stays {saved.global_batch_size}, as it was with {saved.world_size} workers.")
    if saved.world_size != wanted.world_size or options.micro_batch_size or saved.flags["--micro-batch-size"]:
        saved.micro_batches = 0
    if not options.asynchronous:  # there the servers have counted an update for each of the saved run's shares
        saved.shares = wanted.shares
    saved.flags, saved.world_size = wanted.flags, wanted.world_size
    for facts in saved.fixed, saved.facts:
        facts["class_names"] = wanted.facts["class_names"]
    saved.data_val, saved.data_val_from_out = wanted.data_val, wanted.data_val_from_out
    return options


def start_new_run(job: Job, task: Task, options: TrainingOptions) -> tuple[TrainingOptions, Progress]:
    """The options with the run's defaults filled in, and its start. Every rank calls it.

    Only rank 0 reads the initial weights. The updater broadcasts them.
    """
    chosen = (_load_weights(task, options), task.choose_defaults()) if job.rank == 0 else None
    normalization, defaults = gather_json(chosen)[0]
    task.predictor.set_normalization(normalization)
    options, progress = _fill_in(job, task, options, options.unset_defaults(defaults))
    progress.step = progress.logged_step = (options.load_epoch or 0) * progress.steps_per_epoch
    return options, progress


def _fill_in(
    job: Job, task: Task, options: TrainingOptions, defaults: dict[str, Any]
) -> tuple[TrainingOptions, Progress]:
    options = options.with_defaults(defaults)
    task.configure(options)
    return options, replace(describe_run(job, task, options), defaults=defaults)


def _load_weights(task: Task, options: TrainingOptions) -> dict[str, list[float]]:
    """Returns the `NORMALIZATION_KEYS` that the weights expect, where they are not the task's and no flag sets them."""
    path = options.weights
    if options.load_epoch and options.model_prefix:
        path = epoch_weights(options.model_prefix, options.load_epoch)
    if path is None:
        if options.pretrained:
            print_progress(task.load_pretrained())
        return {}
    line, expected = load_initial_weights(task, path)
    print_progress(line)
    differing = {name: values for name, values in expected.items() if values != list(task.predictor.facts[name])}
    for name, values in differing.items():
        outcome = "but this command gives others" if getattr(options, name, None) else "so this run uses that"
        print_progress(
            f"The weights expect {flag_name(name)} {','.join(f'{255 * value:g}' for value in values)}, {outcome}."
        )
    return {name: values for name, values in differing.items() if not getattr(options, name, None)}


def _check_is_same_run(saved: Progress, wanted: Progress, options: TrainingOptions) -> None:
    for name, value in wanted.fixed.items():
        # Data that had only numbers may have gained names.
        if (before := saved.fixed.get(name)) != value and not (name == "class_names" and before is None):
            raise InputError(
                f"the run in {options.out} has {name} {_as_text(before)}, but this command has {_as_text(value)}. "
                f"Resume with the run's own flags and data. {_INSTEAD}"
            )
    same_batch_flags = all(saved.flags[name] == wanted.flags[name] for name in ("--batch-size", "--global-batch-size"))
    if not same_batch_flags and saved.global_batch_size != wanted.global_batch_size:
        raise InputError(
            f"the run in {options.out} has a global batch of {saved.global_batch_size}, but this command asks for "
            f"{wanted.global_batch_size}. Resume with --global-batch-size {saved.global_batch_size}. {_INSTEAD}"
        )
    if saved.step > options.num_epochs * saved.steps_per_epoch:
        raise InputError(f"the run in {options.out} is already past --num-epochs {options.num_epochs}. Raise it.")


def _as_text(value: Any) -> str:
    return "none" if value is None else f"{value!s:.200}"
