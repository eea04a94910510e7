"""Sampled frames are compared with those of a plain decode of the whole file."""

import struct
import sys
import tracemalloc
from pathlib import Path
from random import Random

import av
import numpy as np
import pytest

from benchmarks.video_clips import write_video
from paceline.data.images import CorruptDataError
from paceline.data.video import open_clip
from paceline.data.video.dataset import find_in_class_folders
from paceline.errors import InputError
from paceline.recipes.video.task import Window
from tests.support import needs
from tests.support.images import blotches, encode, make_tree, whole

REAL_LENGTHS = {
    "ucf101/v_ApplyEyeMakeup_g01_c01.avi": 164,
    "ucf101/v_SoccerJuggling_g23_c01.avi": 240,
    "ucf101/v_SoccerJuggling_g24_c01.avi": 251,
    "hmdb51/RATRACE_wave_f_nm_np1_fr_goo_37.avi": 72,
    "hmdb51/SchoolRulesHowTheyHelpUs_wave_f_nm_np1_ba_med_0.avi": 74,
    "hmdb51/TrumanShow_wave_f_nm_np1_fr_med_26.avi": 48,
    "hmdb51/hmdb51_Turnk_r_Pippi_Michel_cartwheel_f_cm_np2_le_med_6.avi": 83,
    "kinetics400/R6llTwEh07w.mp4": 303,
    "kinetics400/SOX5yA1l24A.mp4": 332,
    "kinetics400/WUzgd7C1pWA.mp4": 327,
    "other/part_0.mp4": 32,
}
B_FRAMES = {"g": "12", "bf": "2"}
OPEN_GROUPS = {"x264-params": "open-gop=1:keyint=12:b-adapt=0:bframes=3:scenecut=0"}
ENCODINGS = {
    "h264.mp4": B_FRAMES,
    "open_groups.mp4": OPEN_GROUPS,
    "open_groups.mkv": OPEN_GROUPS,
    "open_groups.ts": OPEN_GROUPS,
    "trimmed_by_an_edit_list.mov": B_FRAMES | {"first_time": -5},
    "h264.avi": B_FRAMES,
    "h264.flv": B_FRAMES,
    "mpeg4.avi": B_FRAMES | {"codec": "mpeg4"},
    "mpeg2.mpg": B_FRAMES | {"codec": "mpeg2video"},
    "wmv2.wmv": {"codec": "wmv2", "g": "12"},
    "vp9.webm": {"codec": "libvpx-vp9", "g": "12", "deadline": "realtime"},
    "hevc.mp4": {"codec": "libx265", "x265-params": "keyint=12:log-level=0:pools=none"},
    "phone.3gp": B_FRAMES,
    "camcorder.m2ts": B_FRAMES,
    "dvd.vob": B_FRAMES | {"codec": "mpeg2video"},
    "ten_bits.mkv": {"codec": "ffv1", "pixel_format": "yuv420p10le"},
}


def panning(length):
    scene = np.asarray(blotches(264, 48))
    return (scene[:, 2 * (number % 100) :][:, :64] for number in range(length))


def decode_whole(path):
    with av.open(path) as container:
        yield from container.decode(video=0)


def sample(path, numbers):
    with open_clip(path) as clip:
        return len(clip), [whole(frame) for frame in clip.frames(numbers)]


def assert_samples_are_exact(path, length, numbers):
    wanted = {n: frame.to_ndarray(format="rgb24") for n, frame in enumerate(decode_whole(path)) if n in numbers}
    found_length, frames = sample(path, numbers)
    assert found_length == length
    assert [n for n, frame in zip(numbers, frames, strict=True) if not np.array_equal(frame, wanted[n])] == []


@pytest.mark.parametrize(("name", "length"), REAL_LENGTHS.items())
def test_real_clips_give_the_frames_of_a_whole_decode(name, length):
    numbers = sorted([0, length - 1, *Random(0).sample(range(length), 8)])
    assert_samples_are_exact(needs.shared(f"data/videos/{name}"), length, numbers)


@pytest.mark.parametrize("name", ENCODINGS)
def test_any_container_and_codec_gives_the_frames_of_a_whole_decode(tmp_path, name):
    path = write_video(tmp_path / name, panning(50), **ENCODINGS[name])
    length = 50 + ENCODINGS[name].get("first_time", 0)
    for numbers in [list(range(length)), [11, 11, 25, 35, 44], [length - 1]]:
        assert_samples_are_exact(path, length, numbers)


def test_a_clip_whose_tags_are_not_utf8_is_read(tmp_path):
    path = write_video(tmp_path / "old.avi", panning(5), codec="mpeg4")
    tagged = path.read_bytes()
    assert b"Lavf" in tagged  # the tag that names the muxer
    path.write_bytes(tagged.replace(b"Lavf", "Café".encode("latin-1")))
    assert_samples_are_exact(path, 5, [0, 4])


def test_a_long_clip_costs_few_decoded_frames_and_little_memory(tmp_path, monkeypatch):
    from paceline.data.video.decoding import VideoFile

    path = write_video(tmp_path / "long.avi", panning(3000), codec="mpeg4", g="12")
    decoded, decode = [], VideoFile._decode
    monkeypatch.setattr(VideoFile, "_decode", lambda *args: (decoded.append(1) or frame for frame in decode(*args)))
    tracemalloc.start()
    try:
        length, frames = sample(path, range(100, 3000, 400))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (length, len(frames)) == (3000, 8)
    assert len(decoded) <= 8 * 12
    assert peak_bytes < 0.05 * length * frames[0].nbytes


@pytest.mark.parametrize(
    ("matrix", "display"),
    [
        ((1, 0, 0, 1), lambda pixels: pixels),
        ((0, 1, -1, 0), lambda pixels: np.rot90(pixels, -1)),  # what a phone writes when it is held upright
        ((-1, 0, 0, -1), lambda pixels: np.rot90(pixels, 2)),
        ((0, -1, 1, 0), np.rot90),
        ((-1, 0, 0, 1), np.fliplr),
        ((1, 0, 0, -1), np.flipud),
        ((0, 1, 1, 0), lambda pixels: np.fliplr(np.rot90(pixels, -1))),
        ((0, -1, -1, 0), lambda pixels: np.fliplr(np.rot90(pixels))),
    ],
)
def test_a_clip_is_turned_and_mirrored_as_its_display_matrix_says(tmp_path, matrix, display):
    stored = write_video(tmp_path / "stored.mp4", panning(3))
    plain, turned = (
        struct.pack(">9i", a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30)
        for a, b, c, d in [(1, 0, 0, 1), matrix]
    )
    (tmp_path / "turned.mp4").write_bytes(turned.join(stored.read_bytes().rsplit(plain, 1)))
    (as_stored,), (shown,) = sample(stored, [1])[1], sample(tmp_path / "turned.mp4", [1])[1]
    assert np.array_equal(shown, display(as_stored))


@pytest.mark.parametrize(("aspect", "width", "height"), [("2/1", 32, 64), ("1/2", 64, 32)])
def test_a_square_stays_square_where_the_stored_pixels_are_not(tmp_path, aspect, width, height):
    stored = np.zeros((height, width, 3), np.uint8)
    stored[: height // 2, : width // 2] = 255
    path = write_video(tmp_path / "clip.mp4", [stored], **{"x264-params": f"sar={aspect}"})
    with open_clip(path) as clip:
        (frame,) = clip.frames([0])
    assert frame.size == (64, 64)
    shown = Window(scales=(0.75, 0.75), place=(0, 0)).show(frame, (48, 48))
    assert np.argwhere(shown[..., 0] > 128).max(axis=0).tolist() == [31, 31]


def test_a_name_is_never_taken_for_an_address(tmp_path, monkeypatch):
    write_video(tmp_path / "clip.mp4", panning(3)).rename(tmp_path / "take:2 %d.mp4")
    monkeypatch.chdir(tmp_path)
    assert sample(Path("take:2 %d.mp4"), [0])[0] == 3


def test_frames_in_a_folder_are_ordered_by_their_numbers(tmp_path):
    frames = {f"img_{number}.PNG": encode(blotches(8, 6, number)) for number in range(1, 12)}
    make_tree(tmp_path, frames | {"flow_x_1.png": b"", "notes.txt": b"", "._img_1.PNG": b""})
    length, found = sample(tmp_path, [0, 1, 9])
    assert length == 11
    assert np.array_equal(found, [blotches(8, 6, number) for number in (1, 2, 10)])


@pytest.mark.parametrize(
    ("frames", "flows"),
    [
        ("img_{}.png", ["x_{}.png", "y_{}.png"]),
        ("{}.png", ["{}_U.jpg", "{}_V.jpg"]),
        ("AB12-{}.png", ["AB12-{}x.png", "AB12-{}y.png"]),
        ("frame{}.png", ["frame{}_flow.png", "Flow-X{}.png"]),
        ("v_Yoga_g01_{}.png", ["flow_x_{}.png", "flow_y_{}.png"]),
        ("flow_yoga_{}.png", ["x_{}.png", "y_{}.png"]),
        ("x_{}.png", []),
    ],
)
def test_optical_flow_beside_the_frames_is_no_part_of_the_clip(tmp_path, frames, flows):
    make_tree(tmp_path, {frames.format(number): encode(blotches(8, 6, number)) for number in range(3)})
    make_tree(tmp_path, {flow.format(number): b"" for flow in flows for number in range(2)})
    length, found = sample(tmp_path, [0, 1, 2])
    assert length == 3
    assert np.array_equal(found, [blotches(8, 6, number) for number in range(3)])


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("empty.mp4", "cannot be decoded as a video"),
        ("text.avi", "cannot be decoded as a video"),
        ("playlist.mp4", "cannot be decoded as a video"),
        ("cut.avi", "is cut short or damaged"),
        ("cut.mp4", "cannot be decoded as a video"),
        ("sound.mkv", "has no video"),
        ("missing.mp4", "does not exist"),
        ("no_frames", "is a folder with no frames"),
        ("two_series", "has images in no clear order"),
        ("with_masks", "has images in no clear order: 1.jpg and 1_mask.png have the same number"),
        ("only_flow", "is a folder with no frames"),
    ],
)
def test_a_bad_clip_is_named_with_its_fault(tmp_path, name, fault):
    avi = write_video(tmp_path / "good.avi", panning(20), codec="rawvideo").read_bytes()
    mp4 = write_video(tmp_path / "good.mp4", panning(20)).read_bytes()
    files = {"empty.mp4": b"", "text.avi": b"404 Not Found", "playlist.mp4": b"ffconcat version 1.0\nfile good.mp4\n"}
    files |= {"cut.avi": avi[: len(avi) // 2], "cut.mp4": mp4[: len(mp4) // 2], "no_frames/notes.txt": b""}
    files |= dict.fromkeys(["with_masks/1.jpg", "with_masks/1_mask.png", "only_flow/x1.jpg", "only_flow/y1.jpg"], b"")
    make_tree(tmp_path, files | {"two_series/left1.jpg": b"", "two_series/right1.jpg": b""})
    with av.open(tmp_path / "sound.mkv", "w") as container:
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 1600), np.int16), layout="stereo")
        silence.sample_rate = 8000
        container.mux(container.add_stream("pcm_s16le", 8000).encode(silence))
    with pytest.raises(CorruptDataError, match=f"{name} {fault}"):
        sample(tmp_path / name, [0])


def test_only_video_files_need_pyav(tmp_path, monkeypatch):
    make_tree(tmp_path, {"clip.mp4": b"", "frames/1.png": encode(blotches(8, 6))})
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.delitem(sys.modules, "paceline.data.video.decoding", raising=False)
    assert sample(tmp_path / "frames", [0])[0] == 1
    with pytest.raises(InputError, match=r"pip install 'paceline\[video\]'"):
        sample(tmp_path / "clip.mp4", [0])


def test_optical_flow_beside_the_frames_is_counted(tmp_path, caplog):
    names = [f"wave/a/{series}_{number}.jpg" for series in ("img", "flow_x", "flow_y") for number in range(3)]
    make_tree(tmp_path, dict.fromkeys(names, b""))
    assert find_in_class_folders(tmp_path) == [("wave/a", "wave")]
    assert "images of optical flow: 6 (first is wave/a/flow_x_0.jpg)" in caplog.text
