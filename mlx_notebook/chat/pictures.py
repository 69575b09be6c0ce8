"""What users give as an image: Pillow's, matplotlib's and IPython's objects, or a file."""

import io
import os
import re
from pathlib import Path
from typing import Any

from mlx_notebook.chat.third_party_types import is_from
from mlx_notebook.protocol import images
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.images import Image


def is_picture(value: Any) -> bool:
    libraries = {"PIL": ("Image",), "matplotlib": ("Figure", "Axes"), "IPython": ("Image",)}
    return isinstance(value, Image) or any(is_from(value, library, *names) for library, names in libraries.items())


def read_picture(value: Any) -> Image:
    """The pixels that a picture or a path has now. Raises ChatError for anything else."""
    if isinstance(value, Image):
        return value
    if value is None or (isinstance(value, str) and not value):  # A sweep gives an empty cell as empty text.
        raise ChatError("A missing value is not an image. Give one, or leave the row out.")
    if isinstance(value, str | os.PathLike):
        return _read_file(os.fspath(value))
    if is_from(value, "PIL", "Image"):
        return images.from_pillow(value, "The image")
    if is_from(value, "IPython", "Image"):
        if isinstance(value.data, bytes):
            return images.from_file(io.BytesIO(value.data), "The IPython Image")
        return _read_file(value.url or value.filename or value.data)
    if is_picture(value):
        # The box is tight, as in a notebook's own picture of the figure, so that no label is cut off.
        value.figure.savefig(drawn := io.BytesIO(), format="png", dpi="figure", bbox_inches="tight")
        return images.from_file(drawn, "The figure")
    advice = "Give a PIL image, a matplotlib figure, an IPython Image or a path"
    if is_from(value, "numpy", "ndarray"):
        advice = "Convert it with PIL.Image.fromarray"
    raise ChatError(f"A value of type {type(value).__name__} is not an image. {advice}.")


def _read_file(name: str) -> Image:
    if re.match(r"data:|\w+://", name):
        return images.from_url(name)
    try:
        with Path(name).expanduser().open("rb") as file:
            return images.from_file(file, name)
    except OSError as error:
        raise ChatError(f"Cannot read the image {name!r:.200}: {error.strerror}. Check the name.") from None
