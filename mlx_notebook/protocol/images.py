"""An image as a message holds it. Pillow does the work, and is imported only when there is an image."""

import base64
import hashlib
import io
import warnings
from dataclasses import dataclass, field
from typing import IO, Any

from mlx_notebook.protocol.errors import ChatError, one_line

MAX_IMAGES = 64  # in one message
MAX_PIXELS = 150_000_000
MAX_SIDE = 2048  # No model here reads more than this, and a session has to hold its images.
INSTALL = 'Install the vision extra, as with `pip install ".[vision]"` in mlx_notebook\'s folder.'
# Pillow has other programs read some formats, such as PostScript. These are all read by Pillow itself.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")


@dataclass(frozen=True, slots=True)
class Image:
    """Upright, opaque and in 8-bit RGB. Two are equal if their pixels are, whatever files they came from."""

    digest: str
    width: int
    height: int
    png: bytes = field(compare=False, repr=False)

    def __str__(self) -> str:
        return f"[image, {self.width} × {self.height}]"

    def to_pillow(self) -> Any:
        return import_pillow().Image.open(io.BytesIO(self.png))

    def data_url(self) -> str:
        return f"data:image/png;base64,{base64.b64encode(self.png).decode()}"


def import_pillow() -> Any:
    try:
        import PIL.Image
        import PIL.ImageOps
    except ImportError:
        raise ChatError(f"An image needs Pillow and mlx-vlm. {INSTALL}") from None
    return PIL


def from_file(file: IO[bytes], name: str) -> Image:
    """Raises a ChatError that calls it `name`, unless it is a whole image of a known format."""
    pillow = import_pillow()
    try:
        with warnings.catch_warnings(action="ignore", category=pillow.Image.DecompressionBombWarning):
            pillow.Image.init()
            opened = pillow.Image.open(file, formats=[each for each in FORMATS if each in pillow.Image.OPEN])
    except pillow.Image.DecompressionBombError:
        raise _too_large(name) from None
    except OSError:
        raise ChatError(f"{name} is not an image in a known format. Save it as PNG or JPEG.") from None
    return from_pillow(opened, name)


def from_url(url: Any) -> Image:
    """Read a `data:` URL. Raises ChatError for any other, since nothing is ever fetched."""
    header, _, data = url.partition(",") if isinstance(url, str) else ("", "", "")
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise ChatError(
            f"The image {url!r:.60} is not fetched. Download it yourself, and give the file or a data: URL."
        )
    try:
        return from_file(io.BytesIO(base64.b64decode(data)), "The data: URL")
    except ValueError:
        raise ChatError("The image's data: URL is not valid base64. Encode it again.") from None


def from_pillow(picture: Any, name: str) -> Image:
    """The picture as a viewer shows it, on white, and no larger than `MAX_SIDE`. The original stays as it is."""
    pillow = import_pillow()
    if picture.width * picture.height > MAX_PIXELS:
        raise _too_large(name)
    if not (picture.width and picture.height):
        raise ChatError(f"{name} has no pixels. Give another image.")
    try:
        picture = _in_eight_bits(pillow.ImageOps.exif_transpose(picture), name)
        if picture.has_transparency_data:
            white = pillow.Image.new("RGBA", picture.size, "white")
            picture = pillow.Image.alpha_composite(white, picture.convert("RGBA"))
        picture = picture.convert("RGB")
    except (OSError, ValueError, SyntaxError) as error:
        raise ChatError(f"{name} cannot be read ({one_line(error)}). Save it again, as PNG or JPEG.") from None
    except (AssertionError, AttributeError):  # Pillow fails in one of these ways once the file is closed.
        raise ChatError(f"{name} was closed before it was read. Call its load() while it is open.") from None
    picture.thumbnail((MAX_SIDE, MAX_SIDE), pillow.Image.Resampling.LANCZOS)
    picture.info = {}  # A photograph's metadata may say where it was taken, and would go into saved sessions.
    picture.save(png := io.BytesIO(), "PNG", compress_level=1)
    digest = hashlib.sha256(repr(picture.size).encode() + picture.tobytes()).hexdigest()
    return Image(digest, picture.width, picture.height, png.getvalue())


def _in_eight_bits(picture: Any, name: str) -> Any:
    """Scale a grey image of 16 or 32 bits. Pillow's own conversion clips it, which leaves it all white or black."""
    if not picture.mode.startswith(("I", "F")):
        return picture
    numbers = picture.convert("F")
    darkest, lightest = numbers.getextrema()
    white = 1 if picture.mode == "F" else 65535
    # Resampling overshoots a little. Whole numbers that are all below 256 may well be meant as 8 bits.
    is_in_range = darkest >= -white / 4 and lightest <= white * 1.25 and not (white > 1 and 0 < lightest < 256)
    if not is_in_range:
        raise ChatError(
            f"{name} has values from {darkest:g} to {lightest:g}, and it is not clear which is white. "
            'Scale them from 0 to 255, and convert it to the mode "L".'
        )
    return numbers.point(lambda value: value * (255 / white) + 0.5).convert("L")


def _too_large(name: str) -> ChatError:
    return ChatError(f"{name} is over the limit of {MAX_PIXELS // 10**6} megapixels. Scale it down first.")
