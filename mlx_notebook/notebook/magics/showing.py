"""Showing what a %%chat cell did, in the way that its audience needs."""

from dataclasses import dataclass

from mlx_notebook.chat.context import Entry
from mlx_notebook.chat.pending import Work
from mlx_notebook.chat.sweeps.run import SweepRun
from mlx_notebook.chat.turn import Turn
from mlx_notebook.console import terminal, wording
from mlx_notebook.notebook.cells.executions import Execution
from mlx_notebook.notebook.views.output import MakeBundle, Output
from mlx_notebook.notebook.views.reply_output import ReplyOutput, added_bundle
from mlx_notebook.notebook.views.reply_stream import ReplyStream
from mlx_notebook.notebook.views.sweep_output import SweepOutput
from mlx_notebook.notebook.views.sweep_stream import SweepStream
from mlx_notebook.protocol.errors import ChatError, RecordingError
from mlx_notebook.protocol.messages import Message


@dataclass
class Showing:
    execution: Execution
    format: str
    wait: bool
    hint: str

    def added(self, session: str, message: Message, entry: Entry) -> None:
        output = self._output(lambda stale: added_bundle(session, message, stale))
        output.show()
        entry.on_stale = output.mark_stale
        if behind := entry.behind:
            behind.feed.when_done(lambda: output.mark_stale() if entry.lost else None)

    def reply(self, turn: Turn, entry: Entry | None) -> None:
        feed, final = turn.feed, ReplyOutput(turn, self.format, once=entry is None)
        output = self._output(final.bundle)
        if entry:
            entry.on_stale = output.mark_stale
        if self.execution.audience == "terminal":
            terminal.aside(wording.heading(turn, final.once))
            terminal.stream(feed)
        elif self.execution.audience == "live" and not feed.ending:
            final.raises = self.wait
            output.stream(ReplyStream(final, self.hint), blocking=self.wait)
            if not self.wait:
                return
            _block(turn)
            output.finish()
        else:
            _block(turn)
            if not feed.error:
                output.show()
        if error := feed.error:
            raise type(error)(str(error))

    def sweep(self, session: str, run: SweepRun) -> None:
        final = SweepOutput(session, run, self.format)
        output = self._output(final.bundle)
        is_live = self.execution.audience == "live"
        if is_live:
            output.stream(SweepStream(final, self.hint), blocking=self.wait)
            if not self.wait:
                return
        _block(run)
        if is_live:
            output.finish()
        else:
            output.show()
        # One row's failure is a result. A recording's, or every row's, is the cell's.
        errors: list[ChatError] = [row.error for row in run.rows if isinstance(row.error, RecordingError)]
        if not errors and all(row.error for row in run.rows):
            errors = [row.error for row in run.rows if row.error]
        if errors:
            raise type(errors[0])(f"{len(errors)} of {len(run.rows)} rows failed. The first: {errors[0]}")
        run.check_min_pass()

    def _output(self, make_bundle: MakeBundle) -> Output:
        return Output(self.execution.shell, make_bundle, updatable=self.execution.audience == "live")


def _block(work: Work) -> None:
    try:
        work.wait()
    except KeyboardInterrupt:
        work.cancel()
        raise
