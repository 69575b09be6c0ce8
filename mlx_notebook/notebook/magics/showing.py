"""Showing what a %%chat cell did, in the way that its audience needs."""

from dataclasses import dataclass

from mlx_notebook.chat.turn import Turn
from mlx_notebook.console import terminal, wording
from mlx_notebook.notebook.cells.cell import MagicCall
from mlx_notebook.notebook.cells.executions import Execution
from mlx_notebook.notebook.views.as_sent import AsSent
from mlx_notebook.notebook.views.output import Output
from mlx_notebook.notebook.views.reply_output import ReplyOutput, added_bundle
from mlx_notebook.notebook.views.reply_stream import ReplyStream
from mlx_notebook.notebook.views.sweep_output import SweepOutput
from mlx_notebook.notebook.views.sweep_stream import SweepStream
from mlx_notebook.protocol.errors import ChatError, RecordingError
from mlx_notebook.protocol.messages import Message
from mlx_notebook.sweeps.running.run import SweepRun
from mlx_notebook.worker import Worker


@dataclass
class Showing:
    execution: Execution
    tool_thread: Worker
    format: str
    wait: bool
    hint: str

    def added(self, call: MagicCall, session: str, message: Message, sent: AsSent) -> None:
        Output(self.execution, call, lambda: added_bundle(session, message, sent)).show()

    def reply(self, call: MagicCall, turn: Turn, once: bool, sent: AsSent) -> None:
        """A cell that waits raises its reply's failure. One that does not wait shows it, however soon it comes."""
        final = ReplyOutput(turn, self.format, once, sent)
        output, is_live = Output(self.execution, call, final.bundle), self.execution.audience == "live"
        waits = self.wait or turn.runs_tools
        final.raises = waits or not is_live
        if self.execution.audience == "terminal":
            terminal.aside(wording.heading(turn, once))
            terminal.stream(turn.feed, self.tool_thread)
        elif is_live and not turn.done:
            output.stream(ReplyStream(final, self._hint_for(call)))
            if waits:
                self.block(turn)
                output.finish()
        else:
            self.block(turn)
            if not (turn.feed.error and final.raises):
                output.show()
        if final.raises and (error := turn.feed.error):
            raise _explained(error, call)

    def sweep(self, call: MagicCall, session: str, run: SweepRun, sent: AsSent) -> None:
        final = SweepOutput(session, run, self.format, sent, is_watched=self.execution.can_update)
        output = Output(self.execution, call, final.bundle)
        is_live, waits = self.execution.audience == "live", self.wait or run.runs_tools or run.must_be_waited_for
        if is_live:
            output.stream(SweepStream(final, self._hint_for(call)))
            if not waits:
                return
        self.block(run)
        if is_live:
            output.finish()
        else:
            output.show()
        if call.refusal:
            raise _explained(call.refusal, call)
        raise_failure(run, call)
        run.check_min_pass()

    def block(self, work: Turn | SweepRun) -> None:
        """Wait for a cell's own work, and run its tools. An interrupt cancels it."""
        try:
            if work.runs_tools:
                work.when_done(lambda: self.tool_thread.post(lambda: None))  # This ends the last wait below.
                while not work.done:
                    self.tool_thread.run_next()
            work.wait()
        except KeyboardInterrupt:
            work.cancel()
            raise

    def _hint_for(self, call: MagicCall) -> str:
        """What the live view says from its start, so that nobody waits for a reply that lacks what it needs."""
        return " ".join(filter(None, (call.mark.text if call.mark else "", self.hint.strip())))


def raise_failure(run: SweepRun, call: MagicCall | None = None) -> None:
    """A row with an error is a result of the sweep. The cell fails if every row has one, or if a recording does."""
    errors = run.errors.of_a_recording
    errors = run.errors.all if not errors.count and run.errors.all.count == run.size else errors
    if errors.first:
        raise _explained(errors.first, call, f"{errors.count} of {run.size} rows failed. The first: ")


def _explained(error: ChatError, call: MagicCall | None, lead: str = "") -> ChatError:
    """The error to raise. A miss in a recording may only follow from a cell above that has no turn."""
    if isinstance(error, RecordingError) and call and call.mark_when_sent and not call.refusal:
        lead = f"This may only follow from a cell above. {call.mark_when_sent.text}\n{lead}"
    return type(error)(f"{lead}{error}")
