"""Sample a video's frames evenly, as a player would show them.

The file is read twice, for its timeline and then for its frames. It is never sought in, since many files have no index.
"""

import io
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import av
import numpy as np
from av.stream import Disposition
from av.video.stream import VideoStream
from PIL import Image

from despina_backends.media.image import as_rgb, upright
from despina_wire.errors import RequestError
from despina_wire.packing import check_file_size

_ORIENTATIONS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}
"""From the signs of a display matrix's upper left corner to the EXIF orientation that means the same."""

MAX_FRAME_PIXELS = 40_000_000
MAX_VIDEO_FRAMES = 500_000

_MAX_DECODED_PIXELS = 4_000_000_000
"""About a minute of 1080p. Beyond it, only key frames are decoded."""
_MIN_KEY_FRAMES = 4
_MAX_WORK_SECONDS = 60

_DECODING = {"max_pixels": str(MAX_FRAME_PIXELS)}
# Playlists (HLS, DASH, concat) name other files, so they are not on the list, and no protocol is either.
_DEMUXING = {
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,gif,apng",
    "protocol_whitelist": "none",
    "fflags": "+genpts",
}
_FORMAT_NAMES = "MP4, MOV, WebM, MKV, AVI, MPEG, FLV, Ogg, WMV or GIF"


@dataclass(frozen=True)
class DecodePlan:
    """Which frames to keep, and which packets they need."""

    times: list[int]
    """Of the frames to keep, ascending."""
    packets: set[int]
    """The indices, in the file's order, of the packets to decode."""


@dataclass
class Timeline:
    """When each frame is shown, in the stream's ticks. It is read without decoding."""

    shown: dict[int, int] = field(default_factory=dict)
    """From the time of each frame to the index of its packet."""
    keys: dict[int, int] = field(default_factory=dict)
    """The same, for the frames that decoding can start at."""
    end: int = 0

    @property
    def start(self) -> int:
        return min(self.shown)

    def exact(self, count: int) -> DecodePlan:
        """The frames shown in the middle of each of `count` equal spans."""
        times = self._sample_times(sorted(self.shown), count)
        key_times = sorted(self.keys)
        reach: dict[int, int] = {}
        for at in times:
            earlier = bisect_right(key_times, at)
            first = self.keys[key_times[earlier - 1]] if earlier else 0
            reach[first] = max(reach.get(first, first), self.shown[at])
        packets: set[int] = set()
        done = 0
        for first, last in sorted(reach.items()):
            packets.update(range(max(first, done), last + 1))
            done = max(done, last + 1)
        return DecodePlan(times, packets)

    def keys_only(self, count: int) -> DecodePlan:
        """The last key frame before each of those moments, which needs no other packet."""
        times = self._sample_times(sorted(self.keys), count) if self.keys else []
        return DecodePlan(times, {self.keys[at] for at in times})

    def _sample_times(self, times: list[int], count: int) -> list[int]:
        start = self.start
        moments = (start + (index + 0.5) * (self.end - start) / count for index in range(count))
        return sorted({times[max(bisect_right(times, moment) - 1, 0)] for moment in moments})


@dataclass(frozen=True)
class Frames:
    images: list[Image.Image]
    """At least one. They are upright, in RGB, and all of one size."""
    seconds: list[float]
    """When each is first shown."""
    duration: float
    has_sound: bool


def sample_frames(data: bytes, param: str, *, fps: float, max_frames: int, longest_side: int) -> Frames:
    """About `fps` frames a second, spread evenly, and shrunk to `longest_side` if they are larger."""
    check_file_size(data, param)
    with _opened(data, param) as stream:
        timeline, tick = _read_timeline(stream, param), float(stream.time_base or 0)
        start = timeline.start
        duration = (timeline.end - start) * tick
        count = max(1, round(min(duration * fps, max_frames, len(timeline.shown))))
        frame_pixels, has_sound = stream.width * stream.height, bool(stream.container.streams.audio)
        plan = _affordable(timeline, count, frame_pixels, param)
    deadline = time.monotonic() + _MAX_WORK_SECONDS
    shown = _images(data, param, plan, longest_side, deadline)
    # Low-latency encoders mark frames as keys that give an image only a while later.
    reach = max(plan.packets, default=0) + 1
    if list(shown) != plan.times and len(plan.packets) < reach and reach * frame_pixels <= _MAX_DECODED_PIXELS:
        shown = _images(data, param, DecodePlan(plan.times, set(range(reach))), longest_side, deadline)
    if not shown:
        raise _no_frames(param)
    size = next(iter(shown.values())).size
    images = [each.resize(size) for each in shown.values()]
    return Frames(images, [(at - start) * tick for at in shown], duration, has_sound)


def _images(data: bytes, param: str, plan: DecodePlan, longest_side: int, deadline: float) -> dict[int, Image.Image]:
    """Decode the planned frames, keyed by the time at which each is shown."""
    with _opened(data, param) as stream:
        return {
            shown_at: _to_image(frame, float(stream.sample_aspect_ratio or 1), longest_side)
            for shown_at, frame in _wanted(_decoded(stream, plan, param, deadline), plan.times)
        }


@contextmanager
def _opened(data: bytes, param: str) -> Iterator[VideoStream]:
    try:
        with av.open(io.BytesIO(data), "r", options=_DEMUXING | _DECODING, metadata_errors="ignore") as container:
            streams = [each for each in container.streams.video if Disposition.attached_pic not in each.disposition]
            if not streams or streams[0].codec_context is None:
                raise _no_frames(param)
            stream = streams[0]
            if stream.width * stream.height > MAX_FRAME_PIXELS:
                raise _no_frames(param)
            stream.codec_context.options = dict(_DECODING)
            yield stream
    except (av.FFmpegError, OSError, ValueError):
        message = f"The file in '{param}' cannot be decoded as a video; send the whole of an {_FORMAT_NAMES} file."
        raise RequestError(message, param) from None


def _no_frames(param: str) -> RequestError:
    message = f"The file in '{param}' has no video frame that can be decoded, of at most {MAX_FRAME_PIXELS:,} pixels."
    return RequestError(message, param)


def _packets(stream: VideoStream) -> Iterator[tuple[int, "av.Packet[VideoStream]"]]:
    assert isinstance(stream.container, av.container.InputContainer)
    with suppress(av.InvalidDataError, av.EOFError):  # A recording that was cut off plays up to there.
        yield from enumerate(packet for packet in stream.container.demux(stream) if packet.size)


def _read_timeline(stream: VideoStream, param: str) -> Timeline:
    timeline = Timeline(end=-(2**63))
    for index, packet in _packets(stream):
        if index >= MAX_VIDEO_FRAMES:
            raise RequestError(f"The video in '{param}' has more than {MAX_VIDEO_FRAMES:,} frames.", param)
        if (shown_at := packet.dts if packet.pts is None else packet.pts) is None:
            continue
        if packet.is_keyframe:
            timeline.keys[shown_at] = index
        if not packet.is_discard:  # As are those that an editor trimmed off without encoding again.
            timeline.shown[shown_at] = index
            timeline.end = max(timeline.end, shown_at + (packet.duration or 1))
    if not timeline.shown:
        raise _no_frames(param)
    return timeline


def _affordable(timeline: Timeline, count: int, frame_pixels: int, param: str) -> DecodePlan:
    plan = timeline.exact(count)
    if len(plan.packets) * frame_pixels <= _MAX_DECODED_PIXELS:
        return plan
    plan = timeline.keys_only(count)
    if len(plan.times) < min(count, _MIN_KEY_FRAMES):
        raise RequestError(f"The video in '{param}' has too few key frames for its length and size.", param)
    return plan


def _wanted(frames: Iterator[av.VideoFrame], times: list[int]) -> Iterator[tuple[int, av.VideoFrame]]:
    """Pick the frames at `times`. A damaged frame is replaced by the next."""
    waiting = deque(times)
    for frame in frames:
        shown_at = frame.dts if frame.pts is None else frame.pts
        if waiting and shown_at is not None and shown_at >= waiting[0]:
            while waiting and waiting[0] <= shown_at:
                waiting.popleft()
            yield shown_at, frame


def _decoded(stream: VideoStream, plan: DecodePlan, param: str, deadline: float) -> Iterator[av.VideoFrame]:
    decoder = stream.codec_context
    for index, packet in _packets(stream):
        if index not in plan.packets:
            continue
        if time.monotonic() > deadline:
            raise RequestError(f"The video in '{param}' takes more than {_MAX_WORK_SECONDS} seconds to decode.", param)
        with suppress(av.InvalidDataError):
            yield from decoder.decode(packet)
        if index + 1 not in plan.packets:
            with suppress(av.InvalidDataError):
                yield from decoder.decode(None)
            decoder.flush_buffers()


def _to_image(frame: av.VideoFrame, pixel_aspect: float, longest_side: int) -> Image.Image:
    width, height = frame.width * pixel_aspect, frame.height
    scale = min(1.0, longest_side / max(width, height))
    has_alpha = frame.format.has_palette or any(component.is_alpha for component in frame.format.components)
    pixels = frame.to_ndarray(
        width=max(1, round(width * scale)),
        height=max(1, round(height * scale)),
        format="rgba" if has_alpha else "rgb24",
        interpolation="BICUBIC",
    )
    return upright(as_rgb(Image.fromarray(pixels)), _orientation(frame))


def _orientation(frame: av.VideoFrame) -> int:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return 1
    corner = np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]].astype(np.float64)
    a, b, c, d = map(int, np.rint(corner / max(np.abs(corner).max(), 1)))
    return _ORIENTATIONS.get((a, b, c, d), 1)
