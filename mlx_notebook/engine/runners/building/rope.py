"""Rotary position embeddings (rope) as transformers defines them.

Each of mlx-lm's families reads its own few of a config's rope settings, and drops the rest. So where transformers has
the family, we replace the ropes that mlx-lm built. Elsewhere we can only check that it dropped nothing.
"""

import math
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models import rope_utils

from mlx_notebook.engine.loading.config_meaning import ConfigMeaning, RopeSettings
from mlx_notebook.engine.runners.building.refusal import UnimplementedSetting

_STANDARD = (
    nn.RoPE,
    rope_utils.Llama3RoPE,
    rope_utils.YarnRoPE,
    rope_utils.SuScaledRoPE,
    rope_utils.ProportionalRoPE,
    rope_utils.DynamicNTKScalingRoPE,
)


class Rope(nn.Module):
    """Turns each pair of the first `dims` features by its frequency times the position, and scales it by `gain`."""

    def __init__(self, dims: int, traditional: bool, settings: RopeSettings, context: int) -> None:
        super().__init__()
        self.dims, self.traditional = dims, traditional
        self._settings, self._context = settings, context
        self.use_long_factors(False)

    def use_long_factors(self, is_long: bool) -> None:
        """Choose between longrope's two sets of frequencies. No other kind of rope has two."""
        if (scale := _SCALINGS.get(kind := self._settings["rope_type"])) is None:
            raise UnimplementedSetting("rope_type", kind)
        unscaled = float(self._settings["rope_theta"]) ** (-np.arange(0, self.dims, 2) / self.dims)
        self.frequencies, self.gain = scale(unscaled, self._settings | {"is_long": is_long, "context": self._context})
        with np.errstate(divide="ignore"):
            self._periods = mx.array(1 / self.frequencies, mx.float32)

    def turns_as(self, other: "Rope") -> bool:
        return (self.dims, self.traditional, self._settings) == (other.dims, other.traditional, other._settings)

    def __call__(self, x: mx.array, offset: int | mx.array = 0) -> mx.array:
        if self.gain != 1:
            x = x.at[..., : self.dims].multiply(self.gain)
        return mx.fast.rope(
            x, self.dims, traditional=self.traditional, base=None, scale=1.0, offset=offset, freqs=self._periods
        )


def ropes_of(network: nn.Module) -> list[Rope]:
    return [module for module in network.modules() if isinstance(module, Rope)]


def correct_ropes(network: nn.Module, meaning: ConfigMeaning, names_read: set[str]) -> None:
    """Give each layer the rope that its config means, or raise UnimplementedSetting."""
    places = [
        (path, parent, key)
        for path, parent in network.named_modules()
        for key, child in parent.items()
        if type(child) in _STANDARD
    ]
    if not (meaning.parsed and meaning.rope and places):
        _check_nothing_was_dropped(meaning, names_read, [parent[key] for _, parent, key in places])
        return
    for path, parent, key in places:
        built, settings = parent[key], _settings_of_layer(meaning, path)
        dims = built.dim if isinstance(built, rope_utils.SuScaledRoPE) else built.dims
        _check_rotated_share(meaning, settings, dims)
        parent[key] = Rope(dims, getattr(built, "traditional", False), settings, meaning.context)


def _settings_of_layer(meaning: ConfigMeaning, path: str) -> RopeSettings:
    if not meaning.has_rope_by_layer_type:
        return meaning.rope
    index = next(int(part) for part in path.split(".") if part.isdigit())
    return meaning.rope[meaning.settings["layer_types"][index]]


def _check_rotated_share(meaning: ConfigMeaning, settings: RopeSettings, dims: int) -> None:
    share, sizes = settings.get("partial_rotary_factor"), meaning.settings
    if share is not None and settings["rope_type"] != "proportional":
        head_size = sizes.get("head_dim") or sizes["hidden_size"] // sizes["num_attention_heads"]
        if dims not in (int(head_size * share), sizes.get("qk_rope_head_dim")):
            raise UnimplementedSetting("partial_rotary_factor", share)


def _check_nothing_was_dropped(meaning: ConfigMeaning, names_read: set[str], built: list[nn.Module]) -> None:
    """For a family with a rope of its own, or one that transformers lacks, mlx-lm itself must take every setting."""
    if "rope_parameters" in names_read:
        return
    if meaning.has_rope_by_layer_type:
        raise UnimplementedSetting("rope_parameters", meaning.rope)
    base = meaning.rope.get("rope_theta", meaning.written.get("rope_theta"))
    if base and "rope_theta" not in names_read and any(getattr(rope, "base", None) != base for rope in built):
        raise UnimplementedSetting("rope_theta", base)
    # Dynamic scaling starts only past the end of the context.
    if meaning.rope.get("rope_type", "default") not in ("default", "dynamic", "mrope"):
        is_unscaled = built and all(type(rope) is nn.RoPE and rope.scale == 1 for rope in built)
        if is_unscaled or "rope_scaling" not in names_read:
            raise UnimplementedSetting("rope_scaling", meaning.rope)


# Each function below takes the unscaled frequencies and the settings, and gives the frequencies and the gain.
Scaled = tuple[np.ndarray, float]


def _unscaled(frequencies: np.ndarray, settings: RopeSettings) -> Scaled:
    return frequencies, 1.0


def _linear(frequencies: np.ndarray, settings: RopeSettings) -> Scaled:
    return frequencies / settings["factor"], 1.0


def _proportional(frequencies: np.ndarray, settings: RopeSettings) -> Scaled:
    """Only the fastest pairs turn at all."""
    turning = int(settings.get("partial_rotary_factor", 1) * len(frequencies))
    return frequencies * (np.arange(len(frequencies)) < turning) / settings.get("factor", 1), 1.0


def _slowed(frequencies: np.ndarray, factor: float, share: np.ndarray) -> np.ndarray:
    """Each frequency, moved by its share of the way to `factor` times slower."""
    return frequencies * (1 + np.clip(share, 0, 1) * (1 / factor - 1))


def _llama3(frequencies: np.ndarray, settings: RopeSettings) -> Scaled:
    """Pairs that turn only a few times within the original context are slowed."""
    turns = settings["original_max_position_embeddings"] * frequencies / math.tau
    few, many = settings["low_freq_factor"], settings["high_freq_factor"]
    share = (many - turns) / (many - few) if many != few else turns < few
    return _slowed(frequencies, settings["factor"], share), 1.0


def _yarn(frequencies: np.ndarray, settings: RopeSettings) -> Scaled:
    """As in arXiv:2309.00071."""
    pairs, original, factor = len(frequencies), settings["original_max_position_embeddings"], _stretch(settings)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(original / (times * math.tau), settings["rope_theta"])

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = pair_that_turns(settings.get("beta_fast") or 32), pair_that_turns(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    weights = settings.get("mscale"), settings.get("mscale_all_dim")
    usual_gain = gain(weights[0]) / gain(weights[1]) if weights[0] and weights[1] else gain(1)
    share = (np.arange(pairs) - first) / (last - first or 0.001)
    return _slowed(frequencies, factor, share), settings.get("attention_factor") or usual_gain


def _longrope(frequencies: np.ndarray, settings: RopeSettings) -> Scaled:
    """As in arXiv:2402.13753."""
    length = "long" if settings["is_long"] else "short"
    usual_gain = math.sqrt(1 + math.log(max(_stretch(settings), 1), settings["original_max_position_embeddings"]))
    gain = settings.get(f"{length}_mscale") or settings.get("attention_factor") or usual_gain
    return frequencies / np.array(settings[f"{length}_factor"]), gain


def _stretch(settings: RopeSettings) -> float:
    return settings.get("factor") or settings["context"] / settings["original_max_position_embeddings"]


_SCALINGS: dict[Any, Callable[[np.ndarray, RopeSettings], Scaled]] = {
    "default": _unscaled,
    "dynamic": _unscaled,  # It scales only past the end of the context, where no prompt or reply goes.
    "mrope": _unscaled,  # It differs only at the positions of images.
    "linear": _linear,
    "proportional": _proportional,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
