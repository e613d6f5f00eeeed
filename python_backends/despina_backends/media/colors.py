"""Turn pixels of any mode and depth into 8-bit RGB."""

import numpy as np
from PIL import Image, TiffImagePlugin

_PREMULTIPLIED = {"La": "LA", "RGBa": "RGBA"}
_FLOAT_WHITES = (1, 255, 65535)
_OVERSHOOT = 1.5
"""Sharpening and resampling leave floats somewhat above their white."""


def as_rgb(picture: Image.Image, keeps_alpha: bool = False) -> Image.Image:
    """What is transparent comes out white, or stays so, in RGBA. A picture that is already plain RGB is not copied."""
    if picture.mode == "F" or picture.mode.startswith("I"):
        picture = _eight_bit_grey(picture)
    if picture.mode in _PREMULTIPLIED:
        picture = picture.convert(_PREMULTIPLIED[picture.mode])
    if not picture.has_transparency_data:
        return picture if picture.mode == "RGB" else picture.convert("RGB")
    layer = picture if picture.mode == "RGBA" else picture.convert("RGBA")
    if keeps_alpha:
        return layer
    page = Image.new("RGB", picture.size, "white")
    page.paste(layer, mask=layer)
    return page


def _eight_bit_grey(picture: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns nearly all of a 16-bit scan white."""
    tags = dict(picture.tag_v2) if isinstance(picture, TiffImagePlugin.TiffImageFile) else {}
    stored = np.asarray(picture)
    if picture.mode == "I" and tags and tags.get(TiffImagePlugin.SAMPLEFORMAT, (1,)) == (1,):
        stored = stored.view(np.uint32)
    levels = np.nan_to_num(stored.astype(np.float32), copy=False, posinf=0, neginf=0)
    black = min(float(levels.min()), 0.0)
    white = _white(float(levels.max()), picture.mode, tags.get(TiffImagePlugin.BITSPERSAMPLE, (16,))[0])
    levels *= 255 / (white - black)
    levels += 0.5 - black * 255 / (white - black)
    grey = levels.clip(0, 255, out=levels).astype(np.uint8)
    if tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0:  # White is zero.
        grey = np.invert(grey)
    if "transparency" in picture.info:
        grey[stored == picture.info["transparency"]] = 255
    return Image.fromarray(grey)


def float_white(peak: float) -> float:
    """No header says what white is among floats."""
    return next((white for white in _FLOAT_WHITES if peak <= white * _OVERSHOOT), peak)


def _white(peak: float, mode: str, bits: int) -> float:
    """Programs often widen 8-bit values without scaling them."""
    if mode == "F":
        return float_white(peak)
    return next((white for white in (255, 2 ** min(bits, 16) - 1) if peak <= white), peak)
