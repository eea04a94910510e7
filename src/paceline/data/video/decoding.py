"""Chosen frames of a video file, decoded from the key frames before them."""

import errno
import io
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, groupby, islice
from pathlib import Path

import numpy as np

from paceline.data.images import Box, CorruptDataError, Pixels
from paceline.errors import InputError, file_error

try:
    import av
    from av.video.reformatter import VideoReformatter
except ModuleNotFoundError as error:
    raise InputError("video files need PyAV. Run `pip install 'paceline[video]'`.") from error

# FFmpeg knows many more, and some of those are playlists, which open other files and addresses.
_CONTAINERS = "asf,avi,flv,gif,matroska,mov,mpeg,mpegts,mpegvideo,ogg"
# These store no times of display. FFmpeg guesses them, in the wrong order where there are B-frames.
_UNTIMED_CONTAINERS = ("asf", "avi")
_UNKNOWN = -(2**63)
_PACKET = np.dtype([("pts", "i8"), ("dts", "i8"), ("offset", "i8"), ("size", "i4"), ("key", "?"), ("hidden", "?")])


@dataclass(frozen=True)
class DecodedFrame:
    """Upright, and with what an `EncodedImage` offers for cropping."""

    pixels: Pixels
    size: tuple[int, int]  # as a player shows it, which is larger if the stored pixels are not square

    def crop(self, box: Box, final_size: tuple[int, int]) -> Pixels:
        scales = np.divide(self.pixels.shape[1::-1], self.size)
        left, top = np.floor(scales * box[:2]).astype(int)
        right, bottom = np.ceil(scales * box[2:]).astype(int)
        return self.pixels[top:bottom, left:right]


class _SourceFile(io.FileIO):
    """Ends at a failed read, and raises that failure as it closes, in place of whatever FFmpeg made of it."""

    _failure: OSError | None = None

    def read(self, size: int | None = -1, /) -> bytes:
        try:
            return super().read(size)
        except OSError as error:
            self._failure = error
            return b""

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        try:
            return super().seek(offset, whence)
        except OSError as error:
            if error.errno != errno.EINVAL:  # which a damaged file causes, with an impossible offset
                self._failure = error
            return -1

    def __exit__(self, *_: object) -> None:
        self.close()
        if self._failure:
            raise self._failure


@contextmanager
def open_video(path: Path) -> Iterator["VideoFile"]:
    try:
        with ExitStack() as containers:
            yield VideoFile(path, containers)
    except av.FFmpegError as error:
        raise CorruptDataError(f"{path} cannot be decoded as a video: {error.strerror}") from error
    except OSError as error:
        # Not a CorruptDataError: skipping files that a failing disk cannot read would silently lose data.
        raise file_error(f"{path} cannot be read", error, "Check the file and its permissions.") from error


class VideoFile:
    """Frames are numbered as a decode of the whole file would return them.

    Headers miscount, so the packets are listed first, which takes a small part of the time that decoding them would.
    A *group* is a key frame and the frames that are shown after it, up to the next.
    """

    def __init__(self, path: Path, containers: ExitStack) -> None:
        self._path, self._containers = path, containers
        self._open()
        self._packets = np.fromiter(map(self._describe, self._demux()), _PACKET)
        self._keys = np.flatnonzero(self._packets["key"])
        if not self._keys.size:
            raise CorruptDataError(f"{path} has no key frame")
        times, groups = self._packets["pts"], self._packets["key"].cumsum() - 1
        # Some frames are stored after a key frame but shown before it, and need the group before.
        groups -= (times != _UNKNOWN) & (times < times[self._keys][groups])
        self._group_of_packet = np.where(self._packets["hidden"], -1, groups)
        self._group_of_frame = np.sort(self._group_of_packet[self._group_of_packet >= 0])
        self._is_timed = self._container.format.name not in _UNTIMED_CONTAINERS and _UNKNOWN not in times
        if not len(self):
            raise CorruptDataError(f"{path} has no frames")
        self._pixel_aspect = float(self._stream.sample_aspect_ratio or 1)

    def __len__(self) -> int:
        return len(self._group_of_frame)

    def frames(self, numbers: Sequence[int]) -> Iterator[DecodedFrame]:
        """One at a time, for `numbers` in non-decreasing order."""
        reformatter = VideoReformatter()
        for group, members in groupby(numbers, self._group_of_frame.item):
            first = int(self._group_of_frame.searchsorted(group))
            for frame in self._pick(group, [number - first for number in members]):
                rgb = reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()
                yield _as_displayed(rgb.astype(np.uint8, copy=False), frame, self._pixel_aspect)

    def _pick(self, group: int, places: list[int]) -> Iterator[av.VideoFrame]:
        members = np.flatnonzero(self._group_of_packet == group)
        # A frame is known by its time or, failing that, by its place among those that the decoder returns.
        marks = np.sort(self._packets["pts"][members])[places].tolist() if self._is_timed else places
        decoded = enumerate(self._decode(int(self._keys[group]), int(members[-1]), marks))
        frame, reached = None, _UNKNOWN
        for mark in marks:
            # If the frames run out, some packets only said that nothing had changed, and the last one stands.
            while reached < mark and (numbered := next(decoded, None)):
                place, frame = numbered
                reached = (frame.pts or 0) if self._is_timed else place
            if frame is None:
                raise CorruptDataError(f"{self._path} is damaged: its key frame {group} gives no image")
            yield frame

    def _decode(self, first: int, last: int, marks: list[int]) -> Iterator[av.VideoFrame]:
        packets = islice(self._packets_from(first), last + 1 - first)
        decoder = self._stream.codec_context
        # Other codecs call a frame unneeded that others do refer to, or read the setting only once.
        may_skip = self._is_timed and decoder.name == "h264"
        for packet in packets:
            if may_skip:
                decoder.skip_frame = "DEFAULT" if packet.pts in marks else "NONREF"
            yield from decoder.decode(packet)
        yield from decoder.decode(None)

    def _packets_from(self, first: int) -> Iterator["av.Packet[av.VideoStream]"]:
        pts, dts, offset, size, *_ = self._packets[first].item()
        if times := {pts, dts} - {_UNKNOWN}:
            # Containers seek by either time, and some only roughly, so what counts is finding the very packet.
            with suppress(av.FFmpegError):
                self._container.seek(min(times), stream=self._stream)
                packets = self._demux()
                found = next((packet for packet in packets if (packet.pos or 0) >= offset), None)
                if found is not None and (found.pos, found.size) == (offset, size):
                    return chain([found], packets)
        self._open()
        return islice(self._demux(), first, None)

    def _open(self) -> None:
        self._containers.close()
        # Python reads the file, because FFmpeg reports many a failed read as bad data or as the end of the file.
        file = self._containers.enter_context(_SourceFile(self._path))
        options = {"format_whitelist": _CONTAINERS}
        self._container = self._containers.enter_context(av.open(file, "r", container_options=options))
        cover = av.stream.Disposition.attached_pic
        streams = [stream for stream in self._container.streams.video if not stream.disposition & cover]
        if not streams or streams[0].codec_context is None:
            raise CorruptDataError(f"{self._path} has no video that PyAV can decode")
        self._stream = streams[0]
        self._stream.codec_context.thread_count = 1  # the loader's processes already share out the cores

    def _demux(self) -> Iterator["av.Packet[av.VideoStream]"]:
        # Xvid fills its encoder's delay with packets of one byte, which give no frame.
        least_bytes = 2 if self._stream.codec_context.name == "mpeg4" else 1
        return (packet for packet in self._container.demux(self._stream) if packet.size >= least_bytes)

    def _describe(self, packet: "av.Packet[av.VideoStream]") -> tuple[int, ...]:
        if packet.is_corrupt:
            raise CorruptDataError(f"{self._path} is cut short or damaged")
        pts, dts, offset = packet.pts, packet.dts, packet.pos
        return (
            _UNKNOWN if pts is None else pts,
            _UNKNOWN if dts is None else dts,
            _UNKNOWN if offset is None else offset,
            packet.size,
            packet.is_keyframe,
            packet.is_discard,
        )


def _as_displayed(pixels: Pixels, frame: av.VideoFrame, pixel_aspect: float) -> DecodedFrame:
    """Applies the display matrix, to the nearest 90 degrees. PyAV's `rotation` does not report mirroring."""
    size = round(frame.width * max(pixel_aspect, 1)), round(frame.height / min(pixel_aspect, 1))
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return DecodedFrame(pixels, size)
    # The stored pixel at (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d, *_ = np.frombuffer(bytes(matrix), np.int32).tolist()
    if abs(b) > abs(a):
        pixels, size, a, d = pixels.swapaxes(0, 1), size[::-1], c, b
    return DecodedFrame(pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1], size)
