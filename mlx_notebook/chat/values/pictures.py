"""What users give as an image: Pillow's, matplotlib's and IPython's objects, a file, or a file's content."""

import functools
import io
import os
import re
from collections.abc import Mapping
from typing import Any

from mlx_notebook.chat.values.confinement import confinement
from mlx_notebook.chat.values.held_files import path_of, read_once
from mlx_notebook.chat.values.lookups import note_file
from mlx_notebook.chat.values.third_party_types import is_from
from mlx_notebook.protocol import images
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.images import Image

_SIGNATURE = re.compile(rb"(?s)\x89PNG\r\n|\xff\xd8\xff|GIF8[79]a|RIFF.{4}WEBP|BM.{4}\0{4}|II\*\0|MM\0\*|.{4}ftypavif")
_DATA_URL = re.compile(r"data:image/(png|jpe?g|webp|gif|bmp|tiff|avif);base64,[\w+/=\s]{64,}", re.ASCII)
_FILE_NAME = re.compile(r"\.(png|jpe?g|webp|gif|bmp|tiff?|avif)$", re.IGNORECASE)


def is_picture(value: Any) -> bool:
    libraries = {"PIL": ("Image",), "matplotlib": ("Figure", "Axes"), "IPython": ("Image",)}
    return isinstance(value, Image) or any(is_from(value, library, *names) for library, names in libraries.items())


def holds_picture(value: Any) -> bool:
    """Whether it is a picture, or an image file's content in one of the forms in which tables hold that."""
    if isinstance(value, str):
        return _DATA_URL.fullmatch(value) is not None
    if _is_dataset_cell(value):
        return holds_picture(value["bytes"]) if value["bytes"] else bool(_FILE_NAME.search(str(value["path"])))
    return is_picture(value) or _SIGNATURE.match(_content(value) or b"") is not None


def _is_dataset_cell(value: Any) -> bool:
    """Hugging Face's datasets keep a file in this form, in Parquet too."""
    return isinstance(value, Mapping) and value.keys() == {"bytes", "path"}


def _content(value: Any) -> bytes | bytearray | None:
    if isinstance(value, io.BytesIO | memoryview):
        return value.getvalue() if isinstance(value, io.BytesIO) else value.tobytes()
    return value if isinstance(value, bytes | bytearray) else None


def read_picture(value: Any) -> Image:
    """The pixels that a picture or a path has now. Raises ChatError for anything else."""
    if isinstance(value, Image):
        return value
    key = os.fspath(value) if isinstance(value, str | os.PathLike) else id(value)
    return read_once(("picture", key), lambda: _read_picture(value), functools.partial(_bytes_held, value), value)


def _bytes_held(origin: Any, image: Image) -> int:
    return len(image.png) + (4 * origin.width * origin.height if is_from(origin, "PIL", "Image") else 0)


def _read_picture(value: Any) -> Image:
    if value is None or (isinstance(value, str) and not value):  # A sweep gives an empty cell as empty text.
        raise ChatError("A missing value is not an image. Give one, or leave the row out.")
    if isinstance(value, str | os.PathLike):
        return _read_file(os.fspath(value))
    if _is_dataset_cell(value):
        return read_picture(value["bytes"] or value["path"])
    if (content := _content(value)) is not None:
        return images.from_file(io.BytesIO(content), "The value's content")
    if is_from(value, "PIL", "Image"):
        return images.from_pillow(value, "The image")
    if is_from(value, "IPython", "Image"):
        if isinstance(value.data, bytes):
            return images.from_file(io.BytesIO(value.data), "The IPython Image")
        return _read_file(value.url or value.filename or value.data)
    if is_picture(value):
        if _is_blank(value.figure):
            raise ChatError(
                "The figure is blank. A notebook closes its figures when a cell ends, so a later plt.gcf() makes a new "
                "one. Keep the figure in the cell that draws it, with `figure = plt.gcf()` before any plt.show()."
            )
        # The box is tight, as in a notebook's own picture of the figure, so that no label is cut off.
        value.figure.savefig(drawn := io.BytesIO(), format="png", dpi="figure", bbox_inches="tight")
        return images.from_file(drawn, "The figure")
    advice = "Give a PIL image, a matplotlib figure, an IPython Image, a path or a file's bytes"
    if is_from(value, "numpy", "ndarray"):
        advice = "Convert it with PIL.Image.fromarray"
    raise ChatError(f"A value of type {type(value).__name__} is not an image. {advice}.")


def _is_blank(figure: Any) -> bool:
    """Whether it has nothing but empty axes."""
    drawn = set(figure.get_children()) - {figure.patch, *figure.axes}
    for axes in figure.axes:
        drawn |= set(axes.get_children()) - {axes.patch, axes.xaxis, axes.yaxis, *axes.spines.values()}
    return all(hasattr(each, "get_text") and not each.get_text() for each in drawn)


def _read_file(name: str) -> Image:
    if re.match(r"data:|\w+://", name):
        return images.from_url(name)
    if (confined := confinement.get()) and name not in confined.image_files:
        raise ChatError(f"A Prompt reads only the images that its fields name, and {name!r:.200} is not one of them.")
    note_file(name)
    try:
        with path_of(name).open("rb") as file:
            return images.from_file(file, name)
    except OSError as error:
        raise ChatError(f"Cannot read the image {name!r:.200}: {error.strerror}. Check the name.") from None
