"""Making a sweep's rows: rendering each from the values of the moment when the sweep began."""

import contextvars
import re
from collections import ChainMap, defaultdict, deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

from mlx_notebook.chat.log.conversation import Conversation, Entry
from mlx_notebook.chat.log.log import History
from mlx_notebook.chat.options.resolution import resolve
from mlx_notebook.chat.replies.feed import Feed
from mlx_notebook.chat.replies.reply import Reply
from mlx_notebook.chat.templating.expressions import Variables
from mlx_notebook.chat.templating.including import included_so_far
from mlx_notebook.chat.templating.pictured import Pictured
from mlx_notebook.chat.templating.render import names_in
from mlx_notebook.chat.turn import Turn
from mlx_notebook.chat.values.confinement import Included
from mlx_notebook.chat.values.held_files import HeldFiles
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.events import Ending, Failed
from mlx_notebook.store.store import Store
from mlx_notebook.sweeps.inputs import mentions
from mlx_notebook.sweeps.inputs.grid import PROMPT, Combination, VariantKey
from mlx_notebook.sweeps.inputs.snapshots import NotPlain, frozen
from mlx_notebook.sweeps.prompts.composer import Composed, Composer
from mlx_notebook.sweeps.prompts.examples import Examples
from mlx_notebook.sweeps.rows.row import SweepRow, model_and_system
from mlx_notebook.sweeps.spec import SweepSpec
from mlx_notebook.worker import Worker

Parent = Callable[[Variables], Conversation]  # finds the conversation that a row continues
# A row weighs 1, and this much more for each character and each new image. That bounds the rows in memory.
CHARACTER_WEIGHT, IMAGE_WEIGHT = 1 / 8_000, 200
MOST_ROWS_SEARCHED_FOR_A_BASELINE = 20_000


@dataclass(frozen=True)
class _Rendered:
    """What the samples of one input share."""

    number: int
    basis: Conversation
    composed: Composed
    first_seed: int


class RowMaker:
    """With no `parent`, each row continues its row of an earlier sweep. Any thread may call `row`.

    Plain data is copied, so that later cells cannot change it. Code and objects cannot be, which `calls_code` says.
    """

    def __init__(
        self, spec: SweepSpec, history: History, parent: Parent | None, store: Store, tools: Worker, has_check: bool
    ) -> None:
        self.spec, self._grid, self._store, self._parent = spec, (grid := spec.grid), store, parent
        self.runtime, self._session = history.runtime.as_it_is_now(), history.name
        self.included: defaultdict[VariantKey, Included] = defaultdict(dict)
        row_names = {*grid.variables(dict.fromkeys(grid.columns)), *grid.renamed}
        # What is the same for every row is worked out once, now.
        options, constant = spec.options.split(row_names)
        self.constant = {"tool_thread": tools} | constant.render(spec.variables)
        for name in self.constant.keys() & {"schema", "template_arg"}:
            with suppress(NotPlain):
                self.constant[name] = frozen(self.constant[name])
        parent_varies = any(names_in(text) & row_names for text in spec.parent_templates)
        self._basis = parent(spec.variables) if parent and not parent_varies else None
        self.has_one_model = not (parent_varies or not parent or options.values.keys() & {"model", "base_url"})
        templates = [*([] if spec.options.is_raw else [spec.template]), *grid.wordings, *options.texts]
        templates += [spec.examples.answer] if spec.examples else []
        names = spec.fields.union(options.names, *(mentions.in_template(text, grid.columns) for text in templates))
        names |= spec.examples.names_in_choice if spec.examples else set()
        self.calls_code = parent_varies or bool(names & grid.not_plain) or any(map(_calls_open, templates))
        variables = {**spec.variables}
        for name in (names - row_names) & variables.keys():
            try:
                variables[name] = frozen(variables[name])
            except (NotPlain, RecursionError):
                self.calls_code = True
        with_baseline = has_check and grid.size <= MOST_ROWS_SEARCHED_FOR_A_BASELINE
        examples = Examples(spec.examples, variables, row_names, with_baseline) if spec.examples else None
        seed = self.runtime.defaults.get("seed", 0)
        self.composer = Composer(spec.template, options, self.constant, variables, examples, seed)
        # Code may write the same file, or draw on the same figure, for each row.
        self._files = None if self.calls_code else HeldFiles()
        self._context = contextvars.copy_context()
        self._last: _Rendered | None = None
        self._recent_images: deque[str] = deque(maxlen=64)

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
            prompt = rendered.composed.variables.get(PROMPT)
            prompt = prompt.shown() if isinstance(prompt, Pictured) else prompt
            row = SweepRow(index, inputs, turn.reply, turn.feed, turn, turn.messages[0])
            row.conversation = rendered.basis.plus(Entry.of_turn(turn))
            row.asked_with = model_and_system(turn)
            row.weight += self._weight(turn)
            shown = rendered.composed.examples
            row.examples, row.has_nearest = [message.shown for message in shown.messages], shown.are_nearest
            row.copied_answer = shown.copied
        if self._grid.has_prompts:
            inputs.row.setdefault(PROMPT, prompt)  # Checks see it too, unless an input has the name.
        return row

    def _turn(self, index: int, inputs: Combination) -> tuple[Turn, _Rendered]:
        if inputs.unreadable:
            raise ChatError(inputs.unreadable)
        number, sample = divmod(index, self._grid.samples)

        def plan(rendered: _Rendered, **more: Any) -> Turn:
            messages, given = rendered.composed.messages, rendered.composed.given | more
            return rendered.basis.plan_turn(self.runtime, messages, given, self._session, self._store, True)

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

    def compose(self, inputs: Combination) -> Composed:
        # In a prompt, an empty cell is empty text and never "nan".
        cells = self._grid.variables({key: "" if value is None else value for key, value in inputs.row.items()})
        if using := self.spec.using:
            given = self.composer.options.render(ChainMap(cells, self.composer.variables))  # type: ignore[arg-type]
            return using.compose(inputs.row, self.constant | given)
        variant_columns = inputs.variant.keys() - ({PROMPT} if self._grid.has_prompts else set())
        variant = {name: cell for name, cell in cells.items() if name in variant_columns}
        return self.composer.compose(cells, inputs.template, variant)

    def _render(self, number: int, inputs: Combination) -> _Rendered:
        included_so_far.set(self.included[inputs.variant_key])  # Each row is made in a context of its own.
        composed = self.compose(inputs)
        basis = self._basis or (self._parent(composed.variables) if self._parent else inputs.conversation)
        return _Rendered(number, basis or Conversation(), composed, 0)

    def _weight(self, turn: Turn) -> float:
        images = (image for message in (*turn.examples, *turn.messages) for image in message.images)
        new = [image.digest for image in images if image.digest not in self._recent_images]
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
