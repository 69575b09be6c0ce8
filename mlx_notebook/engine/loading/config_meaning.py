"""What a config.json means. transformers decides that, since the model's authors trained and tested with it."""

import copy
import dataclasses
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

from mlx_notebook.protocol.errors import ChatError, one_line

RopeSettings = dict[str, Any]  # in the shape of transformers' `rope_parameters`
CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_sequence_length", "max_seq_len", "seq_length")
UNSTATED_CONTEXT = 131_072


class ConfigMeaning:
    """The settings of a model's language part, whichever version of transformers wrote them."""

    def __init__(self, config: Mapping[str, Any], model_name: str = "the model") -> None:
        """Raises ChatError if transformers has the family, but cannot read this config."""
        self._config = config
        self.written: dict[str, Any] = dict(config.get("text_config") or config)
        # This is None for a family that transformers lacks, whose config can only be taken as it is written.
        self.parsed: Any = None
        try:
            self.parsed = _parse(config)
        except Exception as error:
            # Some repositories reuse the name of one of transformers' families for code and settings of their own.
            if not config.get("auto_map"):
                problem = f"transformers cannot read the config.json of {model_name} ({one_line(error)})"
                raise ChatError(f"{problem}, so it is not known what the model should compute. Mend it.") from None
        # These have the family's defaults filled in, and each setting under all of its names.
        self.settings = _with_aliases(self.parsed) if self.parsed else self.written
        self.rope = _rope_settings(self.settings)
        self.context = _context_length({**config, **self.written}, self.rope)

    @property
    def has_rope_by_layer_type(self) -> bool:
        return any(isinstance(value, dict) for value in self.rope.values())

    @property
    def short_rope_tokens(self) -> int | None:
        """With Phi's longrope, the most tokens that a sequence has before all of it takes the long frequencies."""
        return self.rope["original_max_position_embeddings"] if self.rope.get("rope_type") == "longrope" else None

    @property
    def family_settings(self) -> list[str]:
        """The names of the written settings that transformers defines for this family in particular."""
        shared = {field.name for field in dataclasses.fields(PreTrainedConfig)}
        defined = [field.name for field in dataclasses.fields(self.parsed)] if self.parsed else []
        return [name for name in defined if name in self.written and name not in shared]

    def is_default(self, name: str) -> bool:
        """Whether leaving a setting out would change nothing. Some defaults follow from other settings."""
        rest = {key: value for key, value in self.written.items() if key != name}
        with suppress(Exception):  # The rest may not be valid without it.
            without = _parse({**self._config, "text_config": rest} if self._config.get("text_config") else rest)
            return bool(_as_in_json(without.to_dict().get(name)) == _as_in_json(self.settings.get(name)))
        return False


def _parse(config: Mapping[str, Any]) -> Any:
    if config.get("model_file") or config.get("model_type") not in CONFIG_MAPPING:
        return None
    kind, settings = CONFIG_MAPPING[config["model_type"]], copy.deepcopy(dict(config))
    if "text_config" in kind.sub_configs and not settings.get("text_config"):
        # mlx-lm takes the text's settings from the top level, where transformers would see none of them.
        del settings["model_type"]
        kind = type(kind().get_text_config())
    return kind(**_in_declared_types(settings, kind)).get_text_config()


def _in_declared_types(settings: dict[str, Any], kind: Any) -> dict[str, Any]:
    """transformers 5 checks types, and would refuse what its earlier versions took: a null switch, or 256.0."""
    defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    mended: dict[str, Any] = {}
    for name, value in settings.items():
        if type(defaults.get(name)) is bool and value is None:
            mended[name] = False
        elif type(defaults.get(name)) is int and isinstance(value, float) and value.is_integer():
            mended[name] = int(value)
        elif not (name.endswith("_token_id") and isinstance(value, list)):
            mended[name] = value
    return mended


def _as_in_json(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def _with_aliases(parsed: Any) -> dict[str, Any]:
    settings = parsed.to_dict()
    return {alias: settings[name] for alias, name in parsed.attribute_map.items() if name in settings} | settings


def _rope_settings(settings: Mapping[str, Any]) -> RopeSettings:
    """Before its version 5, transformers kept the base apart from the scaling, and named the type otherwise."""
    rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    if not rope or any(isinstance(value, dict) for value in rope.values()):
        return dict(rope)
    kind = rope.get("rope_type") or rope.get("type") or "default"
    beside = {key: settings[key] for key in ("rope_theta", "original_max_position_embeddings") if settings.get(key)}
    return beside | rope | {"rope_type": "longrope" if kind == "su" else kind}


def _context_length(written: Mapping[str, Any], rope: RopeSettings) -> int:
    stated = next((written[key] for key in CONTEXT_KEYS if written.get(key)), UNSTATED_CONTEXT)
    if rope.get("rope_type") == "yarn":
        # YaRN stretches the context by a factor, and some configs state only the length before stretching.
        return max(stated, int((rope.get("factor") or 1) * rope.get("original_max_position_embeddings", 0)))
    return int(stated)
