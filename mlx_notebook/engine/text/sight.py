"""The tokens that stand for images in a prompt, for the families of model that can see."""

import copy
import functools
import hashlib
import importlib.util
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from transformers.utils.chat_template_utils import mark_control_tokens

from mlx_notebook.engine.libraries import import_libraries
from mlx_notebook.protocol.errors import ChatError, one_line
from mlx_notebook.protocol.images import INSTALL, Image

TIME, ROW, COLUMN = range(3)  # the axes of Qwen's positions


def _in_runs(sections: Sequence[int]) -> np.ndarray:
    return np.repeat([TIME, ROW, COLUMN], sections)


def _interleaved(sections: Sequence[int]) -> np.ndarray:
    axes = np.full(sum(sections), TIME)
    for axis in (ROW, COLUMN):
        axes[axis : 3 * sections[axis] : 3] = axis
    return axes


@dataclass(frozen=True)
class VisionFamily:
    placeholder: str  # what its template writes for an image
    reads_only_parts: bool = False  # whether that template drops content that is not a list of parts
    sees_whole_image: bool = False  # whether an image's tokens also attend to its later ones
    scales_embeddings: bool = False  # mlx-vlm then divides an image's by the root of the width, in bfloat16.
    # Given the config's `mrope_section`, the axis whose position turns each of the rope's pairs.
    rope_axes: Callable[[Sequence[int]], np.ndarray] | None = None
    sections: Sequence[int] = ()  # transformers' default for `mrope_section`


FAMILIES = {
    **dict.fromkeys(("idefics3", "smolvlm"), VisionFamily("<image>", reads_only_parts=True)),
    "gemma3": VisionFamily("<start_of_image>", sees_whole_image=True, scales_embeddings=True),
    **dict.fromkeys(
        ("qwen2_vl", "qwen2_5_vl"), VisionFamily("<|image_pad|>", rope_axes=_in_runs, sections=(16, 24, 24))
    ),
    "qwen3_vl": VisionFamily("<|image_pad|>", rope_axes=_interleaved, sections=(24, 20, 20)),
    "qwen3_5": VisionFamily("<|image_pad|>", rope_axes=_interleaved, sections=(11, 11, 10)),
}
# The template arguments that set an image's resolution, with our defaults. Idefics3's own default makes up to 17
# tiles of every image, which a CPU takes over a minute to read.
RESOLUTION = {"do_image_splitting": False, "max_pixels": None}
Resolution = tuple[tuple[str, Any], ...]
_MARK = mark_control_tokens("<image>", re.compile("<image>"))[0]  # It precedes a token that a message spells.


@dataclass(frozen=True)
class _Layout:
    text: str  # all that replaces the placeholder
    size: int  # how many of its tokens take the image's features
    columns: int  # of the grid that those form, or 0 if the rope does not know it


@dataclass(frozen=True)
class PlacedImage:
    image: Image
    resolution: Resolution
    positions: tuple[int, ...]  # of the tokens whose embeddings it replaces
    columns: int

    @property
    def key(self) -> int:
        """What stands for each of those tokens in the KV store. It is negative, and so is no token's id."""
        digest = hashlib.sha256(f"{self.image.digest} {self.resolution}".encode()).digest()
        return -1 - (int.from_bytes(digest[:8]) >> 1)

    @property
    def rope_shift(self) -> int:
        """What it adds to the rope's position of every later token. A grid counts only as its longer side."""
        size = len(self.positions)
        return max(self.columns, size // self.columns) - size if self.columns else 0


class Sight:
    """One model's processor of images, which is loaded for the first of them. Any thread may use it."""

    def __init__(self, name: str, folder: Path, config: Mapping[str, Any], rope: Mapping[str, Any]) -> None:
        self.family = family = FAMILIES[config["model_type"]]
        self._name, self._folder, self._config = name, folder, config
        self._rope_axes = family.rope_axes and family.rope_axes(rope.get("mrope_section") or family.sections)
        self._lock = threading.Lock()  # The processor has a tokenizer, which is not thread-safe.
        self._layout = functools.lru_cache(256)(self._find_layout)

    @functools.cached_property
    def token_id(self) -> int:
        return int(self._processor.image_token_id)

    def expand(self, text: str, images: Sequence[Image], arguments: Mapping[str, Any]) -> str:
        """A rendered prompt, with all of each image's tokens where the template wrote its placeholder."""
        first, *rest = re.split(f"(?<!{_MARK}){re.escape(self.family.placeholder)}", text)
        if len(rest) != len(images):
            raise ChatError(f"The chat template of {self._name} silently drops an image. Use another model.")
        layouts = (self._layout(image.width, image.height, _resolution(arguments)) for image in images)
        return first + "".join(layout.text + after for layout, after in zip(layouts, rest, strict=True))

    def place(self, prompt: list[int], images: Sequence[Image], arguments: Mapping[str, Any]) -> list[PlacedImage]:
        """Find each image in the tokens of a prompt that `expand` made."""
        positions = [at for at, id in enumerate(prompt) if id == self.token_id] if images else []
        placed, resolution = [], _resolution(arguments)
        for image in images:
            layout = self._layout(image.width, image.height, resolution)
            placed.append(PlacedImage(image, resolution, tuple(positions[: layout.size]), layout.columns))
            del positions[: layout.size]
        return placed

    def size(self, image: Image, arguments: Mapping[str, Any]) -> int:
        """How many tokens the image replaces."""
        return self._layout(image.width, image.height, _resolution(arguments)).size

    def rope_positions(self, images: Sequence[PlacedImage], tokens: np.ndarray) -> np.ndarray | None:
        """For the tokens at these places, the position of each of the rope's pairs. None if it is just the place."""
        if self._rope_axes is None:
            return None
        by_axis = np.tile(tokens, (3, 1))
        for placed in images:
            first, last = placed.positions[0], placed.positions[-1]
            index = (tokens - first)[within := (first <= tokens) & (tokens <= last)]
            by_axis[:, within] += np.stack([0 * index, *divmod(index, placed.columns)]) - index
            by_axis[:, tokens > last] += placed.rope_shift
        return np.ascontiguousarray(by_axis[self._rope_axes].T, np.int32)

    def encoder_inputs(self, picture: Any, resolution: Resolution) -> dict[str, Any]:
        """What mlx-vlm's model takes for a prompt of only this PIL image."""
        with self._lock:
            processor = copy.copy(self._processor)
            processor.image_processor = copy.copy(processor.image_processor)
            vars(processor.image_processor).update(resolution)
            try:
                return dict(processor(images=[picture], text=[self.family.placeholder], add_special_tokens=False))
            except (ValueError, TypeError) as error:
                size = f"{picture.width} by {picture.height} pixels"
                raise ChatError(f"{self._name} cannot read an image of {size}: {one_line(error)}.") from None

    def _find_layout(self, width: int, height: int, resolution: Resolution) -> _Layout:
        """An image's tokens depend only on its size, so they are found without decoding it."""
        processor = self._processor
        import PIL.Image

        inputs = self.encoder_inputs(PIL.Image.new("RGB", (width, height)), resolution)
        (ids,) = np.array(inputs["input_ids"]).tolist()
        grid = np.array(inputs.get("image_grid_thw", [[0]]))
        columns = int(grid[0, -1]) // getattr(processor.image_processor, "merge_size", 1)
        with self._lock:
            text = processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            return _Layout(text, ids.count(self.token_id), columns)

    @functools.cached_property
    def _processor(self) -> Any:
        if not importlib.util.find_spec("mlx_vlm"):
            raise ChatError(f"{self._name} needs mlx-vlm to read images. {INSTALL}")
        # Importing the family has transformers choose mlx-vlm's processor, which needs no PyTorch.
        import_libraries(f"mlx_vlm.models.{self._config['model_type']}")
        from transformers import AutoProcessor

        try:
            return AutoProcessor.from_pretrained(self._folder, trust_remote_code=False)
        except Exception as error:
            raise ChatError(
                f"The image processor of {self._name} cannot be read: {one_line(error)}. Check its files."
            ) from None


def can_see(config: Mapping[str, Any]) -> bool:
    """A model that was converted for text alone keeps its family's name, and loses its encoder's config."""
    return config.get("model_type") in FAMILIES and "vision_config" in config


def _resolution(arguments: Mapping[str, Any]) -> Resolution:
    chosen = {
        name: value for name, default in RESOLUTION.items() if (value := arguments.get(name, default)) is not None
    }
    if wrong := [name for name, value in chosen.items() if not isinstance(value, int | float) or value < 0]:
        raise ChatError(f"--template-arg {wrong[0]} cannot be {chosen[wrong[0]]!r:.40}. Give a number, true or false.")
    return tuple(chosen.items())


def blind_error(name: str, config: Mapping[str, Any]) -> ChatError:
    """The error for an image that is sent to a model with no `Sight`."""
    problem = f"{name} cannot see images"
    if "vision_config" in config:
        problem = f"{name} is of the family {config.get('model_type')}, which mlx_notebook runs on text only"
    extra = "" if importlib.util.find_spec("mlx_vlm") else f" {INSTALL}"
    return ChatError(
        f"{problem}. Remove the image, or use Gemma 3, Qwen-VL, Qwen3.5 or SmolVLM, such as "
        f"HuggingFaceTB/SmolVLM-256M-Instruct.{extra}"
    )
