"""Computing a row's prompt, a chunk at a time, up to the reply's first token."""

from mlx_notebook.engine.decoding.logits import to_host
from mlx_notebook.engine.decoding.row import Row
from mlx_notebook.engine.kv.store import KVStore
from mlx_notebook.engine.runners.protocol import Runner, Span
from mlx_notebook.engine.scheduling.loaded_model import LoadedModel
from mlx_notebook.engine.scheduling.reuse import publish
from mlx_notebook.protocol.events import Progress
from mlx_notebook.protocol.request import Expected

# Up to this many of a prompt's last tokens run in the pass that gives its logits. A runner may compute logits for all
# of them, which for so few costs less than a second pass.
FINAL_PASS = 32
# Verifying and scoring hold a vocabulary's worth of logits for every token of a pass, so their passes are kept short.
MAX_LOGITS = 256


def tokens_to_goal(row: Row) -> int:
    """The tokens to compute before the row reaches its next mark, or else its reply's first token."""
    return min((mark - row.fed for mark in row.marks if mark > row.fed), default=tokens_left(row))


def tokens_left(row: Row) -> int:
    """The rest of the row's prompt, and of any texts that it scores."""
    return row.unfed + (scoring.tokens_left if (scoring := row.prepared.scoring) else 0)


def has_only_texts_left(row: Row) -> bool:
    """Whether the row scores texts, and all of its prompt is computed but the last token, which runs with them."""
    return bool(row.prepared.scoring) and row.fed == len(row.tokens) - 1


def advance(row: Row, model: LoadedModel, store: KVStore, chunk: int) -> int:
    """Run the row's next pass, and return how many tokens it held."""
    start, last = row.fed, len(row.tokens) - 1
    is_final = len(row.tokens) - start <= FINAL_PASS and not row.prepared.scoring
    end = len(row.tokens) if is_final else min(start + chunk, last)
    if not model.runner.trims:
        # A checkpoint can be taken only where a pass ends.
        end = min(end, start + tokens_to_goal(row))
    if (end := row.pass_end(end)) <= last:
        model.prefill(row, row.tokens[start:end])
        if any(start < mark <= end for mark in row.marks):
            publish(row, model, store)
        row.report(Progress("prefill", done=end, total=len(row.tokens)))
    elif expected := row.request.expected:
        _verify(row, model.runner, expected)
    else:
        (logits,) = model.runner.forward([Span(row, row.tokens[start:], logit_count=1)])
        Row.draw([row], [logits[0]])
        row.settle()
        # A cache that cannot be sliced has already been stored at the row's marks.
        if row.cache and row.cache.is_sliceable:
            publish(row, model, store)
    return row.fed - start


def group(first: Row, rows: list[Row], model: LoadedModel, room: int) -> list[Row]:
    """The rows that will finish their prompts in one pass with `first`, or nothing if it goes alone."""
    if not _may_join_a_group(first):
        return []
    others = [row for row in rows if row is not first and row.can_share_a_pass(first) and _may_join_a_group(row)]
    return model.runner.prefill_group(first, others, room)


def advance_group(rows: list[Row], model: LoadedModel) -> int:
    """Compute each prompt but its last token, which is left to the first decode pass. Returns the tokens computed."""
    spans = [Span(row, row.tokens[row.fed : -1]) for row in rows]
    if count := sum(span.length for span in spans):
        model.runner.forward(spans)
    return count


def _may_join_a_group(row: Row) -> bool:
    """A group's pass neither stops at marks nor checks recorded tokens, nor scores texts, nor reads images."""
    has_prompt_to_read = not has_only_texts_left(row) if row.prepared.scoring else row.decodes
    return has_prompt_to_read and not row.has_image_to_read and all(mark <= row.fed for mark in row.marks)


def _verify(row: Row, runner: Runner, expected: Expected) -> None:
    """Feed recorded tokens as if they had been drawn, and check each."""
    recorded = expected.token_ids[row.generated : -1][: MAX_LOGITS - 1]
    # An id outside the vocabulary would read past the embeddings. It fails its check before its stand-in matters.
    forced = [id if 0 <= id < runner.vocabulary_size else 0 for id in recorded]
    (logits,) = runner.forward([Span(row, row.tokens[row.fed :] + forced, logit_count=len(forced) + 1)])
    for each in to_host(logits):
        row.verify(each, expected)
