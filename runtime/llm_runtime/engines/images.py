"""Decodes a request's images for an engine."""

import io
from collections.abc import Iterable

from PIL import Image, ImageOps

from llm_core.errors import RequestError

_MAX_PIXELS = 100_000_000  # per request, since a small file can decode to a huge image
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")

Image.MAX_IMAGE_PIXELS = _MAX_PIXELS  # Pillow would warn of a decompression bomb at a lower limit


def decode_images(encoded_images: Iterable[bytes]) -> list[Image.Image]:
    try:
        images = [Image.open(io.BytesIO(data), formats=_FORMATS) for data in encoded_images]
        if sum(image.width * image.height for image in images) > _MAX_PIXELS:
            raise Image.DecompressionBombError
        return [ImageOps.exif_transpose(image) for image in images]
    except Image.DecompressionBombError:
        message = f"the images have over {_MAX_PIXELS:,} pixels"
    except (OSError, ValueError, SyntaxError):
        message = f"an image is not a complete {', '.join(_FORMATS)} file"
    raise RequestError(message, param="messages")
