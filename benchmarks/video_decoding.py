"""Sampling 8 frames of a clip, against decoding the clip whole with PyAV.

    python benchmarks/video_decoding.py FOLDER --out DIR

It times every video under FOLDER, and two clips of five minutes that it makes once in DIR by looping the first MP4
among them. Both ways open the file and use one thread. "Whole" converts every frame to RGB; "whole, 8 to RGB" is told
beforehand which 8 are wanted and converts only those. The status is 1 if a target is missed against "whole".
"""

import argparse
import statistics
import sys
import time
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import av
from av.video.reformatter import VideoReformatter
from video_clips import write_video

from paceline.data.video import is_video_name, open_clip
from paceline.recipes.video.task import segment_frames

LONG_FRAMES = 5 * 60 * 30
# Key frames are as far apart as x264 puts them by default.
LONG_CLIPS = {
    "five_minutes_h264.mp4": {"codec": "libx264", "preset": "superfast", "g": "250"},
    "five_minutes_mpeg4.avi": {"codec": "mpeg4", "g": "250", "bf": "2"},
}


def sample(path):
    with open_clip(path) as clip:
        numbers = segment_frames(len(clip), 8)
        list(clip.frames(numbers))
    return numbers


def decode_whole(path, wanted=None):
    reformatter = VideoReformatter()
    with av.open(path) as container:
        container.streams.video[0].thread_count = 1
        for number, frame in enumerate(container.decode(video=0)):
            if wanted is None or number in wanted:
                reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()


def median_milliseconds(ways, rounds):
    """The methods alternate, so that a change in the machine's speed affects all of them."""
    times = [[] for _ in ways]
    for _ in range(rounds):
        for way, own in zip(ways, times, strict=True):
            start = time.perf_counter()
            way()
            own.append(1000 * (time.perf_counter() - start))
    return map(statistics.median, times)


def make_long_clips(source, out):
    for name, settings in LONG_CLIPS.items():
        if not (out / name).exists():
            with av.open(source) as container:
                frames = [frame.to_ndarray(format="rgb24") for frame in islice(container.decode(video=0), 300)]
            write_video(out / f"part_{name}", islice(cycle(frames), LONG_FRAMES), **settings).rename(out / name)
        yield out / name


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    clips = sorted(path for path in args.folder.rglob("*") if is_video_name(path.name))
    source = next((path for path in clips if path.suffix == ".mp4"), None) or sys.exit("FOLDER needs an MP4 file.")
    trials = [(path, 1, 9) for path in clips] + [(path, 3, 3) for path in make_long_clips(source, args.out)]

    print("| Clip | Sampling, ms | Whole | Whole, 8 to RGB |\n|---|---|---|---|")
    missed = False
    for path, target, rounds in trials:
        ways = [partial(sample, path), partial(decode_whole, path), partial(decode_whole, path, sample(path))]
        own, whole, frugal = median_milliseconds(ways, rounds)
        print(f"| {path.name} | {own:.1f} | {whole / own:.2f}x | {frugal / own:.2f}x |", flush=True)
        missed |= whole / own < target
    sys.exit(missed)


if __name__ == "__main__":
    main()
