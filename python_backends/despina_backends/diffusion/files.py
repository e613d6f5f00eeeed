"""Write pictures and video as files."""

import io
from fractions import Fraction

import av
from PIL import Image

from despina_backends.diffusion.tasks import Output

_WORST_RATE_FACTOR = 51
_USUAL_RATE_FACTOR = 18


def picture_file(picture: Image.Image, output: Output) -> bytes:
    level = 100 if output.compression is None else output.compression
    settings = {"compress_level": 9 - level * 8 // 100} if output.format == "png" else {"quality": level}
    file = io.BytesIO()
    picture.save(file, output.format, **settings)
    return file.getvalue()


def video_file(frames: list[Image.Image], output: Output) -> bytes:
    """H.264 in MP4. At 100 it is lossless, in RGB, which browsers do not play."""
    is_lossless, (width, height) = output.compression == 100, frames[0].size
    factor = _USUAL_RATE_FACTOR
    if output.compression is not None:
        factor = -(-(100 - output.compression) * _WORST_RATE_FACTOR // 100)
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        rate, options = Fraction(output.fps).limit_denominator(1001), {"crf": str(factor)}
        stream = container.add_stream("libx264rgb" if is_lossless else "libx264", rate, options)
        assert isinstance(stream, av.VideoStream)
        stream.width, stream.height = width, height
        stream.pix_fmt = "rgb24" if is_lossless else "yuv444p" if width % 2 or height % 2 else "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))  # type: ignore[no-untyped-call]
        container.mux(stream.encode())
    return file.getvalue()
