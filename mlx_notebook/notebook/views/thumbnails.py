"""Small copies of a message's images, which show what the model was sent."""

import base64
import functools
import io
from collections.abc import Sequence

from mlx_notebook.protocol.images import Image

IN_REPLY, IN_TABLE = 160, 56  # the longest side, in pixels


@functools.lru_cache(maxsize=64)
def thumbnail_url(image: Image, side: int) -> str:
    picture = image.to_pillow()
    picture.thumbnail((side, side))
    picture.save(small := io.BytesIO(), "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(small.getvalue()).decode()}"


def thumbnails(images: Sequence[Image]) -> str:
    style = "display:inline-block;border:1px solid gray;margin:0 6px 4px 0;vertical-align:top"
    tags = (
        f'<img src="{thumbnail_url(each, IN_REPLY)}" alt="{each}" title="{each}" style="{style}">' for each in images
    )
    return f'<div class="mlxn-images">{"".join(tags)}</div>\n' if images else ""
