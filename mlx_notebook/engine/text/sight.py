"""The tokens that stand for images in a prompt, for the families of model that can see."""

import hashlib
import importlib.util
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers.utils.chat_template_utils import mark_control_tokens

from mlx_notebook.engine.libraries import import_libraries
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.images import INSTALL, Image

# In these an image only replaces its tokens' embeddings. Other families also change positions or attention.
FAMILIES = ("idefics3", "smolvlm")
SPLITTING = "do_image_splitting"  # the template argument that has an image read in tiles as well as whole
_IMAGE = "<image>"
_MARK = mark_control_tokens(_IMAGE, re.compile(_IMAGE))[0]  # transformers puts this before one that a message spells.
_UNMARKED_IMAGE = re.compile(f"(?<!{_MARK}){_IMAGE}")


@dataclass(frozen=True)
class PlacedImage:
    image: Image
    is_split: bool
    positions: tuple[int, ...]  # of the tokens whose embeddings it replaces

    @property
    def key(self) -> int:
        """What stands for each of those tokens in the KV store. It is negative, and so is no token's id."""
        digest = hashlib.sha256(f"{self.image.digest} {self.is_split}".encode()).digest()
        return -1 - (int.from_bytes(digest[:8]) >> 1)


class Sight:
    """One model's processor of images. Any thread may use it, and it makes no MLX array."""

    def __init__(self, name: str, folder: Path, config: Mapping[str, Any]) -> None:
        if not importlib.util.find_spec("mlx_vlm"):
            raise ChatError(f"{name} reads images, and needs mlx-vlm even for text. {INSTALL}")
        import_libraries("mlx_vlm")
        from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

        self._name = name
        self._processor = Idefics3ImageProcessorPil.from_pretrained(folder)
        self.token_id: int = config["image_token_id"]
        patches_a_side = self._processor.max_image_size["longest_edge"] // config["vision_config"]["patch_size"]
        self._tokens_a_tile = (patches_a_side // config["scale_factor"]) ** 2

    def expand(self, text: str, images: Sequence[Image], arguments: Mapping[str, Any]) -> str:
        """A rendered prompt, with all of each image's tokens where the template wrote one."""
        from mlx_vlm.models.idefics3.processing_idefics3 import get_image_prompt_string

        first, *rest = _UNMARKED_IMAGE.split(text)
        if len(rest) != len(images):
            raise ChatError(f"The chat template of {self._name} silently drops an image. Use another model.")
        markers = "<fake_token_around_image>", _IMAGE, "<global-img>"
        for image, after in zip(images, rest, strict=True):
            rows, columns = self._grid(image, _splits(arguments))
            first += get_image_prompt_string(rows, columns, self._tokens_a_tile, *markers) + after
        return first

    def place(self, prompt: list[int], images: Sequence[Image], arguments: Mapping[str, Any]) -> list[PlacedImage]:
        """Find each image in the tokens of a prompt that `expand` made."""
        positions = [at for at, id in enumerate(prompt) if id == self.token_id]
        placed, is_split = [], _splits(arguments)
        for image in images:
            count = self.size(image, arguments)
            placed.append(PlacedImage(image, is_split, tuple(positions[:count])))
            del positions[:count]
        return placed

    def size(self, image: Image, arguments: Mapping[str, Any]) -> int:
        """How many tokens the image replaces."""
        rows, columns = self._grid(image, _splits(arguments))
        return (rows * columns + 1) * self._tokens_a_tile

    def pixels(self, placed: PlacedImage) -> Any:
        """A NumPy array of the image's tiles, shaped (tile, channel, height, width)."""
        picture = placed.image.to_pillow()
        options = {SPLITTING: placed.is_split, "return_tensors": "np"}
        return self._processor([[picture]], **options)["pixel_values"][0]

    def _grid(self, image: Image, is_split: bool) -> tuple[int, int]:
        _, rows, columns = self._processor.get_number_of_image_patches(image.height, image.width, {SPLITTING: is_split})
        return rows, columns


def _splits(arguments: Mapping[str, Any]) -> bool:
    # The processors' own default makes up to 17 tiles of every image, which a CPU takes over a minute to read.
    return bool(arguments.get(SPLITTING))


def blind_error(name: str, config: Mapping[str, Any]) -> ChatError:
    """The error for an image that is sent to a model with no `Sight`."""
    problem = f"{name} cannot see images"
    if "vision_config" in config:
        problem = f"{name} is of the family {config.get('model_type')}, which mlx_notebook runs on text only"
    extra = "" if importlib.util.find_spec("mlx_vlm") else f" {INSTALL}"
    return ChatError(
        f"{problem}. Remove the image, or use SmolVLM or Idefics3, such as HuggingFaceTB/SmolVLM-256M-Instruct.{extra}"
    )
