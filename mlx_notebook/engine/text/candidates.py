"""The texts of `--among` as tokens, each written as the model would write it for its whole answer."""

import codecs
from dataclasses import dataclass, replace

from mlx_notebook.engine.text.chat_template import ChatTemplate
from mlx_notebook.engine.text.reasoning import ReasoningFormat, ReasoningSplitter
from mlx_notebook.engine.text.vocabulary import Vocabulary
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.request import NO_REASONING, Request

# A text is scored in one pass, which holds a vocabulary's worth of logits for each of its tokens.
MAX_TEXT_TOKENS = 512


@dataclass(frozen=True)
class Candidate:
    index: int  # its place in `among`
    ids: list[int]  # what follows the prompt, up to and including the end token
    pieces: list[str]  # the text that each of those tokens adds to the reply


def without_reasoning(request: Request) -> Request:
    """The request as if it had --no-think. Otherwise the texts would be scored where the model expects to reason."""
    arguments = NO_REASONING | request.options.template_args
    return replace(request, options=replace(request.options, template_args=arguments))


def way_to_answer(format: ReasoningFormat | None, prompt_end: str, prefill: str) -> tuple[str, str]:
    """What must follow the template's prompt for the answer to come next, and the start of that answer.

    Reasoning that the template or the prefill leaves open is closed. A prefill with no marker starts the answer.
    """
    if format is None:
        return "", prefill
    splitter = ReasoningSplitter(format, prompt_end)
    written, answer = "", prefill
    if any(marker in prefill for marker in format.markers):
        answer = splitter.feed(prefill)[1]
        written = prefill.removesuffix(answer)
    # Models that reason in <think> tags are trained with line breaks around the closing one.
    before, after = ("\n", "\n\n") if format.close == "</think>" else ("", format.header)
    if splitter.state == "thinking":
        written += ("" if (prompt_end + written).endswith(before) else before) + format.close
    if splitter.state == "undecided":
        written += format.direct_header
    elif not (answer and answer != prefill) and written.endswith(format.close):
        written += after
    return written, answer


def candidates(
    template: ChatTemplate, vocabulary: Vocabulary, texts: tuple[str, ...], start: str, space: str
) -> list[Candidate]:
    """The texts that begin with `start`, each from there on and after `space`. Raises ChatError if there is none."""
    if (end := template.end) is None:
        raise ChatError("This model has no token that ends a reply, so --among cannot score one. Use --choice.")
    found = []
    for index, text in enumerate(texts):
        if text.startswith(start):
            rest = space + text.removeprefix(start)
            ids = template.encode_text(rest)
            if vocabulary.text(ids) != rest:
                raise ChatError(
                    f"--among cannot score {text!a:.80}, as this model's tokenizer turns it into "
                    f"{start + vocabulary.text(ids).removeprefix(space)!a:.80}. Spell it in another way."
                )
            if len(ids) > MAX_TEXT_TOKENS:
                raise ChatError(
                    f"The --among text {text!r:.60} has {len(ids)} tokens, and the limit is {MAX_TEXT_TOKENS}. "
                    "Shorten it."
                )
            decoder = codecs.getincrementaldecoder("utf-8")()
            pieces = [decoder.decode(vocabulary.piece(id)) for id in ids] + [""]
            found.append(Candidate(index, [*ids, end], [pieces[0].removeprefix(space), *pieces[1:]]))
    if not found:
        raise ChatError(
            f"No --among text starts with the --prefill {start!r:.80}. Each text is a whole reply, so put those "
            "words at the start of each, or remove --prefill."
        )
    return found
