"""The training loop that all recipes share."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from functools import partial
from typing import NoReturn

import torch
import torch.distributed as dist

from paceline import telemetry
from paceline.checkpoint import Checkpoints
from paceline.checkpoint.stopping import Decision, SaveVote, Terminated
from paceline.comm.channels import is_connection_error
from paceline.data.loading import Batch, TrainingOrder, load_batches
from paceline.errors import DiskError, InputError, PacelineError, PeerLostError
from paceline.files import write_atomically
from paceline.recipes import TrainingOptions, run_folder
from paceline.recipes.task import Task, validate
from paceline.recipes.trainer import devices
from paceline.recipes.trainer.devices import (
    count_fitting_examples,
    count_micro_batches,
    count_own_micro_batches,
    split_batch,
)
from paceline.recipes.trainer.feeds import BalancedShares, Feed, dynamic_shares, lockstep_shares, repeat_batch
from paceline.recipes.trainer.progress import Meter, MetricsLogger, Progress, print_progress, run_summary
from paceline.recipes.trainer.resume import (
    check_folders,
    classes_to_keep,
    describe_run,
    find_saved,
    is_resuming,
    resume_run,
    start_new_run,
)
from paceline.recipes.trainer.updaters import EngineUpdater, StoreUpdater, Updater, choose_dtype, make_schedule
from paceline.recipes.trainer.weights import serialize_weights
from paceline.recording.recorder import Recorder, recording
from paceline.runtime import process
from paceline.runtime.job import Job


def train(make_task: Callable[[torch.device, list[str] | None], Task], options: TrainingOptions) -> None:
    """Join the job and train to the end. Every rank calls it. `make_task` takes any classes that the run must keep."""
    job = devices.join(options.gpus)
    if not options.test_io:
        check_folders(job, options)
    torch.backends.cudnn.benchmark = True
    torch.manual_seed(options.seed)
    task = make_task(job.device, None)
    progress = describe_run(job, task, options)
    if options.test_io:
        time_loader(job, task, options, progress.global_batch_size)
        return
    checkpoints = Checkpoints(options.out / run_folder.CHECKPOINTS)
    saved = find_saved(checkpoints, options) if is_resuming(options) else None
    if saved is not None:
        if class_names := classes_to_keep(saved, progress):
            task = make_task(job.device, class_names)
        options, progress = resume_run(job, task, options, saved), saved
    try:
        if saved is None:
            options, progress = start_new_run(job, task, options)
        with recording(options.out, job.device, first_step=progress.step) as recorder:
            training = _Training(job, task, options, progress, checkpoints, recorder)
            torch.manual_seed(options.seed + 1 + job.rank)  # each rank drops out different units
            if saved is not None:
                checkpoints.restore(step=saved.step, model=task.predictor.model, updater=training.updater)
            elif not options.benchmark:
                checkpoints.lock()  # only now, so that a command with a mistake in it leaves nothing behind
            training.run()
        if job.device.type == "cuda":  # Otherwise NCCL warns of a leak. It comes after the engine's last slices.
            process.at_exit(lambda: dist.destroy_process_group() if dist.is_initialized() else None, priority=-1)
    except torch.OutOfMemoryError as error:
        raise PacelineError(
            f"rank {job.rank} ran out of memory on {job.device}. Pass a smaller --micro-batch-size, with --resume."
        ) from error
    except RuntimeError as error:
        if not is_connection_error(error):
            raise
        # A traceback from each of the other ranks would bury the one line of the rank that failed.
        raise PeerLostError(
            f"rank {job.rank} lost its connection to the job. Look for another rank's error. The error was: {error}"
        ) from error


class _Training:
    def __init__(
        self,
        job: Job,
        task: Task,
        options: TrainingOptions,
        progress: Progress,
        checkpoints: Checkpoints,
        recorder: Recorder,
    ) -> None:
        self.job, self.task, self.options, self.progress, self.checkpoints = job, task, options, progress, checkpoints
        self.order = TrainingOrder(len(task.training_set), progress.global_batch_size, progress.shares, options.seed)
        self.steps = range(progress.step, options.num_epochs * self.order.steps_per_epoch)
        self.recorder, recorder.record.planned_steps = recorder, self.steps.stop
        self.load = partial(load_batches, task.training_set, processes=options.data_nthreads, device=job.device)
        dtype = choose_dtype(options, job.device)
        self.autocast = partial(torch.autocast, job.device.type, dtype, enabled=dtype != torch.float32)
        self.shares = [self.order.share(share) for share in range(progress.shares)]

        self.updates_per_step = progress.shares if options.asynchronous else 1
        self.schedule = make_schedule(
            options,
            examples_per_update=progress.global_batch_size / self.updates_per_step,
            updates_per_epoch=self.order.steps_per_epoch * self.updates_per_step,
        )
        self.updater: Updater = (
            StoreUpdater(job, task, options, progress, self.schedule, recorder)
            if options.updates_on_store
            else EngineUpdater(job, task, options, progress, self.schedule, dtype)
        )
        # Only now, since NCCL has taken its share of the GPU's memory.
        progress.micro_batches = progress.micro_batches or self._count_micro_batches()
        task.check_batch_size(min(self.shares) // progress.micro_batches)
        self.balance = BalancedShares(self.order, self.steps, job.device) if options.balance else None
        with self.autocast():
            self.fitting = count_fitting_examples(task, self._load_first) if self.balance else 0
        self.meter = Meter(task.metric_names, job.device)
        save_seconds = 0 if options.benchmark else 60 * options.checkpoint_minutes
        self.vote = SaveVote(in_lockstep=not options.asynchronous, save_seconds=save_seconds)
        self.logger = MetricsLogger(options, progress, self._rate_of_step)
        for line in run_summary(job, task, options, progress, dtype):
            print_progress(line)

    def run(self) -> None:
        with closing(self.logger), self.vote.listening(), self._open_feed() as feed:
            run_folder.hide_from_git(self.options.out)
            if self.progress.validation_is_due:
                self._end_epoch()
            elif not self.steps:
                self._write_weights()
            self.meter.restart()
            for step in self.steps:
                if self.balance:
                    with self.meter.part("network"):
                        self.balance.begin_step()
                while batch := self._fetch(feed, step):
                    self._train_on(batch)
                self.progress.step = step + 1
                self._end_step(step + 1)
            self.checkpoints.wait()

    def _fetch(self, feed: Feed, step: int) -> Batch | None:
        with self.meter.part("data"):
            return feed(step)

    def _train_on(self, batch: Batch) -> None:
        self.task.predictor.model.train()
        count = self.progress.micro_batches
        if self.balance:  # A worker with less memory then splits its share further, and so gets a smaller one.
            count = count_own_micro_batches(len(batch[0]), self.fitting, self.options.micro_batch_size)
        with self.meter.part("forward"):
            pieces = split_batch(self.task.prepare(batch), count)
        for piece in pieces:
            with self.meter.part("forward"), self.autocast():
                metrics = self.task.loss(piece)
            timing = self.balance.timing_backward(metrics["loss"], len(piece[0])) if self.balance else nullcontext()
            with self.meter.part("backward"), timing:
                self.updater.backward(metrics["loss"], len(piece[0]), last=piece is pieces[-1])
            self.meter.add(metrics, len(piece[0]))
        with self.meter.part("update"):
            self.updater.step()
        self.recorder.end_step()  # No optimizer steps here if the store updates, or if float16 has overflowed.
        self.meter.count_batch()

    def _end_step(self, step: int) -> None:
        examples_per_round = self.progress.global_batch_size * self.job.world_size / self.progress.shares
        telemetry.report_progress(step, self.steps.stop, self.meter.own_batches_per_second() * examples_per_round)
        ends_epoch, is_last = step % self.order.steps_per_epoch == 0, step == self.steps.stop
        saves = is_last or bool(self.options.checkpoint_steps and step % self.options.checkpoint_steps == 0)
        with self.meter.part("network"):
            decision = self.vote.cast(step, ranks_synchronize=ends_epoch or saves)
        stops = decision is Decision.STOP and not is_last
        saves |= decision is not Decision.CONTINUE
        if ends_epoch or saves:
            with self.meter.part("update"):
                self.updater.finish()
        if saves or self.logger.is_line_due(step):
            self.meter.close(step)
        # Waiting for the loss keeps a run that has diverged out of the checkpoints.
        for last_step, interval in self.meter.completed(wait=ends_epoch or saves):
            self.logger.measured(last_step, interval)
        self.progress.validation_is_due = ends_epoch
        if stops:
            self._stop()
        if ends_epoch:
            self._end_epoch(saves=saves)
            self.meter.restart()
        elif saves:
            self._save()

    @telemetry.span("pause")
    def _end_epoch(self, *, saves: bool = True) -> None:
        step = self.progress.step
        self._write_weights()
        score = self._validate()
        self.progress.validation_is_due = False
        if saves or step // self.order.steps_per_epoch % self.options.save_period == 0:
            self._save(score)

    def _validate(self) -> float | None:
        if self.task.validation_set is None:
            return None
        start_seconds = time.perf_counter()

        def should_continue(evaluated: int) -> bool:
            # Without progress reports, the launcher would treat a long validation as a stall.
            speed = evaluated * self.job.world_size / (time.perf_counter() - start_seconds)
            telemetry.report_progress(self.progress.step, self.steps.stop, speed)
            return not self.vote.signalled

        try:
            scores = validate(
                self.job,
                self.task.predictor,
                self.task.validation_set,
                batch_size=max(self.shares) // self.progress.micro_batches,
                processes=self.options.data_nthreads,
                should_continue=should_continue,
            )
        except (DiskError, InputError):
            self._save()  # so that a validation example that cannot be read does not cost the epoch
            self.checkpoints.wait()
            raise
        if scores is None:
            self._stop()
        self.logger.validated(self.progress.step, scores)
        return next(iter(scores.by_name.values()))

    @telemetry.span("pause")
    def _save(self, score: float | None = None) -> None:
        if not self.options.benchmark:
            stateful = {"run": self.progress, "model": self.task.predictor.model, "updater": self.updater}
            self.checkpoints.save(self.progress.step, score=score, **stateful)
            self.vote.restart_clock()

    def _stop(self) -> NoReturn:
        self._save()
        self.checkpoints.wait()
        saved = "" if self.options.benchmark else " A checkpoint is saved: add --resume to continue."
        raise Terminated(f"stopped by SIGTERM after step {self.progress.step}.{saved}")

    def _write_weights(self) -> None:
        options, epochs_done = self.options, self.progress.step // self.order.steps_per_epoch
        if self.job.rank != 0 or options.benchmark:
            return
        if options.model_prefix and (epochs_done % options.save_period == 0 or epochs_done == options.num_epochs):
            path = run_folder.epoch_weights(options.model_prefix, epochs_done)
            write_atomically(path, serialize_weights(self.task.predictor), run_folder.WHEN_FULL)
            print_progress(f'Saved checkpoint to "{path}"')
        if epochs_done == options.num_epochs:
            path = options.out / run_folder.WEIGHTS
            write_atomically(path, serialize_weights(self.task.predictor), run_folder.WHEN_FULL)
            print_progress(f"Saved the weights to {path}")

    def _open_feed(self) -> AbstractContextManager[Feed]:
        load = repeat_batch(self._load_first(max(self.shares))) if self.options.benchmark else self.load
        if isinstance(self.updater, StoreUpdater) and self.options.asynchronous:
            return dynamic_shares(load, self.order, self.steps, self.updater.next_batch_number)
        samples = self.balance.samples() if self.balance else self.order.batches(self.job.rank, self.steps)
        return lockstep_shares(load, samples, self.steps.start)

    def _load_first(self, examples: int) -> Batch:
        with self.load([self.order.part(0, range(examples))], processes=0) as batches:
            return next(batches)

    def _count_micro_batches(self) -> int:
        with self.autocast():
            return count_micro_batches(self.task, self._load_first, self.shares, self.options.micro_batch_size)

    def _rate_of_step(self, step: int) -> float:
        return self.schedule(step * self.updates_per_step)


def time_loader(job: Job, task: Task, options: TrainingOptions, global_batch_size: int) -> None:
    order = TrainingOrder(len(task.training_set), global_batch_size, job.world_size, options.seed)
    samples = order.batches(job.rank, range(order.steps_per_epoch))
    logged_step, logged_seconds = 0, time.perf_counter()
    with load_batches(task.training_set, samples, processes=options.data_nthreads, device=job.device) as batches:
        for step, _ in enumerate(batches, start=1):
            if step % options.disp_batches == 0 or step == order.steps_per_epoch:
                dist.all_reduce(torch.zeros(()))  # so that the speed is that of the slowest rank
                speed = (step - logged_step) * global_batch_size / (time.perf_counter() - logged_seconds)
                print_progress(f"Batch [{step}]\tSpeed: {speed:.2f} samples/sec")
                telemetry.report_progress(step, order.steps_per_epoch, speed)
                logged_step, logged_seconds = step, time.perf_counter()
