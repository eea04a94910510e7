"""The commands that load torch: `train`, `evaluate`, `predict`, `demo` and `serve`."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from functools import partial
from io import TextIOWrapper
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Exit, Option

from paceline import log
from paceline.errors import InputError, PacelineError
from paceline.flags import command, parse_numbers
from paceline.recipes import TrainingOptions
from paceline.recipes.classify import Augmentation, ClassifyOptions
from paceline.recipes.detect import DetectOptions
from paceline.recipes.video import VideoOptions

app = typer.Typer(help="Train a model, alone or under `paceline launch`.", no_args_is_help=True, rich_markup_mode=None)

Run = Annotated[Path, Argument(metavar="DIR", help="A run's --out folder, or a weights file that it wrote.")]
Best = Annotated[bool, Option("--best", help="Use the checkpoint that validated best, not the last weights.")]
Gpus = Annotated[
    str | None, Option(metavar="N", help="""One GPU's number, or "" for the CPU.  [default: a GPU, if any]""")
]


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


class Orientation(StrEnum):
    UPRIGHT = "upright"
    STORED = "stored"


def read_gpus(typed: str | None) -> tuple[int, ...] | None:
    gpus = None if typed is None else parse_numbers("--gpus", typed, int)
    if gpus and len(gpus) > 1:
        raise InputError(f"--gpus must name one GPU, because this command uses one per process, but got {typed}.")
    return gpus


def evaluate(
    run: Run,
    data_val: Annotated[Path | None, Option(help="The examples.  [default: the run's own]")] = None,
    best: Best = False,
    batch_size: Annotated[int, Option(min=1, max=2**16, help="For each worker.")] = 32,
    data_nthreads: Annotated[int, Option(min=0, max=256, help="Processes that load examples.")] = 4,
    skip_corrupt: Annotated[bool, Option("--skip-corrupt", help="Skip corrupt examples with a warning.")] = False,
    box_orientation: Annotated[
        Orientation | None, Option(help="How a detector's boxes were drawn on images with EXIF rotation.")
    ] = None,
    gpus: Gpus = None,
) -> None:
    """Score a trained model, alone or under `paceline launch`."""
    from paceline.recipes import inference

    inference.evaluate(
        run,
        data_val,
        read_gpus(gpus),
        best=best,
        batch_size=batch_size,
        processes=data_nthreads,
        skip_corrupt=skip_corrupt,
        box_orientation=box_orientation,
    )


def predict(
    run: Run,
    files: Annotated[list[Path], Argument(metavar="FILE...")],
    best: Best = False,
    out: Annotated[Path, Option(metavar="DIR", help="Where a detector's drawings go.")] = Path("predictions"),
    min_score: Annotated[float, Option(min=0, max=1, help="A detector shows boxes of at least this score.")] = 0.5,
    box_orientation: Annotated[
        Orientation, Option(help="The coordinates of a detector's boxes for an image with EXIF rotation.")
    ] = Orientation.UPRIGHT,
    gpus: Gpus = None,
) -> None:
    """Print a trained model's answer for each file."""
    from paceline.recipes import inference
    from paceline.recipes.task import PredictOptions

    if isinstance(sys.stdout, TextIOWrapper):  # a class's name need not fit the locale, nor a file's be valid text
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    status = 0
    predict_options = PredictOptions(out, min_score)
    for answer in inference.predict(
        run, files, predict_options, read_gpus(gpus), best=best, box_orientation=box_orientation
    ):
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
