"""`--overflow drop-oldest`: which turns to leave out of a conversation that has outgrown the model's context.

Dropping a turn changes the start of the prompt, and so costs the whole cached prefix. The history is therefore cut
only between large groups of turns. Where a group ends depends on nothing later, so the next turns are cut there too.
"""

import bisect
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from mlx_notebook.engine.text.chat_template import ChatTemplate
from mlx_notebook.protocol.messages import Message
from mlx_notebook.protocol.request import Request

GROUPS_PER_CONTEXT = 3
MARKER_TOKENS = 5  # A template writes about this many tokens around each message.
# Without --max-tokens, a reply is left a quarter of the context, up to this many tokens.
MAX_RESERVED_TOKENS = 1024


def without_oldest_turns(request: Request, template: ChatTemplate, context: int) -> Request:
    """The request with as many turns as leave room for its reply. Its last question stays, even if too long."""
    messages, options = request.messages, request.options
    longest_label = max((template.rough_size(text) + MARKER_TOKENS for text in options.among), default=0)
    reply_tokens = longest_label or options.max_tokens or min(context // 4, MAX_RESERVED_TOKENS)
    room = context - reply_tokens - len(template.encode_prefill(options.prefill))
    sizes = [template.rough_size_of(message, request) + MARKER_TOKENS for message in messages]

    def starting_at(cut: int) -> Request:
        kept = (message for at, message in enumerate(messages) if at >= cut or message.role == "system")
        return replace(request, messages=tuple(kept))

    def fits(cut: int) -> bool:
        # The rough sizes spare rendering and tokenising a history that is many times too long.
        return sum(sizes[cut:]) < 2 * context and len(template.prompt_of_any_length(starting_at(cut))) <= room

    *cuts, last_turn = _cuts(messages, sizes, context)
    return starting_at([*cuts, last_turn][bisect.bisect_left(cuts, True, key=fits)])


def _cuts(messages: Sequence[Message], sizes: list[int], context: int) -> list[int]:
    """Where the prompt may start, in order: at each group of turns, and then at each turn of the last group."""
    spoken = [at for at, message in enumerate(messages) if message.role != "system"]
    starts = [0, *(at for at in spoken[1:] if messages[at].role == "user")]
    droppable = [size * (message.role != "system") for message, size in zip(messages, sizes, strict=True)]
    system_tokens = sum(sizes) - sum(droppable)
    cuts, group = [0], 0
    for start, end in pairwise(starts):
        turn = sum(droppable[start:end])
        if start and group + turn > (context - system_tokens) // GROUPS_PER_CONTEXT:
            cuts.append(start)
            group = 0
        group += turn
    return cuts + [start for start in starts if start > cuts[-1]]
