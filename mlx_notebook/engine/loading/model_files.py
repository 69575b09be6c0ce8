"""Checking a model's files, and reading all of them but its weights."""

import hashlib
import json
from pathlib import Path
from typing import Any

from mlx_lm.utils import load_config, load_tokenizer
from transformers.models.auto.tokenization_auto import get_tokenizer_config

from mlx_notebook.engine.loading.config_meaning import ConfigMeaning
from mlx_notebook.engine.loading.model_types import OPT_IN, check_model_type
from mlx_notebook.engine.loading.other_formats import no_weights_error
from mlx_notebook.engine.loading.weight_files import (
    DamagedFileError,
    check_weights,
    find_weights,
    read_header,
    refuse_placeholder,
)
from mlx_notebook.engine.text.chat_template import ChatTemplate
from mlx_notebook.engine.text.grammars import Grammars
from mlx_notebook.engine.text.sight import Sight, can_see
from mlx_notebook.engine.text.vocabulary import Vocabulary
from mlx_notebook.filesystem.fingerprint import fingerprint
from mlx_notebook.filesystem.model_folders import local_folder, signature
from mlx_notebook.protocol.errors import ChatError, one_line
from mlx_notebook.protocol.request import ModelSpec

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model")


class ModelFiles:
    """A model's config, tokenizer and chat template, its checked weights files, and a name for their content.

    Making one may hash gigabytes. It is made on the model's own thread, and only that thread may call `template`
    and `grammars`, because a tokenizer is not thread-safe.
    """

    def __init__(self, spec: ModelSpec, folder: Path, trust_remote_code: bool) -> None:
        self.spec = spec
        self.folder = folder
        self.trust_remote_code = trust_remote_code
        self.revision = None if local_folder(spec.name) else folder.name
        self.adapter = _adapter_folder(spec.adapter_path) if spec.adapter_path else None
        # These are the safetensors files that a runner reads, apart from the adapter's. Each is known to be whole.
        self.weight_files: list[Path] = find_weights(folder)
        self._check()
        config, wrapper = self._read()
        self.config = config
        self.tokenizer = wrapper._tokenizer
        self.meaning = ConfigMeaning(config, spec.name)
        self.context = self.meaning.context
        self.sight = Sight(spec.name, folder, config, self.meaning.rope) if can_see(config) else None
        self.template = ChatTemplate(wrapper, spec.name, self.context, self.sight)
        model_size = (config.get("text_config") or {}).get("vocab_size") or config.get("vocab_size")
        self.vocabulary = Vocabulary(self.tokenizer, self.template.end_ids, model_size)
        self.grammars = Grammars(self.tokenizer, self.vocabulary.end_ids)
        # The engine's thread clears this if the loaded weights turn out to have a cache that can be trimmed.
        self.needs_checkpoints = True
        # Absolute paths go on meaning the same files if the user changes the working directory.
        self._absolute = ModelSpec(
            spec.name if self.revision else str(folder), adapter_path=str(self.adapter) if self.adapter else None
        )
        self._signature = signature(self._absolute)
        parts = self.revision, fingerprint(self._absolute), _code_digest(folder) if config.get("model_file") else None
        self.content_id = "+".join(filter(None, parts))

    def have_changed(self) -> bool:
        """Whether the files may no longer be those that `content_id` names. It reads only their sizes and dates."""
        return signature(self._absolute) != self._signature

    def _check(self) -> None:
        name = self.spec.name
        if not self.weight_files:
            raise no_weights_error(name, [path.name for path in self.folder.iterdir()])
        try:
            check_weights(self.weight_files)
            # Only the first that exists is read, so the other may well be a pointer.
            if tokenizer := next(filter(Path.exists, map(self.folder.joinpath, TOKENIZER_FILES)), None):
                refuse_placeholder(tokenizer)
        except DamagedFileError as error:
            download = f"Run `hf download {name} --revision {self.revision} --force-download`."
            remedy = download if self.revision else "Copy or download it again."
            raise ChatError(f"{name} is incomplete: {error}. {remedy}") from None
        if not (self.folder / "config.json").exists():
            raise ChatError(f"{name} has no config.json. Give a model in Hugging Face or MLX format.")

    def _read(self) -> tuple[dict[str, Any], Any]:
        name = self.spec.name
        try:
            config = load_config(self.folder)
            check_model_type(name, config, self.trust_remote_code)
            wrapper = self._load_tokenizer(config)
            if not wrapper.has_chat_template and (template := self._processor_template()):
                wrapper = self._load_tokenizer(config, chat_template=template)
        except ChatError:
            raise
        except Exception as error:
            raise ChatError(f"{name} cannot be read: {one_line(error)}. Check its files.") from None
        return config, wrapper

    def _processor_template(self) -> Any:
        """The template in chat_template.json, where multimodal models keep it and a tokenizer does not look."""
        path = self.folder / "chat_template.json"
        try:
            return json.loads(path.read_bytes())["chat_template"] if path.exists() else None
        except (ValueError, KeyError, TypeError):
            raise ChatError(
                f'{path.name} of {self.spec.name} is not a JSON object with a "chat_template". Restore that file.'
            ) from None

    def _load_tokenizer(self, config: dict[str, Any], **options: Any) -> Any:
        # Given a tekken.json and the mistral-common package, transformers would pick a tokenizer with no template.
        options |= {"trust_remote_code": self.trust_remote_code, "mistral_format": False}
        try:
            return load_tokenizer(self.folder, options, eos_token_ids=config.get("eos_token_id"))
        except ValueError as error:
            # transformers refuses a tokenizer's code with a plain ValueError. A damaged file raises a subclass.
            is_refusal = type(error) is ValueError and not self.trust_remote_code
            if is_refusal and "auto_map" in get_tokenizer_config(self.folder):
                raise ChatError(f"The tokenizer of {self.spec.name} runs code from its repository. {OPT_IN}") from None
            raise


def _adapter_folder(name: str) -> Path:
    folder, remedy = local_folder(name), "Give the folder that mlx_lm.lora wrote."
    if not (folder and (folder / "adapter_config.json").exists()):
        raise ChatError(f"--adapter-path {name!r} is not a folder with adapter_config.json. {remedy}")
    weights = folder / "adapters.safetensors"
    if not weights.exists() and any(folder.glob("adapter_model.*")):
        raise ChatError(f"The adapter {name} is in PEFT's format. Merge it into its model with PEFT, and give that.")
    try:
        read_header(weights)
    except DamagedFileError as error:
        raise ChatError(f"The adapter {name} is incomplete: {error}. {remedy}") from None
    return folder


def _code_digest(folder: Path) -> str:
    """A hash of a model's own Python files, which decide what its weights compute but are not in its fingerprint."""
    return hashlib.sha256(
        repr([(path.name, path.read_bytes()) for path in sorted(folder.glob("*.py"))]).encode()
    ).hexdigest()
