"""Sliding windows, which several of mlx-lm's families leave out although transformers applies them."""

import functools
import inspect
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.base import create_attention_mask
from mlx_lm.models.cache import KVCache, RotatingKVCache, make_prompt_cache

from mlx_notebook.engine.loading.config_meaning import ConfigMeaning
from mlx_notebook.engine.runners.building.family_fixes import override_call
from mlx_notebook.engine.runners.building.refusal import UnimplementedSetting

Windows = list[int | None]  # for each layer, how many of the latest tokens it attends to, or None for all


def windows_meant(meaning: ConfigMeaning) -> Windows | None:
    """None if transformers has no such setting for the family. A window as long as the context is none."""
    if not hasattr(type(meaning.parsed), "sliding_window"):
        return None
    settings = meaning.settings
    window = settings["sliding_window"] if 0 < (settings["sliding_window"] or 0) < meaning.context else None
    kinds = settings.get("layer_types") or ["sliding_attention"] * settings["num_hidden_layers"]
    return [window if kind == "sliding_attention" else None for kind in kinds]


def correct_windows(network: nn.Module, meaning: ConfigMeaning) -> None:
    """Give the network the windows that its config means, or raise UnimplementedSetting."""
    caches = make_prompt_cache(network)
    built = [cache.max_size if type(cache) is RotatingKVCache else None for cache in caches]
    # The last layers of some families have no cache, and read an earlier layer's.
    meant = windows_meant(meaning) or []
    if all(
        want == (size if size and size < meaning.context else None) for want, size in zip(meant, built, strict=False)
    ):
        return
    if not all(type(cache) is KVCache for cache in caches) or not all("self_attn" in each for each in network.layers):
        raise UnimplementedSetting("sliding_window", meaning.settings["sliding_window"])
    network.make_cache = functools.partial(_caches_for, meant)
    for layer, window in zip(network.layers, meant, strict=True):
        override_call(layer.self_attn, _attend_within_window)
        layer.self_attn.window = window


def _caches_for(windows: Windows) -> list[Any]:
    return [RotatingKVCache(window) if window else KVCache() for window in windows]


def _attend_within_window(attention: Any, attend: Any, x: mx.array, *args: Any, **kwargs: Any) -> mx.array:
    """Attend with this layer's own mask, in place of the one that the network makes for all layers alike."""
    given = inspect.signature(attend).bind(x, *args, **kwargs).arguments
    # Gemma 2 has attention of its own, which takes a mask only as an array.
    is_array = isinstance(given.get("mask"), mx.array)
    return attend(**given | {"mask": create_attention_mask(x, given.get("cache"), attention.window, is_array)})
