"""Making a sweep's rows: rendering each from the values of the moment when the sweep began."""

import contextvars
import re
from collections import ChainMap, deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

from mlx_notebook.chat.log.conversation import Conversation, Entry
from mlx_notebook.chat.log.log import History
from mlx_notebook.chat.messages import question
from mlx_notebook.chat.options.resolution import resolve
from mlx_notebook.chat.replies.feed import Feed
from mlx_notebook.chat.replies.reply import Reply
from mlx_notebook.chat.templating.expressions import Variables
from mlx_notebook.chat.templating.pictured import Pictured
from mlx_notebook.chat.templating.render import names_in, render_message
from mlx_notebook.chat.turn import Turn
from mlx_notebook.chat.values.held_files import HeldFiles
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.events import Ending, Failed
from mlx_notebook.protocol.messages import Message
from mlx_notebook.store.store import Store
from mlx_notebook.sweeps.inputs import mentions
from mlx_notebook.sweeps.inputs.grid import PROMPT, Combination
from mlx_notebook.sweeps.inputs.snapshots import NotPlain, frozen
from mlx_notebook.sweeps.rows.row import SweepRow
from mlx_notebook.sweeps.spec import SweepSpec
from mlx_notebook.worker import Worker

Parent = Callable[[Variables], Conversation]  # finds the conversation that a row continues
# A row weighs 1, and this much more for each character and each new image. That bounds the rows in memory.
CHARACTER_WEIGHT, IMAGE_WEIGHT = 1 / 8_000, 200


@dataclass(frozen=True)
class _Rendered:
    """What the samples of one input share."""

    number: int
    basis: Conversation
    messages: tuple[Message, ...]
    given: dict[str, Any]
    prompt: str | None
    first_seed: int


class RowMaker:
    """With no `parent`, each row continues its row of an earlier sweep. Any thread may call `row`.

    Plain data is copied, so that later cells cannot change it. Code and objects cannot be, which `calls_code` says.
    """

    def __init__(self, spec: SweepSpec, history: History, parent: Parent | None, store: Store, tools: Worker) -> None:
        self._spec, self._grid, self._store, self._parent = spec, spec.grid, store, parent
        self.runtime, self._session = history.runtime.as_it_is_now(), history.name
        of_a_row = {*spec.grid.variables(dict.fromkeys(spec.grid.columns)), *spec.grid.renamed}
        # What is the same for every row is worked out once, now.
        self._options, constant = spec.options.split(of_a_row)
        self._constant = {"tool_thread": tools} | constant.render(spec.variables)
        for name in self._constant.keys() & {"schema", "template_arg"}:
            with suppress(NotPlain):
                self._constant[name] = frozen(self._constant[name])
        parent_varies = any(names_in(text) & of_a_row for text in spec.parent_templates)
        self._basis = parent(spec.variables) if parent and not parent_varies else None
        self.has_one_model = not (parent_varies or not parent or self._options.values.keys() & {"model", "base_url"})
        self.calls_code = parent_varies
        self._variables = {**spec.variables}
        templates = [*([] if spec.options.is_raw else [spec.template]), *spec.grid.wordings, *self._options.texts]
        names = set(self._options.names).union(*(mentions.in_template(text, spec.grid.columns) for text in templates))
        try:
            self._variables |= {
                name: frozen(spec.variables[name]) for name in names - of_a_row if name in spec.variables
            }
        except (NotPlain, RecursionError):
            self.calls_code = True
        self.calls_code |= bool(names & spec.grid.not_plain) or any(map(_calls_open, templates))
        # Code may write the same file, or draw on the same figure, for each row.
        self._files = None if self.calls_code else HeldFiles()
        self._context = contextvars.copy_context()
        self._last: _Rendered | None = None
        self._recent_images: deque[str] = deque(maxlen=8)

    def holding_files(self) -> AbstractContextManager[None]:
        return self._files.in_use() if self._files else nullcontext()

    def row(self, index: int) -> SweepRow:
        """A row that cannot be made has ended already, with its error."""
        return self._context.copy().run(self._row, index)

    def _row(self, index: int) -> SweepRow:
        inputs = self._grid.inputs(index)
        try:
            turn, rendered = self._turn(index, inputs)
        except ChatError as error:
            row = ended_row(index, inputs, Failed(type(error)(str(error))), self._session)
            prompt = None
        else:
            model, prompt = turn.model, rendered.prompt
            row = SweepRow(index, inputs, turn.reply, turn.feed, turn, turn.messages[0])
            row.conversation = rendered.basis.plus(Entry.of_turn(turn))
            row.asked_with = {"model": model.name, "revision": model.revision, "adapter_path": model.adapter_path}
            row.asked_with |= {"system": turn.system or "", "base_url": model.base_url}
            row.weight += self._weight(turn)
        if self._grid.has_prompts:
            inputs.row.setdefault(PROMPT, prompt)  # Checks see it too, unless an input has the name.
        return row

    def _turn(self, index: int, inputs: Combination) -> tuple[Turn, _Rendered]:
        if inputs.unreadable:
            raise ChatError(inputs.unreadable)
        number, sample = divmod(index, self._grid.samples)

        def plan(rendered: _Rendered, **more: Any) -> Turn:
            given = rendered.given | more
            return rendered.basis.plan_turn(self.runtime, rendered.messages, given, self._session, self._store, True)

        if not (sample and (rendered := self._last) and rendered.number == number):
            with self.holding_files():
                _ = inputs.input_key  # It is found now, while any picture in it is held.
                rendered = self._render(number, inputs)
            first = plan(rendered)
            if self._grid.samples == 1:
                return first, rendered
            if first.options.among:
                raise ChatError("among gives the same answer every time. Remove samples, and read the reply's probs.")
            self._last = rendered = replace(rendered, first_seed=first.options.seed)
            if not sample:
                return first, rendered
        return plan(rendered, seed=rendered.first_seed + sample), rendered

    def _render(self, number: int, inputs: Combination) -> _Rendered:
        # In a prompt, an empty cell is empty text and never "nan".
        cells = self._grid.variables({key: "" if value is None else value for key, value in inputs.row.items()})
        variables, shown = ChainMap(cells, self._variables), None
        if inputs.template is not None:
            prompt = render_message(inputs.template, variables, "Fix that template in the prompts")
            variables, shown = (
                variables.new_child({PROMPT: prompt}),
                prompt.shown() if isinstance(prompt, Pictured) else prompt,
            )
        basis = self._basis or (self._parent(variables) if self._parent else inputs.conversation or Conversation())
        text = self._spec.options.message(self._spec.template, variables)
        given = self._constant | (self._options.render(variables) if self._options.values else {})
        return _Rendered(number, basis, question(text, given), given, shown, 0)

    def _weight(self, turn: Turn) -> float:
        new = [image.digest for image in turn.messages[0].images if image.digest not in self._recent_images]
        self._recent_images += new
        return len(turn.messages[0].text) * CHARACTER_WEIGHT + len(new) * IMAGE_WEIGHT


def ended_row(index: int, inputs: Combination, ending: Ending, session: str | None) -> SweepRow:
    """A row that is never sent."""
    feed = Feed()
    if inputs.follows and isinstance(ending, Failed):
        follow(feed, inputs.follows)  # If the earlier row was lost, that is the cause to report.
    feed.push(ending)
    return SweepRow(index, inputs, Reply(feed, session, 0, "", resolve({})), feed)


def follow(feed: Feed, earlier: Feed) -> None:
    """End a row as the earlier sweep's row ended, if that one has an error or was stopped."""
    if error := earlier.error:
        feed.push(Failed(type(error)(f"The row that this one follows failed: {error}")))
    elif earlier.lost:
        feed.cancel("the row that it follows was stopped")


def _calls_open(template: str) -> bool:
    """Whether it reads a file by other means than `include`, so that a later cell could change what it finds."""
    return re.search(r"\bopen\(|\.read_(text|bytes)\(", template) is not None
