"""The multibox loss beside torchvision's, matching included, on the augmented boxes of a real data set.

    python -m benchmarks.multibox BCCD/ImageSets/Main/trainval.txt [--classes 20]

It times SSD300's 8,732 anchors, on a GPU if there is one, and checks that values and gradients are equal.
"""

import argparse
import statistics
import time
from pathlib import Path

import torch

from paceline.data.boxes import open_detection_dataset
from paceline.data.loading import TrainingOrder, load_batches
from paceline.recipes.detect.network import Ssd, describe
from paceline.recipes.detect.transforms import training_examples
from tests.support.multibox import ours, torchvisions, unpadded


def timed(loss, outputs, *targets):
    """Seconds for the loss and for the loss with its backward, then the values and the gradients."""
    marks = []

    def mark():
        if outputs[0].is_cuda:
            torch.cuda.synchronize()
        marks.append(time.perf_counter())

    mark()
    values = loss(*outputs, *targets)
    mark()
    gradients = torch.autograd.grad(values.sum(), outputs)
    mark()
    return (marks[1] - marks[0], marks[2] - marks[0]), (values, *gradients)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--classes", type=int, help="score more classes than the data has")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--batches", type=int, default=9)
    args = parser.parse_args()

    device, source = torch.device("cuda" if torch.cuda.is_available() else "cpu"), open_detection_dataset(args.data)
    facts = describe("resnet18", 300, for_coco=source.is_coco) | {"class_names": source.class_names}
    anchors, columns = Ssd(facts).anchors.to(device), 1 + (args.classes or len(source.class_names))
    samples = TrainingOrder(len(source), args.batch_size, 1, seed=0).batches(0, range(args.batches))
    torch.manual_seed(0)
    seconds = {"torchvision": [], "paceline": []}
    with load_batches(training_examples(source, 300), samples, processes=0, device=device) as batches:
        for _, boxes, labels in batches:
            outputs = [
                torch.randn(len(boxes), len(anchors), n, device=device, requires_grad=True) for n in (4, columns)
            ]
            their_seconds, theirs = timed(torchvisions, outputs, unpadded(boxes, labels), anchors)
            own_seconds, own = timed(ours, outputs, boxes, labels, anchors)
            torch.testing.assert_close(own, theirs)
            seconds["torchvision"].append(their_seconds)
            seconds["paceline"].append(own_seconds)

    print(f"{device}, {torch.get_num_threads()} threads, {columns - 1} classes; values and gradients are equal")
    for column, title in enumerate(("loss", "loss and backward")):
        theirs, own = (1000 * statistics.median(row[column] for row in rows) for rows in seconds.values())
        print(f"{title}: torchvision {theirs:.1f} ms, paceline {own:.1f} ms, {theirs / own:.1f}x")


if __name__ == "__main__":
    main()
