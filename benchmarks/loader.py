"""Images per second on one core: paceline's loader against torchvision's ImageFolder with PIL transforms.

    python benchmarks/loader.py FOLDER_OF_CLASS_FOLDERS

Each loader has one worker process and delivers batches to this one, and both are pinned to the same core, so the
figures include reading, decoding, augmenting, batching and the hand-over. Short rounds alternate, so that both
meet the same noise, and each figure is the median over the rounds. On a busy machine, --cpu-time counts only the
seconds in which the two processes ran.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from io import BytesIO
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, RandomSampler
from torchvision import datasets, transforms

from paceline.data.images import Box
from paceline.data.images.dataset import ImageDataset, open_image_dataset
from paceline.data.loading import Examples, TrainingOrder, load_batches
from paceline.data.recordio import Record, write_records
from paceline.recipes.classify import Augmentation
from paceline.recipes.classify.transforms import training_examples, validation_examples
from paceline.recipes.task import Normalizer, resize

BATCH, SIDE, WARM_UP_BATCHES = 32, 224, 2
SHAPE = (3, SIDE, SIDE)
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CPU = torch.device("cpu")


Clock = Callable[[], float]


def cpu_seconds() -> float:
    """Of this process and its loader."""
    states = [Path(f"/proc/{child.pid}/stat").read_text() for child in multiprocessing.active_children()]
    ticks = sum(int(field) for state in states for field in state.rpartition(")")[2].split()[11:13])
    return time.process_time() + ticks / os.sysconf("SC_CLK_TCK")


def rate(batches: Iterable[Any], clock: Clock) -> float:
    arrivals = [clock() for _ in batches][WARM_UP_BATCHES - 1 :]
    return BATCH * (len(arrivals) - 1) / (arrivals[-1] - arrivals[0])


def torchvision_rate(folder: Path, steps: list[Any], count: int, clock: Clock) -> float:
    images = datasets.ImageFolder(folder, transforms.Compose(steps))
    sampler = RandomSampler(images, num_samples=count * BATCH)
    return rate(DataLoader(images, BATCH, sampler=sampler, num_workers=1), clock)


def paceline_rate(examples: Examples, count: int, clock: Clock, normalize: bool = False) -> float:
    samples = TrainingOrder(len(examples), BATCH, world_size=1, seed=0).batches(0, range(count))
    normalizer = Normalizer(CPU, [255 * each for each in MEAN], [255 * each for each in STD], channels_last=False)
    with load_batches(examples, samples, processes=1, device=CPU) as batches:
        return rate((normalizer(pixels) if normalize else pixels for pixels, _ in batches), clock)


def races(folder: Path, source: ImageDataset, packed: ImageDataset) -> dict[str, list[Callable[[int, Clock], float]]]:
    """For each row, torchvision's run and paceline's."""
    crop = [transforms.RandomResizedCrop(SIDE), transforms.RandomHorizontalFlip()]
    centre = [transforms.Resize(256), transforms.CenterCrop(SIDE)]
    floats = [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    jitter = transforms.ColorJitter(0.4, 0.4, 0.4)
    standard = training_examples(source, SHAPE, Augmentation(), skip_corrupt=False)
    from_records = training_examples(packed, SHAPE, Augmentation(), skip_corrupt=False)
    preset = training_examples(source, SHAPE, Augmentation(use_imagenet_data_augmentation=True), skip_corrupt=False)
    validation = validation_examples(source, SHAPE, SIDE / 256, skip_corrupt=False)
    rows = {
        "Standard augmentation": (crop + floats, standard, False),
        "The same, paceline reading a .rec": (crop + floats, from_records, False),
        "The same, paceline normalising on that core": (crop + floats, standard, True),
        "The same, torchvision keeping bytes too": ([*crop, transforms.PILToTensor()], standard, False),
        "ImageNet preset (torchvision without PCA noise)": ([*crop, jitter, *floats], preset, False),
        "Validation": (centre + floats, validation, False),
    }
    return {
        name: [partial(torchvision_rate, folder, steps), partial(paceline_rate, examples, normalize=normalize)]
        for name, (steps, examples, normalize) in rows.items()
    }


def compare_pixels(source: ImageDataset) -> str:
    """The same random crops through paceline and through Pillow, as torchvision calls it."""
    random, differences = Random(0), []
    for position in random.sample(range(len(source)), min(len(source), 200)):
        image = source.image(position)
        whole = Image.open(BytesIO(image.data)).convert("RGB")
        top, left, height, width = transforms.RandomResizedCrop.get_params(whole, [0.08, 1], [3 / 4, 4 / 3])
        box = Box(left, top, left + width, top + height)
        theirs = np.asarray(whole.crop(box).resize((SIDE, SIDE), Image.Resampling.BILINEAR), np.int16)
        differences.append(np.abs(theirs - resize(image.crop(box, (SIDE, SIDE)), (SIDE, SIDE))))
    return f"Pixels differ from Pillow's by {np.mean(differences):.3f} of 255 on average, at most {np.max(differences)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--batches", type=int, default=20, help="timed in each round")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--cpu-time", action="store_true", help="in place of the time on the clock")
    arguments = parser.parse_args()
    count, clock = WARM_UP_BATCHES + arguments.batches, cpu_seconds if arguments.cpu_time else time.perf_counter
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", "This DataLoader will create")

    source = open_image_dataset(arguments.folder, None)
    with tempfile.TemporaryDirectory() as scratch:
        path, sample = Path(scratch, "sample.rec"), range(0, len(source), 1 + len(source) // 2000)
        write_records(path, (Record(None, 0, 0, (0,), source.image(position).data) for position in sample))
        width, height = np.median([source.image(position).size for position in sample], axis=0)
        kilobytes = path.stat().st_size / len(sample) / 1000
        print(f"{len(source)} images, of median size {width:.0f} x {height:.0f}, {kilobytes:.0f} kB on average")
        print(compare_pixels(source))
        print("| Images per second | torchvision | paceline | Ratio (range) |\n|---|---|---|---|")
        for name, runs in races(arguments.folder, source, open_image_dataset(path, None)).items():
            rounds = [[run(count, clock) for run in runs] for _ in range(arguments.rounds)]
            theirs, ours = map(statistics.median, zip(*rounds, strict=True))
            ratios = [own / other for other, own in rounds]
            spread = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"| {name} | {theirs:.0f} | {ours:.0f} | {spread} |", flush=True)


if __name__ == "__main__":
    main()
