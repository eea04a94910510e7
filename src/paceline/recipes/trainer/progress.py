"""A run's progress: how it is measured over all ranks, logged, and kept in checkpoints.

All metrics are the whole job's, and the printed lines have the format of MXNet's.
"""

import json
import math
import socket
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from paceline import log, telemetry
from paceline.comm.streams import DeviceEvent, wait_for_current_stream
from paceline.errors import InputError, PacelineError
from paceline.files import writing
from paceline.flags import flag_name
from paceline.recipes import TrainingOptions
from paceline.recipes.run_folder import TENSORBOARD, WHEN_FULL, MetricsFile
from paceline.recipes.task import Scores, Task
from paceline.runtime import sitehook
from paceline.runtime.job import Job

PARTS = ("data", "forward", "backward", "network", "update")

FORMAT_VERSION = 1
_MAY_DIFFER_BETWEEN_RANKS = {"gpus", "data_nthreads", "fanned_out", "resume"}


class Totals(NamedTuple):
    """Each metric's sum over all ranks' examples, and each part's over their batches. Successive ones add up."""

    examples: float = 0
    batches: float = 0
    seconds: float = 0
    sums: dict[str, float] = {}  # noqa: RUF012 (never changed in place)

    def plus(self, later: "Totals") -> "Totals":
        sums = {name: self.sums.get(name, 0) + value for name, value in later.sums.items()}
        return Totals(self.examples + later.examples, self.batches + later.batches, self.seconds + later.seconds, sums)

    @property
    def means(self) -> dict[str, float]:
        return {name: value / self.examples for name, value in self.sums.items() if name not in PARTS}

    @property
    def part_seconds(self) -> dict[str, float]:
        return {name: self.sums[name] / self.batches for name in PARTS}


class _Part(NamedTuple):
    name: str
    start: DeviceEvent
    end: DeviceEvent
    waited_seconds: float


class _ClosedInterval(NamedTuple):
    step: int
    totals: Tensor
    work: dist.Work


class Meter:
    """No rank waits for another in order to be measured, so an interval's totals may arrive some steps late."""

    def __init__(self, metric_names: list[str], device: torch.device) -> None:
        self._metric_names, self._device = metric_names, device
        self._closed: deque[_ClosedInterval] = deque()
        self.restart()

    def restart(self) -> None:
        self._sums = torch.zeros(len(self._metric_names), device=self._device)
        self._examples = self._batches = 0
        self._parts: list[_Part] = []
        self._part_seconds = dict.fromkeys(PARTS, 0.0)
        self._start_seconds = time.perf_counter()

    @contextmanager
    def part(self, name: str) -> Iterator[None]:
        """Time a part of the step. Whatever it waits for the network is counted as that."""
        start, waited_before = DeviceEvent(self._device), telemetry.waited_seconds
        with telemetry.span(name):
            yield
        self._parts.append(_Part(name, start, DeviceEvent(self._device), telemetry.waited_seconds - waited_before))

    def add(self, metrics: dict[str, Tensor], examples: int) -> None:
        self._sums.add_(torch.stack([metrics[name].detach().float() for name in self._metric_names]), alpha=examples)
        self._examples += examples

    def count_batch(self) -> None:
        self._batches += 1
        self._absorb_parts()

    def own_batches_per_second(self) -> float:
        return self._batches / (time.perf_counter() - self._start_seconds)

    def close(self, step: int) -> None:
        """End the interval after `step`, and begin the next. Every rank calls it, for the same steps."""
        wait_for_current_stream(self._device)
        self._absorb_parts()
        sums = [*self._sums.tolist(), *self._part_seconds.values()]
        seconds = (time.perf_counter() - self._start_seconds) / dist.get_world_size()
        totals = torch.tensor([self._examples, self._batches, seconds, *sums], dtype=torch.float64)
        self._closed.append(_ClosedInterval(step, totals, dist.all_reduce(totals, async_op=True)))
        self.restart()

    def completed(self, *, wait: bool) -> Iterator[tuple[int, Totals]]:
        """Each closed interval that all ranks have reported on, once, with its last step."""
        while self._closed and (wait or self._closed[0].work.is_completed()):
            step, totals, work = self._closed.popleft()
            work.wait()
            examples, batches, seconds, *sums = totals.tolist()
            yield step, Totals(examples, batches, seconds, dict(zip([*self._metric_names, *PARTS], sums, strict=True)))

    def _absorb_parts(self) -> None:
        passed = list(takewhile(lambda part: part.end.has_passed(), self._parts))
        del self._parts[: len(passed)]
        for name, start, end, waited_seconds in passed:
            seconds = end.seconds_since(start)
            self._part_seconds["network"] += min(waited_seconds, seconds)
            self._part_seconds[name] += max(seconds - waited_seconds, 0)


@dataclass
class Progress:
    """The position of a run. Checkpoints store the fields by name, so none may be renamed."""

    fixed: dict[str, Any] = field(default_factory=dict)  # what no resumed run may change
    flags: dict[str, Any] = field(default_factory=dict)
    # The task's choice when the run began. Older checkpoints lack it.
    defaults: dict[str, Any] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)  # the predictor's
    data_val: str | None = None
    data_val_from_out: str | None = None  # the same path, relative to --out; not in every checkpoint

    world_size: int = 1
    global_batch_size: int = 0
    steps_per_epoch: int = 0
    shares: int = 1  # of a global batch: one for each rank, unless an asynchronous run resumed with other ranks
    micro_batches: int = 0  # 0 until they are counted

    step: int = 0
    validation_is_due: bool = False
    logged_step: int = 0
    unlogged: Totals = field(default_factory=Totals)
    epoch_so_far: Totals = field(default_factory=Totals)
    # All of metrics.jsonl, because the host that wrote it may be the one that is lost.
    metrics: str = ""

    def state_dict(self) -> dict[str, Any]:
        completed = {"unlogged": list(self.unlogged), "epoch_so_far": list(self.epoch_so_far)}
        return {"format_version": FORMAT_VERSION} | vars(self) | completed

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["format_version"] > FORMAT_VERSION:
            raise InputError("a newer paceline saved this run. Upgrade paceline to use it.")
        vars(self).update({entry.name: state[entry.name] for entry in fields(self) if entry.name in state})
        self.unlogged, self.epoch_so_far = Totals(*state["unlogged"]), Totals(*state["epoch_so_far"])


def shared_flags(options: TrainingOptions) -> dict[str, Any]:
    """What must be the same on all ranks, as JSON values. Hosts may keep their files in different places."""
    return {
        flag_name(name): list(value) if isinstance(value, tuple) else True if isinstance(value, Path) else value
        for name, value in vars(options).items()
        if name not in _MAY_DIFFER_BETWEEN_RANKS
    }


def print_progress(line: str) -> None:
    """Print a line of the job's progress to stdout, on rank 0 only. Warnings go through `paceline.log`."""
    if dist.get_rank() == 0:
        print(line, flush=True)


class MetricsLogger:
    """Every rank keeps count in `progress`. Only rank 0 writes, since hosts may or may not share a disk."""

    def __init__(self, options: TrainingOptions, progress: Progress, rate_of_step: Callable[[int], float]) -> None:
        self._options, self._progress = options, progress
        self._steps_per_epoch, self._rate_of_step = progress.steps_per_epoch, rate_of_step
        self._file = MetricsFile(options.out, progress.metrics) if dist.get_rank() == 0 else None
        self._tensorboard: TensorBoardWriter | None = None
        self._has_tensorboard = find_spec("tensorboard") is not None
        if self._file and not self._has_tensorboard:
            log.warning("no TensorBoard files will be written. To get them, run `pip install tensorboard`.")

    def is_line_due(self, step: int) -> bool:
        return step % self._steps_per_epoch % self._options.disp_batches == 0

    def measured(self, step: int, interval: Totals) -> None:
        """Record the interval that ends with `step`."""
        progress = self._progress
        if not math.isfinite(loss := interval.means["loss"]):
            raise PacelineError(
                f"training has diverged: the loss is {loss} by step {step}, "
                f"at a rate of {self._rate_of_step(step):g}. Try a smaller --lr."
            )
        progress.unlogged = progress.unlogged.plus(interval)
        progress.epoch_so_far = progress.epoch_so_far.plus(interval)
        if self.is_line_due(step):
            self._log_interval(step, progress.unlogged)
            progress.unlogged, progress.logged_step = Totals(), step
        if step % self._steps_per_epoch == 0:
            self._log_epoch(step, progress.epoch_so_far)
            progress.epoch_so_far = Totals()

    def validated(self, step: int, scores: Scores) -> None:
        epoch = self._epoch_of(step)
        for line in scores.lines():
            print_progress(f"Epoch[{epoch}] {line}")
        self._write({"event": "validation", "epoch": epoch, "step": step, "examples": scores.examples} | scores.by_name)

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _log_interval(self, step: int, interval: Totals) -> None:
        epoch, rate, speed = self._epoch_of(step), self._rate_of_step(step), interval.examples / interval.seconds
        first, last = (count - epoch * self._steps_per_epoch for count in (self._progress.logged_step, step))
        means = "".join(f"\t{name}={value:f}" for name, value in interval.means.items())
        parts = ", ".join(f"{name} {1000 * seconds:.0f}" for name, seconds in interval.part_seconds.items())
        print_progress(
            f"Epoch[{epoch}] Batch [{first}-{last}]\tSpeed: {speed:.2f} samples/sec{means}\tlr={rate:g}"
            f"\tms a step: {parts}"
        )
        line = {"event": "train", "epoch": epoch, "step": step, **interval.means, "lr": rate}
        timings = {f"{name}_seconds": round(seconds, 6) for name, seconds in interval.part_seconds.items()}
        self._write(line | {"samples_per_second": speed} | timings)

    def _log_epoch(self, step: int, interval: Totals) -> None:
        epoch = self._epoch_of(step)
        for name, value in interval.means.items():
            print_progress(f"Epoch[{epoch}] Train-{name}={value:f}")
        print_progress(f"Epoch[{epoch}] Time cost={interval.seconds:.3f}")
        if epoch + 1 in self._options.step_epochs and epoch + 1 < self._options.num_epochs:
            print_progress(f"Update[{step + 1}]: Change learning rate to {self._rate_of_step(step + 1):0.5e}")

    def _epoch_of(self, step: int) -> int:
        return (step - 1) // self._steps_per_epoch

    def _write(self, line: dict[str, Any]) -> None:
        if self._file is None:
            return
        text = json.dumps(line) + "\n"
        self._file.append(text)
        self._progress.metrics += text
        if self._has_tensorboard and self._tensorboard is None:
            self._tensorboard, text = TensorBoardWriter(self._options.out / TENSORBOARD), self._progress.metrics
        if self._tensorboard:
            self._tensorboard.add(map(json.loads, text.splitlines()))


class TensorBoardWriter:
    """Replaces earlier files, whose last steps a resumed run takes again.

    TensorBoard's own `Writer` works on a thread, which prints a traceback on a full disk and can hang `flush`.
    """

    def __init__(self, folder: Path) -> None:
        from tensorboard.compat.proto.event_pb2 import Event  # an optional dependency

        self._path = folder / f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}"
        with writing(folder, WHEN_FULL):
            folder.mkdir(exist_ok=True)
            for earlier in folder.glob("events.out.tfevents.*"):
                earlier.unlink()
        self._append([Event(wall_time=time.time(), file_version="brain.Event:2")])

    def add(self, lines: Iterable[dict[str, Any]]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.plugins.scalar.summary_v2 import scalar_pb

        self._append(
            Event(wall_time=time.time(), step=line["step"], summary=scalar_pb(f"{line['event']}/{name}", line[name]))
            for line in lines
            for name in sorted(line.keys() - {"event", "epoch", "step"})
        )

    def _append(self, events: Iterable[Any]) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter

        with writing(self._path, WHEN_FULL), self._path.open("ab") as file:
            for event in events:
                RecordWriter(file).write(event.SerializeToString())


def run_summary(
    job: Job, task: Task, options: TrainingOptions, progress: Progress, dtype: torch.dtype
) -> Iterator[str]:
    total, examples = progress.global_batch_size, len(task.training_set)
    fewest, most = total // progress.shares, math.ceil(total / progress.shares)
    workers = f"{progress.shares} {job.device.type} worker{'s' * (progress.shares > 1)}"
    share = f"{most}" if fewest == most else f"{fewest} or {most}"
    yield f"Batch: {share} per worker x {workers} = {total} global; steps per epoch: {progress.steps_per_epoch}"
    if options.batch_size and "batch_size" not in progress.defaults and job.world_size > options.ranks_per_worker:
        yield f"--batch-size is each worker's. For {options.batch_size} in all, pass --global-batch-size instead."
    if options.balance:
        yield "The shares will follow the workers' speeds. Each worker splits its own if it does not fit in memory."
    elif progress.micro_batches > 1:
        why = "is over --micro-batch-size" if options.micro_batch_size else "does not fit in memory"
        yield (
            f"A batch of {most} {why}, so every worker splits its own into {progress.micro_batches} micro-batches "
            f"of up to {math.ceil(most / progress.micro_batches)} and adds their gradients."
        )
    if examples < total:
        yield f"The {examples} training examples do not fill a global batch, so each step repeats some."
    yield f"{task.summary}; --dtype {str(dtype).removeprefix('torch.')}"
    if defaults := [_format_flag(*pair) for pair in progress.defaults.items() if pair in vars(options).items()]:
        yield f"Fine-tuning with {' '.join(defaults)}"
    yield from task.notes
    if options.asynchronous:
        bound = "no bound" if options.max_staleness is None else f"a bound of {options.max_staleness}"
        yield f"The store updates the weights for each worker's batch as it arrives, with {bound} on staleness."
    elif options.updates_on_store:
        yield "The store runs the optimizer and the schedule."
    if options.updates_on_store and options.max_grad_norm:
        yield f"Each worker clips its own gradient to a norm of {options.max_grad_norm:g}, not the average of all."


def _format_flag(name: str, value: str | float) -> str:
    return f"{flag_name(name)} {value if isinstance(value, str) else format(value, 'g')}"


sitehook.declare_communication_code(__file__)
