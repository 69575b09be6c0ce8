"""What a reply says of itself when it is not simply the next turn of the conversation above it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, cast

from mlx_notebook.chat.log.gaps import Gap, Origin, Reason
from mlx_notebook.chat.log.inputs import Change
from mlx_notebook.chat.log.operations import Call, Removed, Saved
from mlx_notebook.chat.log.state import State
from mlx_notebook.protocol.errors import ChatError

NAMED_GAPS = 6
NAMED_CHANGES = 4


@dataclass(frozen=True)
class Mark:
    # A "stale" reply is not the one that running the notebook would give, so it fails in CI.
    # A "dropped" one is, but a command or a Python call has since taken it out of its session.
    # A "notice" is on a good reply, and says what it was made without, or that it will be dropped further down.
    kind: Literal["stale", "dropped", "notice"]
    text: str


STALE = Mark("stale", "Stale: the conversation above has changed, so this is no longer in it. Run the cell again.")
EDITED = Mark("stale", "Stale: this cell has changed since it last ran. Run it again.")


def mark_of(call: Call | Saved, state: State, dropper: Call | None = None) -> Mark | None:
    """What a reply's output should say, given the state after it and the command below that drops it, if any."""
    if isinstance(call, Call) and (call.lost or call.refusal):
        return None  # The output of a turn that was lost already says that it is not in the history.
    if state.is_stale:
        return STALE
    if state.cell and state.cell.is_edited:
        return EDITED
    if state.changes:
        return _changed(state.changes)
    if isinstance(call, Saved):
        return None
    if isinstance(call.operation, Removed):
        return _dropped(call.operation.by, (), is_newer=False)
    gaps = state.gaps if call.work else ()
    return _dropped(dropper.cell, gaps, is_newer=call.serial > dropper.serial) if dropper else mark_for(gaps)


def mark_for(gaps: Sequence[Gap]) -> Mark | None:
    """The mark of a reply that is in its session, with these gaps above it."""
    if cause := next((gap for gap in gaps if gap.makes_stale), None):
        return Mark("stale", f"Stale: this continues {_describe(cause)}. Run the cells again.")
    return Mark("notice", text) if (text := describe_gaps(gaps)) else None


def describe_gaps(gaps: Sequence[Gap]) -> str:
    """Sentences on how a conversation with these gaps differs from the cells above. Empty if it does not."""
    missing = list({_describe(gap): gap for gap in gaps if gap.is_missing}.values())
    # A missing system prompt matters most, so those cells are the last to go unnamed.
    ranked = sorted(missing, key=lambda gap: not gap.sets_system)[:NAMED_GAPS]
    named = [_describe(gap) for gap in missing if gap in ranked]
    named += [f"and {len(missing) - NAMED_GAPS:,} more"] if len(missing) > NAMED_GAPS else []
    sentences = [f"Left out of the conversation: {'; '.join(named)}."] if missing else []
    sentences += [f"This also continues {_describe(gap)}." for gap in gaps if gap.reason is Reason.OUTSIDE]
    sentences += [f"It still has the old turn of {_describe(gap)}." for gap in gaps if gap.makes_stale]
    return " ".join(sentences)


def _changed(changes: Sequence[Change]) -> Mark:
    for what, origin, nearest, _ in changes:
        if origin:
            used = f"Stale: this used {what} from {origin.name}"
            if nearest:
                return Mark("stale", f"{used}, but above it {nearest.name} sets that. Run that cell, then this one.")
            remedy = "Set it above, to None for no default," if what.startswith("the default") else "Set it above,"
            return Mark("stale", f"{used}, but no cell above it sets that now. {remedy} then run this cell again.")
    if names := list(dict.fromkeys(change.what for change in changes if not change.is_passed_on)):
        if len(names) > NAMED_CHANGES:
            names[NAMED_CHANGES:] = [f"{len(names) - NAMED_CHANGES:,} more"]
        listed = f"{', '.join(names[:-1])} and {names[-1]} have" if names[1:] else f"{names[0]} has"
        return Mark("stale", f"Stale: {listed} changed. Run the cell again.")
    source = cast(Origin, changes[0].nearest).name
    return Mark("stale", f"Stale: this read {changes[0].what} from {source}, which is stale. Run the cells again.")


def _dropped(cell: Origin | None, gaps: Sequence[Gap], is_newer: bool) -> Mark:
    """The mark of a reply that this cell drops. `is_newer` says that the reply came after that cell last ran."""
    above, by = mark_for(gaps), cell and cell.name
    if above and above.kind == "stale":
        return above
    lacks = f" {above.text}" if above else ""
    if is_newer:
        return Mark("notice", f"Further down, {by} drops this from its session.{lacks}")
    return Mark("dropped", f"Stale: {by or 'an undo, reset or load'} has dropped this from its session.{lacks}")


def _describe(gap: Gap) -> str:
    with_it = ", and its system prompt" * gap.sets_system + ", and its tools" * gap.gives_tools
    return f"{gap.name}, which {f'{gap.reason.value} {gap.changed}'.rstrip()}{with_it}"


def refusal_to_save(gaps: Sequence[Gap], file: str) -> ChatError | None:
    """The error for replacing a file with a conversation that has these gaps, if that could lose turns."""
    if not (mark := mark_for([gap for gap in gaps if gap.loses_work])):
        return None
    return ChatError(
        f"{file} was left as it is, since it may hold turns that this kernel lacks. {mark.text} "
        "Run those cells first, or delete them, or save under another name."
    )


def refusal_for(gaps: Sequence[Gap]) -> ChatError | None:
    """The error for a cell with these gaps above it, if one of them is a failure."""
    for gap in gaps:
        if gap.reason is Reason.FAILED and gap.turn and (error := gap.turn.feed.error):
            return type(error)(
                f"Refused, only because {gap.turn.label} failed above, in {gap.name}. "
                f"Mend or delete that cell, or run `%chat reset {gap.turn.reply.session}`."
            )
    return None
