"""The commands that load torch: `train`, `evaluate`, `predict`, `demo` and `serve`."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from io import TextIOWrapper
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Exit, Option

from paceline import log
from paceline.errors import PacelineError
from paceline.flags import command
from paceline.recipes import EvaluateOptions, PredictOptions, TrainingOptions
from paceline.recipes.classify import Augmentation, ClassifyOptions
from paceline.recipes.detect import DetectOptions
from paceline.recipes.video import VideoOptions

app = typer.Typer(help="Train a model, alone or under `paceline launch`.", no_args_is_help=True, rich_markup_mode=None)

Run = Annotated[Path, Argument(metavar="DIR", help="A run's --out folder, or a weights file that it wrote.")]


@app.command(no_args_is_help=True)
@command
def classify(options: ClassifyOptions, augmentation: Augmentation) -> None:
    """Train an image classifier. The flags are those of MXNet's train_imagenet.py."""
    augmentation = augmentation.resolved(options.image_shape)
    _fan_out_to_gpus(options)

    with importing_torch():
        from paceline.recipes.classify.task import Classification
        from paceline.recipes.trainer import train

    train(partial(Classification, options, augmentation), options)


@app.command(no_args_is_help=True)
@command
def detect(options: DetectOptions) -> None:
    """Train an object detector: SSD on a ResNet or VGG-16."""
    _fan_out_to_gpus(options)

    with importing_torch():
        from paceline.recipes.detect.task import Detection
        from paceline.recipes.trainer import train

    train(partial(Detection, options), options)


@app.command(no_args_is_help=True)
@command
def video(options: VideoOptions) -> None:
    """Train a video classifier: a ResNet with the Temporal Shift Module (TSM)."""
    _fan_out_to_gpus(options)

    with importing_torch():
        from paceline.recipes.trainer import train
        from paceline.recipes.video.task import VideoClassification

    train(partial(VideoClassification, options), options)


def _fan_out_to_gpus(options: TrainingOptions) -> None:
    """A worker with several GPUs runs its own command once for each, and exits."""
    if options.ranks_per_worker > 1 and not options.fanned_out:
        from paceline.launch import fan_out

        own_command = [sys.executable, "-m", "paceline", *sys.argv[1:], "--fanned-out"]
        raise Exit(fan_out(own_command, options.ranks_per_worker))


@command
def evaluate(run: Run, options: EvaluateOptions) -> None:
    """Score a trained model, alone or under `paceline launch`."""
    from paceline.recipes import inference

    inference.evaluate(run, options)


@command
def predict(run: Run, files: Annotated[list[Path], Argument(metavar="FILE...")], options: PredictOptions) -> None:
    """Print a trained model's answer for each file."""
    from paceline.recipes import inference

    if isinstance(sys.stdout, TextIOWrapper):  # a class's name need not fit the locale, nor a file's be valid text
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    status = 0
    for answer in inference.predict(run, files, options):
        if isinstance(answer, PacelineError):
            log.error(f"error: {answer}")
            status = answer.status
        else:
            print(answer, flush=True)
    raise Exit(status)


def demo(
    out: Annotated[Path | None, Option(help="Where to put the images and the run.  [default: a new folder]")] = None,
) -> None:
    """Generate some images and train on them with two local workers."""
    from paceline.recipes.demo import run_demo

    raise Exit(run_demo(out))


def serve() -> None:
    """Run one of a job's parameter servers until its workers have exited. `paceline launch -s` starts them for you.

    Reads MASTER_ADDR, MASTER_PORT, PACELINE_SERVERS, PACELINE_SERVER_RANK and PACELINE_SECRET.
    """
    with importing_torch():
        from paceline import server

    server.serve()


@contextmanager
def importing_torch() -> Iterator[None]:
    """Torch's objects last as long as the process, so the collector need not walk them: now, in training or at exit."""
    if "torch" in sys.modules:  # Another program called this command, so its collector is left alone.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
