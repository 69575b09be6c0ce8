"""A frozen prompt, as users hold it."""

import functools
import os
from typing import TYPE_CHECKING, Any

from mlx_notebook.chat.log.log import History
from mlx_notebook.chat.options.resolution import checked, with_key_tied
from mlx_notebook.chat.replies.reply import Reply
from mlx_notebook.chat.runtime import default_runtime
from mlx_notebook.formatting import clip, inert, plural
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.messages import to_openai
from mlx_notebook.store.memory import Memory
from mlx_notebook.sweeps.prompts import prompt_file
from mlx_notebook.sweeps.prompts.frozen import FrozenPrompt

if TYPE_CHECKING:
    from mlx_notebook.api.sweep import Sweep


class Prompt:
    """One variant of a sweep, to ask with anywhere. `Sweep.freeze` and `Prompt.load` give one."""

    def __init__(self, frozen: FrozenPrompt) -> None:
        if not isinstance(frozen, FrozenPrompt):
            raise ChatError("A Prompt comes from a sweep's freeze(), or from Prompt.load(path).")
        self._frozen, self._row_memory = frozen, Memory()

    def __call__(self, /, *unnamed: Any, **row: Any) -> Reply:
        """Ask about one row, whose fields are given by name, and return at once."""
        self._frozen.check_fields([*row, *["a value with no name"] * bool(unnamed)], allows_others=False)
        composed = self._frozen.compose(row)
        turn = self._frozen.conversation.plan_turn(default_runtime, composed.messages, composed.given)
        turn.start()
        return turn.reply

    def messages(self, /, **row: Any) -> list[dict[str, Any]]:
        """A row's messages, in OpenAI's shape. Options, such as `prefill`, are not among them."""
        self._frozen.check_fields(row, allows_others=False)
        composed = self._frozen.compose(row)
        earlier = self._frozen.conversation.messages(composed.given.get("system"))
        messages = map(to_openai, (*earlier, *composed.examples.messages, *composed.messages))
        return [{key: value for key, value in each.items() if key not in ("thinking", "spacing")} for each in messages]

    def sweep(self, each: Any, **options: Any) -> "Sweep":
        """Ask about each row of a table that has its fields. The options are those of `Session.sweep`."""
        from mlx_notebook.api.sweep import sweep_of_prompt  # A Sweep makes Prompts, and a Prompt makes Sweeps.

        history = History(default_runtime, self._frozen.conversation)
        return sweep_of_prompt(self._frozen, history, self._row_memory, each, options)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as JSON. It replaces only a saved prompt."""
        prompt_file.save(self._frozen, path)

    @staticmethod
    def load(path: str | os.PathLike[str], **options: Any) -> "Prompt":
        """Open a saved prompt, which runs nothing. `options`, such as `base_url`, take the place of its own."""
        given = with_key_tied(checked(options), default_runtime.defaults)
        return Prompt(prompt_file.load(path).with_options(given))

    def __repr__(self) -> str:
        prompt = self._frozen
        parts = [f"({', '.join(map(str, prompt.fields))})", prompt.options["model"]]
        if examples := prompt.examples:
            chosen = f"the nearest {examples.shots or len(examples.table):,} of " * examples.nearest
            parts.append(chosen + plural(len(examples.table), "example"))
        parts += [plural(len(prompt.messages), "earlier message")] * bool(prompt.messages)
        parts += ["calibrated"] * bool(prompt.offsets)
        if held := [*map(_described, prompt.values.items()), *prompt.included]:
            parts.append(f"holds {', '.join(held)}")
        return inert(f"<Prompt{'; '.join(parts)}>")

    @functools.cached_property
    def _content(self) -> str:
        return prompt_file.as_text(self._frozen)


def _described(variable: tuple[str, Any]) -> str:
    """A dict's keys are shown, since it may have been kept with more than its owner meant to share."""
    name, value = variable
    if isinstance(value, dict):
        return f"{name} ({clip(', '.join(map(str, value)), 100)})"
    return f"{name} ({plural(len(value), 'item')})" if isinstance(value, list | tuple) else name


def frozen_of(prompt: Any) -> FrozenPrompt:
    """The data behind a prompt. It is a function so that it stays out of Prompt's public members."""
    if not isinstance(prompt, Prompt):
        raise ChatError(f"using takes a Prompt, not {type(prompt).__name__}. Make one with a sweep's freeze().")
    return prompt._frozen


def content_of(prompt: Prompt) -> tuple[Any, ...]:
    """Equal for prompts that ask the same."""
    return prompt._content, prompt._frozen.options.get("base_url")
