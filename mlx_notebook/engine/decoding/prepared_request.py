"""Turning a request into tokens and into what decoding will need, or refusing it."""

from dataclasses import dataclass, field, replace

from llguidance import LLMatcher

from mlx_notebook.engine.decoding.call_constraint import CallConstraint
from mlx_notebook.engine.decoding.constraints import Announcements, Constraint
from mlx_notebook.engine.decoding.scoring import Scoring
from mlx_notebook.engine.decoding.verification import check_prompt
from mlx_notebook.engine.kv.prefixes import common_prefix
from mlx_notebook.engine.loading.model_files import ModelFiles
from mlx_notebook.engine.text.candidates import candidates, way_to_answer, without_reasoning
from mlx_notebook.engine.text.detokenizer import PROMPT_END_TOKENS, Detokenizer
from mlx_notebook.engine.text.overflow import without_oldest_turns
from mlx_notebook.engine.text.sight import PlacedImage, blind_error
from mlx_notebook.engine.text.tools.splitter import CallSplitter
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.events import Event, Finished, Started
from mlx_notebook.protocol.messages import Message
from mlx_notebook.protocol.request import Cause, Options, Request


@dataclass
class PreparedRequest:
    """A request that needs no more calls to the tokenizer, so that the engine's thread can run it."""

    request: Request
    prompt: list[int]
    limit: int  # the most tokens that it may generate
    limit_cause: Cause
    detokenizer: Detokenizer
    lead: tuple[str, str]  # the reasoning and the answer that --prefill supplies
    constraint: Constraint | CallConstraint | None = None
    scoring: Scoring | None = None  # only for --among, which scores texts and generates nothing
    dropped_messages: int = 0
    images: list[PlacedImage] = field(default_factory=list)
    branch_points: set[int] = field(default_factory=set)  # where later prompts are likely to leave this one
    # Decoding runs one pass ahead, so a reply's end token enters the cache. The next turn's prompt may have another
    # token there, and a cache that cannot be trimmed would then be useless, so it is fed the template's token instead.
    end_stand_ins: dict[int, int] = field(default_factory=dict)


def prepare(files: ModelFiles, request: Request) -> PreparedRequest:
    """Call it on the model's thread. Raises ChatError if the template, the context or a constraint refuses."""
    template = files.template
    _check_it_can_see(files, request)
    if request.options.among:
        request = without_reasoning(request)
    kept = _after_overflow(files, request)
    prepared = _for_scoring(files, kept) if request.options.among else _for_generating(files, kept)
    # Sampling draws on the turn's number, which must go on rising when turns are dropped.
    prepared.request, prepared.dropped_messages = request, len(request.messages) - len(kept.messages)
    files.vocabulary.check_known(prepared.prompt, "The prompt")
    if files.sight:
        images = [image for message in kept.messages for image in message.images]
        prepared.images = files.sight.place(prepared.prompt, images, request.options.template_args)
    for candidate in prepared.scoring.waiting if prepared.scoring else ():
        files.vocabulary.check_known(candidate.ids, "A text of --among")
    if files.needs_checkpoints and request.options.task == "chat":
        prepared.branch_points = template.branch_points(kept, prepared.prompt)
        if (after_answer := template.after_answer) is not None:
            prepared.end_stand_ins = dict.fromkeys(files.vocabulary.end_ids - {after_answer}, after_answer)
    if request.expected:
        check_prompt(files.vocabulary, request.expected.prompt_ids, prepared.prompt)
    return prepared


def prepare_follow_up(files: ModelFiles, request: Request, answer: Message) -> PreparedRequest:
    """A request whose prompt, but for its last token, is the start of any follow-up's. It raises as `prepare` does."""
    options = Options(template_args=request.options.template_args)
    one, other = (
        replace(request, messages=(*request.messages, answer, Message.of("user", text)), options=options)
        for text in "AB"
    )
    prepared = prepare(files, one)
    prepared.prompt = prepared.prompt[: common_prefix(prepared.prompt, files.template.prompt(other)) + 1]
    return prepared


def count(files: ModelFiles, request: Request) -> list[Event]:
    """All the events of a request that only asks for its prompt's tokens. Call it on the model's thread."""
    _check_it_can_see(files, request)
    prompt = files.template.prompt_of_any_length(_after_overflow(files, request))
    if request.expected:
        check_prompt(files.vocabulary, request.expected.prompt_ids, prompt)
    return [Started(tuple(prompt), 0, "The prompt was only counted."), Finished("end", files.revision)]


def _check_it_can_see(files: ModelFiles, request: Request) -> None:
    if not files.sight and any(message.images for message in request.messages):
        raise blind_error(files.spec.name, files.config)


def _after_overflow(files: ModelFiles, request: Request) -> Request:
    """The request with only the messages that the model will see."""
    if request.options.overflow == "error":
        return request
    return without_oldest_turns(request, files.template, files.context)


def _for_generating(files: ModelFiles, request: Request) -> PreparedRequest:
    options, template = request.options, files.template
    is_plain = options.task == "continue"
    templated = template.plain_prompt(request.messages[0].text) if is_plain else template.prompt(request)
    prompt = templated + template.encode_prefill(options.prefill)
    room = _room_for_reply(files, len(prompt), options.max_tokens)
    reasoning = None if is_plain else template.reasoning
    detokenizer = Detokenizer(files.vocabulary, reasoning, templated, options.stop, shows_special=is_plain)
    cause: Cause = "context" if options.max_tokens is None else "max_tokens"
    if files.sight and template.answer_space:
        detokenizer.drop_leading_space()
    lead = detokenizer.begin(options.prefill)
    prepared = PreparedRequest(request, prompt, options.max_tokens or room, cause, detokenizer, lead)
    if options.constrained or is_plain:
        detokenizer.keep_leading_space()
    answer = _answer_constraint(files, prepared) if options.constrained and not request.requires_call else None
    # A constrained answer that --prefill has begun can no longer become a call.
    may_call = request.tools and not (answer and lead[1])
    prepared.constraint = _call_constraint(files, prepared, answer) if may_call else answer
    return prepared


def _answer_constraint(files: ModelFiles, prepared: PreparedRequest) -> Constraint:
    format = files.template.reasoning
    markers = (format.open, format.direct_header, format.header) if format else ()
    constraint = _constraint(files, files.grammars.matcher(prepared.request.options), *markers)
    constraint.begin(prepared.detokenizer.reasoning, files.template.encode_prefill(prepared.lead[1]))
    return constraint


def _call_constraint(files: ModelFiles, prepared: PreparedRequest, answer: Constraint | None) -> CallConstraint:
    """It also has the detokenizer look for calls. A reply with a constrained `answer` is either that or calls."""
    syntax, format = files.template.tool_format.syntax, files.template.reasoning
    grammar, calls = files.grammars.for_calls(syntax, prepared.request.tools), None
    splitter = prepared.detokenizer.calls = CallSplitter(syntax, grammar.marker_tokens, only_at_start=bool(answer))
    splitter.expects_call = prepared.request.requires_call
    if splitter.would_open(prepared.lead[1]):
        raise ChatError("--prefill cannot begin a tool call. Use --require-tool, with only the tool that you mean.")
    if answer or prepared.request.requires_call:
        calls = _constraint(files, grammar.matcher(), format.open if format else "", "", syntax.after_reasoning)
        calls.begin(prepared.detokenizer.reasoning, [])
    return CallConstraint(grammar, splitter, answer, calls)


def _constraint(files: ModelFiles, matcher: LLMatcher, *markers: str) -> Constraint:
    encoded = (files.template.encode_marker(marker) if marker else [] for marker in markers)
    return Constraint(matcher, sorted(files.vocabulary.end_ids), Announcements(*encoded))


def _for_scoring(files: ModelFiles, request: Request) -> PreparedRequest:
    options, template, vocabulary = request.options, files.template, files.vocabulary
    templated = template.prompt(request)
    prompt_end = vocabulary.text(templated[-PROMPT_END_TOKENS:])
    opening, start = way_to_answer(template.reasoning, prompt_end, options.prefill)
    space = "" if opening else template.answer_space
    prompt = templated + template.encode_prefill(opening) + (template.encode_text(space + start) if start else [])
    scoring = Scoring(request, candidates(template, vocabulary, options.among, start, "" if start else space))
    if scoring.longest > _room_for_reply(files, len(prompt), None):
        raise ChatError(
            f"The prompt is {len(prompt)} tokens and the longest --among text is {scoring.longest}, but the context "
            f"of {files.spec.name} is {files.context}. Shorten one of them."
        )
    detokenizer = Detokenizer(vocabulary, template.reasoning, templated, ())
    thinking, _ = detokenizer.begin(opening)
    return PreparedRequest(request, prompt, scoring.longest, "end", detokenizer, (thinking, start), scoring=scoring)


def _room_for_reply(files: ModelFiles, prompt_tokens: int, max_tokens: int | None) -> int:
    room = files.context - prompt_tokens
    context = f"the context of {files.spec.name} is {files.context}"
    if room < 1:
        raise ChatError(
            f"The prompt is {prompt_tokens} tokens and {context}. Shorten it, or undo or reset the session."
        )
    if max_tokens is not None and max_tokens > room:
        raise ChatError(
            f"The prompt is {prompt_tokens} tokens and --max-tokens is {max_tokens}, but {context}. "
            f"Shorten the prompt, or ask for at most {room}."
        )
    return room
