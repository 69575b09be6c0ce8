"""One pass over some of the texts of an `--among` row, whose cache holds all of its prompt but the last token."""

from itertools import islice

from mlx_notebook.engine.decoding.row import Row
from mlx_notebook.engine.decoding.scoring import Scoring
from mlx_notebook.engine.scheduling.prefill import MAX_LOGITS
from mlx_notebook.engine.scheduling.state import SchedulerState

# A pass may borrow this share of the store's room. The rest keeps the latest prefixes, which other rows will want.
BORROWED_SHARE = 0.5
# A runner may pad every text to the pass's longest. Past this many tokens of padding, another pass costs less.
MAX_PADDING = 24


def score_some(row: Row, scoring: Scoring, state: SchedulerState, chunk: int) -> int:
    """Score as many texts as `chunk` tokens and the budget allow, and at least one. Returns the tokens computed."""
    runner, width = state.models[row.files].runner, len(scoring.waiting[0].ids)
    room, each = max(state.budget - state.reserved_bytes(), 0), runner.branch_bytes(row.fed, width)
    # The row has reserved the bytes for one branch.
    most = min(max(min(chunk, MAX_LOGITS) // width, 1), 1 + int(room * BORROWED_SHARE / each))
    branches, padding = [], 0
    for candidate in islice(scoring.waiting, most):
        if (padding := padding + width - len(candidate.ids)) > MAX_PADDING:
            break
        # Each branch starts with the prompt's last token, whose logits would otherwise need a pass of their own.
        branches.append([row.tokens[-1], *candidate.ids[:-1]])
    state.store.resize(room - each * (len(branches) - 1))
    try:
        row.score(scoring, runner.forward_branches(row, branches))
    finally:
        state.fit_store()
    return sum(map(len, branches))
