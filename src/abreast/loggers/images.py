"""Users' images as plain pixels, and as PNG."""

import struct
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from abreast.errors import ConfigurationError

# Height × width × 3 or 4 channels.
Pixels = NDArray[np.uint8]


def as_pixels(image: Any) -> Pixels:
    is_tensor = hasattr(image, "detach")
    if is_tensor:
        image = image.detach().cpu()
        image = image.float() if image.is_floating_point() else image
    array = np.asarray(image)
    array = array[..., None] if array.ndim == 2 else array
    if array.ndim == 3 and np.ndim(image) == 3 and len(array) in (1, 3, 4) and (is_tensor or array.shape[2] > 4):
        array = array.transpose(1, 2, 0)
    if array.ndim != 3 or array.shape[2] not in (1, 3, 4) or not array.size:
        raise ConfigurationError(
            f"An image has the shape (H, W), (C, H, W) or (H, W, C) with 1, 3 or 4 channels, not {np.shape(image)}."
        )
    scaled = np.rint(np.nan_to_num(array.astype(float)) * 255) if array.dtype.kind in "fb" else array
    pixels: Pixels = scaled.clip(0, 255).astype(np.uint8)
    return pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else pixels


def as_png(pixels: Pixels) -> bytes:
    height, width, channels = pixels.shape
    # Each row starts with the number of its filter, none.
    rows = np.pad(pixels.reshape(height, -1), ((0, 0), (1, 0))).tobytes()
    header = struct.pack(">IIBBBBB", width, height, 8, 2 if channels == 3 else 6, 0, 0, 0)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
