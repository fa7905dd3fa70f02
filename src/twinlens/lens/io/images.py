"""Images, from files or memory, as the RGB pictures that a model's processor takes."""

from pathlib import Path
from typing import Any

import numpy as np

from twinlens.errors import InputError
from twinlens.support.patterns import natural

IMAGE_ENDINGS = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp")


def upright(image: Any) -> Any:
    """A copy of a Pillow image, turned as its orientation tag says."""
    from PIL import ImageOps

    return ImageOps.exif_transpose(image)


def open_image(image: Any) -> Any:
    """From a path or a Pillow image: upright, and on white where it is transparent."""
    from PIL import Image

    if not isinstance(image, Path):
        return _in_rgb(upright(image), "An image")
    try:
        with Image.open(image) as opened:
            if opened.format == "TIFF" and getattr(opened, "n_frames", 1) > 1:
                raise InputError(f"{image} is a stack of pictures. Save each in a file of its own.")
            deep = opened.mode == "I" and opened.format == "PNG"  # as Pillow 10 opens 16 bits
            turned = upright(opened)
            return _in_rgb(turned.convert("I;16") if deep else turned, str(image))
    except InputError:
        raise
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {image} ({error}). Remove it.") from None


def _in_rgb(image: Any, name: str) -> Any:
    """Pillow's own conversion turns every value above 255 white, and rounds fractions to black."""
    from PIL import Image

    if image.mode.startswith("I;16"):
        image = Image.fromarray(np.round(np.asarray(image) / 257).astype(np.uint8))
    elif image.mode in ("I", "F") and not np.isin(np.asarray(image), np.arange(256)).all():
        low, high = image.getextrema()
        raise InputError(
            f"{name} holds 32-bit values from {low:g} to {high:g}, and does not say which are "
            "black and white. Scale the images alike, to 8 or 16 bits."
        )
    if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def images_in(folder: Path) -> list[Path]:
    found = [
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in IMAGE_ENDINGS
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
    if not found:
        raise InputError(f"{folder} has no images. These are read: {', '.join(IMAGE_ENDINGS)}.")
    return sorted(found, key=lambda path: natural(str(path)))
