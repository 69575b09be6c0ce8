"""What reading an image costs, and what a follow-up saves by not reading it again."""

import io

from PIL import Image
from support.hub_models import SMOL_VLM

import mlx_notebook as mn
from benchmarks.common import report, require, seconds, warn_if_busy

MODELS = [SMOL_VLM]


def main() -> None:
    assert mn.Session(SMOL_VLM).send("Warm up", images=[Image.new("RGB", (8, 8))], max_tokens=2).text
    Image.effect_mandelbrot((8660, 5774), (-2, -1, 1, 1), 20).convert("RGB").save(file := io.BytesIO(), "JPEG")
    warn_if_busy()

    session, replies = mn.Session(SMOL_VLM), []
    sending = seconds(lambda: replies.append(session.send("What is this?", images=[Image.open(file)], max_tokens=8)))
    first, second = replies[0], session.send("Is it a photograph?", max_tokens=8)
    require(second.usage.cached_tokens >= first.usage.prompt_tokens, "THE IMAGE WAS READ AGAIN")
    cold, warm = (reply.timing.time_to_first_token or 0 for reply in (first, second))
    report("First token of a follow-up, against the turn with the image", cold / warm, f"{warm:.2f} s and {cold:.1f} s")
    report("Preparing 50 megapixels, against reading the image", sending / cold, f"{sending:.1f} s")
