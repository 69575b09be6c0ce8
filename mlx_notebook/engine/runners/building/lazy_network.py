"""Building mlx-lm's network for a model, which is where both runners start."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mlx_lm.utils import _get_classes, load_model

from mlx_notebook.engine.loading.model_files import ModelFiles
from mlx_notebook.engine.loading.weight_files import read_header
from mlx_notebook.engine.runners.building.family_fixes import fix_family
from mlx_notebook.engine.runners.building.refusal import UnimplementedSetting, check_unread_settings, names_read_by
from mlx_notebook.engine.runners.building.rope import correct_ropes
from mlx_notebook.engine.runners.building.translation import config_for_mlx_lm, weights_for_mlx_lm
from mlx_notebook.engine.runners.building.windows import correct_windows
from mlx_notebook.protocol.errors import ChatError


def load_lazily(files: ModelFiles) -> Any:
    """The network, whose weights are checked but not yet read. Raises ChatError if it would ignore a setting."""
    if files.config.get("model_file"):
        # The model's own code says what its config means.
        return load_model(files.folder, lazy=True, trust_remote_code=files.trust_remote_code)[0]
    tensor_names = {name for path in files.weight_files for name in read_header(path)}
    with _refusing(files):
        config = config_for_mlx_lm(files.config, files.meaning, tensor_names)
    network, _ = load_model(files.folder, lazy=True, model_config=config, get_model_classes=_classes)
    with _refusing(files):
        names_read = fix_family(network, files, names_read_by(network))
        check_unread_settings(files.meaning, names_read)
        correct_ropes(network, files.meaning, names_read)
        correct_windows(network, files.meaning)
    return network


def _classes(config: dict[str, Any]) -> tuple[Any, Any]:
    network_class, arguments_class = _get_classes(config)

    class Network(network_class):  # type: ignore[valid-type,misc]
        def __init__(self, arguments: Any) -> None:
            super().__init__(arguments)
            self.built_from = arguments  # Not every family keeps them.

        def sanitize(self, weights: dict[str, Any]) -> dict[str, Any]:
            weights = weights_for_mlx_lm(config.get("unwrapped_from", config["model_type"]), weights)
            return super().sanitize(weights) if hasattr(network_class, "sanitize") else weights

    return Network, arguments_class


@contextmanager
def _refusing(files: ModelFiles) -> Iterator[None]:
    try:
        yield
    except UnimplementedSetting as setting:
        raise ChatError(
            f"{files.spec.name} sets {setting} in its config.json, which mlx-lm does not implement for this family, so "
            "its replies would be wrong. Use another model, or run this one on a server and give --base-url."
        ) from None
