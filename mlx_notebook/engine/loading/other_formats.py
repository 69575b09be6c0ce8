"""Saying what to do with something that was given as a model, but has no weights that MLX reads."""

from collections.abc import Collection
from fnmatch import fnmatch

from mlx_notebook.protocol.errors import ChatError

# Each row is a pattern for a file's name, what such a file shows the model to be, and the remedy. The first applies.
_FORMATS = (
    (
        "*.gguf",
        "is in GGUF format, which is for llama.cpp and Ollama",
        "Give the original model, or a conversion of it from mlx-community on the Hugging Face Hub.",
    ),
    ("adapter_config.json", "is an adapter", "Give it as --adapter-path, with the model that it was trained on."),
    (
        "*.safetensors",
        "has safetensors files, but none named model*.safetensors",
        "Give a version in Hugging Face or MLX format, or rename the files if they are in one.",
    ),
    (
        "pytorch_model*.bin",
        "has only PyTorch's pickled weights",
        "Load it in transformers and call save_pretrained, which writes safetensors.",
    ),
)


def no_weights_error(name: str, file_names: Collection[str]) -> ChatError:
    """The error for a folder or a repository that has these files, none of which are weights that can be read."""
    for pattern, problem, remedy in _FORMATS:
        if any(fnmatch(file_name.lower(), pattern) for file_name in file_names):
            return ChatError(f"{name} {problem}. {remedy}")
    lacking = "weights (model*.safetensors)" if "config.json" in file_names else "config.json and no weights"
    return ChatError(f"{name} has no {lacking}. Give a model in Hugging Face or MLX format.")
