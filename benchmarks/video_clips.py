"""Generated clips, for the video benchmarks and tests."""

import av
import numpy as np
from PIL import Image, ImageDraw

SIDE, LENGTH = 48, 16
_DOWN_AND_UP = [*range(0, LENGTH, 2), *range(LENGTH - 1, 0, -2)]
ORDERS = {
    "down": list(range(LENGTH)),
    "up": list(reversed(range(LENGTH))),
    "down_and_up": _DOWN_AND_UP,
    "up_and_down": [LENGTH - 1 - number for number in _DOWN_AND_UP],
}


def write_video(path, frames, codec="libx264", pixel_format="yuv420p", first_time=0, **options):
    """At 30 frames a second. `options` are the encoder's."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 30, options=options)
        encoder = stream.codec_context
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels))
            frame.pts = first_time + number
            if number == 0:
                encoder.width, encoder.height, encoder.pix_fmt = frame.width, frame.height, pixel_format
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_ordered_clips(root, scenes, seed, classes=tuple(ORDERS)):
    """Class folders. Every class has the same frames of every scene, so only their order tells the classes apart."""
    generator = np.random.default_rng(seed)
    for scene in range(scenes):
        frames = falling_disc(generator)
        for name in classes:
            # Lossless, or a frame's place in the file would show in its artefacts.
            write_video(root / name / f"{scene}.mp4", [frames[number] for number in ORDERS[name]], qp="0")
    return root


def falling_disc(generator):
    """The frames of a scene, whose ground, colour, size and path are random."""
    ground = Image.fromarray(generator.integers(0, 110, (6, 6, 3), np.uint8)).resize((SIDE, SIDE))
    colour, radius = tuple(generator.integers(150, 256, 3).tolist()), generator.uniform(5, 8)
    start, end = generator.uniform((14, 8), (34, 14)), generator.uniform((14, 34), (34, 40))
    frames = []
    for centre in np.linspace(start, end, LENGTH):
        ImageDraw.Draw(image := ground.copy()).ellipse([*(centre - radius), *(centre + radius)], fill=colour)
        frames.append(np.asarray(image))
    return frames
