"""Finding the token with which a model ends its turn, from what its chat template writes around an answer."""

from collections.abc import Callable
from typing import Any

# Renders messages as text, with no prompt for a further reply. It gives "" if the template refuses them.
Render = Callable[[list[dict[str, Any]]], str]
QUESTION = {"role": "user", "content": "probe0q"}
ANSWER = {"role": "assistant", "content": "probe1q"}
REASONING = {"reasoning_content": "probe2q"}


def closing_tokens(render: Render, control_tokens_in: Callable[[str], list[int]], reasoning_markers: str) -> list[int]:
    """The control tokens that follow an answer, in order. It is empty if the template ends a turn with plain text."""

    def after(probe: str, *messages: dict[str, Any]) -> list[int]:
        return control_tokens_in(render([QUESTION, *messages]).partition(probe)[2].partition("probe")[0])

    within_a_reply = {
        *control_tokens_in(reasoning_markers),
        *after(REASONING["reasoning_content"], ANSWER | REASONING),
    }
    # In gpt-oss's history an answer ends with the token that closes reasoning. Only a last answer has its own.
    in_history, when_last = after(ANSWER["content"], ANSWER, QUESTION), after(ANSWER["content"], ANSWER)
    return next((ids for ids in (in_history, when_last) if ids and ids[0] not in within_a_reply), [])


def end_ids(closing: list[int], eos_ids: set[int]) -> frozenset[int]:
    """The tokens that end a reply.

    Many configs leave the end of a turn out of their EOS ids, and such a model would go on to write the user's turn.
    A token that comes before an EOS id is not added, since it only closes a wrapper, as `</answer>` does.
    """
    return frozenset(eos_ids.union(closing[:1]) if eos_ids.isdisjoint(closing) else eos_ids)
