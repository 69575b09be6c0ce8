"""All of a model but its weights: enough to turn a request into tokens, or to refuse it."""

import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlx_lm.utils import load_config, load_tokenizer

from mlx_notebook.engine.decoding.constraints import Constraint, Grammars
from mlx_notebook.engine.text.chat_template import ChatTemplate
from mlx_notebook.engine.text.detokenizer import Transcript
from mlx_notebook.engine.text.vocabulary import Vocabulary
from mlx_notebook.protocol.errors import ChatError, one_line
from mlx_notebook.protocol.request import Cause, ModelSpec, Request
from mlx_notebook.storage.model_folders import local_folder

CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_sequence_length", "max_seq_len", "seq_length")
UNSTATED_CONTEXT = 131_072
OPT_IN = "If you trust it, run mn.configure(trust_remote_code=True) first."


@dataclass
class Job:
    """A request that is ready for the scheduler."""

    request: Request
    source: "Source"
    prompt: list[int]
    limit: int  # tokens that it may generate
    limit_cause: Cause
    transcript: Transcript
    lead: tuple[str, str]  # the reasoning and answer in --prefill
    constraint: Constraint | None = None
    branch_points: set[int] = field(default_factory=set)
    # Decoding runs a pass ahead, so a reply's end token enters the cache. One that cannot be trimmed
    # gets the token that the template will put there, or the next turn could not use it.
    end_stand_ins: dict[int, int] = field(default_factory=dict)


class Source:
    """Made and used off the engine's thread. The engine reads only its plain attributes."""

    def __init__(self, spec: ModelSpec, folder: Path, trust_remote_code: bool) -> None:
        self.spec = spec
        self.folder = folder
        self.trust_remote_code = trust_remote_code
        self.revision = None if local_folder(spec.name) else folder.name
        self.adapter = local_folder(spec.adapter_path)
        if spec.adapter_path and not (self.adapter and (self.adapter / "adapter_config.json").exists()):
            raise ChatError(
                f"--adapter-path {spec.adapter_path!r} is not a folder with adapter_config.json. "
                "Give the folder that mlx_lm.lora wrote."
            )
        config, wrapper = self._read()
        self._tokenizer = wrapper._tokenizer
        self.template = ChatTemplate(wrapper, spec.name)
        self.vocabulary = Vocabulary(self._tokenizer, wrapper.eos_token_ids)
        self.context = _context_length(config)
        self.needs_checkpoints = True  # until the weights are loaded and show otherwise

    def _read(self) -> tuple[dict[str, Any], Any]:
        name = self.spec.name
        if not (self.folder / "config.json").exists():
            raise ChatError(f"{name} has no config.json. Give a model in Hugging Face or MLX format.")
        try:
            config = load_config(self.folder)
            options = {"trust_remote_code": self.trust_remote_code}
            wrapper = load_tokenizer(self.folder, options, eos_token_ids=config.get("eos_token_id"))
        except Exception as error:
            if "trust_remote_code" in str(error):
                raise ChatError(f"The tokenizer of {name} runs code from its repository. {OPT_IN}") from None
            raise ChatError(f"{name} cannot be read: {one_line(error)}. Check its files.") from None
        if config.get("model_file") and not self.trust_remote_code:
            raise ChatError(f"{name} runs code from its repository. {OPT_IN}")
        return config, wrapper

    @functools.cached_property
    def grammars(self) -> Grammars:
        return Grammars(self._tokenizer, self.template, self.vocabulary.end_ids)

    def prepare(self, request: Request) -> Job:
        options = request.options
        templated = self.template.prompt(request)
        prompt = templated + self.template.encode_prefill(options.prefill)
        room = self._room(len(prompt), options.max_tokens)
        transcript = Transcript(self.vocabulary, self.template.reasoning, templated, options.stop)
        cause: Cause = "context" if options.max_tokens is None else "max_tokens"
        lead = transcript.begin(options.prefill)
        job = Job(request, self, prompt, options.max_tokens or room, cause, transcript, lead)
        if options.constrained:
            transcript.keep_leading_space()
            job.constraint = self.grammars.constraint(options)
            job.constraint.begin(transcript.reasoning, self.template.encode_prefill(lead[1]))
        if self.needs_checkpoints:
            job.branch_points = self.template.branch_points(request, prompt)
            if (turn_end := self.template.turn_end) is not None:
                job.end_stand_ins = dict.fromkeys(self.vocabulary.end_ids - {turn_end}, turn_end)
        return job

    def _room(self, prompt_tokens: int, max_tokens: int | None) -> int:
        room = self.context - prompt_tokens
        context = f"the context of {self.spec.name} is {self.context}"
        if room < 1:
            raise ChatError(
                f"The prompt is {prompt_tokens} tokens and {context}. Shorten it, or undo or reset the session."
            )
        if max_tokens is not None and max_tokens > room:
            raise ChatError(
                f"The prompt is {prompt_tokens} tokens and --max-tokens is {max_tokens}, but {context}. "
                f"Shorten the prompt, or ask for at most {room}."
            )
        return room


def _context_length(config: dict[str, Any]) -> int:
    text = {**config, **(config.get("text_config") or {})}
    stated = next((text[key] for key in CONTEXT_KEYS if text.get(key)), UNSTATED_CONTEXT)
    scaling = text.get("rope_scaling") or text.get("rope_parameters") or {}
    if scaling.get("rope_type", scaling.get("type")) == "yarn":  # stretches the context it was trained on
        return max(stated, int(scaling.get("factor", 1) * scaling.get("original_max_position_embeddings", 0)))
    return int(stated)
