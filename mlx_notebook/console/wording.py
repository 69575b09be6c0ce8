"""A reply's state in words."""

from pathlib import PurePath

from mlx_notebook.chat.replies.feed import Feed
from mlx_notebook.chat.replies.reply import measure
from mlx_notebook.chat.step import dropped_messages_note, other_model_note
from mlx_notebook.chat.turn import Turn
from mlx_notebook.formatting import clip, plural, size
from mlx_notebook.protocol.backend import Status
from mlx_notebook.protocol.events import Cancelled, Failed, Finished, Progress

CUT_SHORT = {
    "max_tokens": "Cut short by --max-tokens.",
    "stop": "Ended at a --stop string.",
    "context": "Cut short at the end of the model's context.",
    "server_limit": "Cut short by the server's own limit, or at the end of its context.",
    "loop": "Cut short, as it only repeated itself. Try another prompt or a higher --temp, or give --max-tokens.",
    "max_steps": "Ran out of steps: the model asked for more calls than --max-steps allows, and those were not run.",
    "calls": "Ended at these calls, which were not run.",
}


def model_label(name: str) -> str:
    """A model's name for an output. A folder loses its path, which would differ on another machine."""
    return PurePath(name).name if PurePath(name).is_absolute() else name


def heading(turn: Turn, once: bool = False) -> str:
    reply = turn.reply
    parts = [reply.session, f"turn {reply.turn}{' (once)' if once else ''}", model_label(reply.model)]
    parts += ["on a server"] * bool(turn.model.base_url)
    parts += [f"seed {reply.seed}"] * turn.random_seed
    parts += [f"tools: {clip(', '.join(tool.name for tool in turn.tools), 120)}"] * turn.runs_tools
    return " · ".join(filter(None, parts))


def waiting(progress: Progress) -> str:
    match progress.stage:
        case "download":
            return f"Downloading {progress.detail}: {size(progress.done)} of {size(progress.total)}"
        case "load":
            return f"Loading {model_label(progress.detail)}"
        case "turn":
            return f"Queued behind {progress.detail}"
        case "queue":
            return f"Waiting for {progress.detail}"
        case "prefill":
            return f"Reading the prompt: {progress.done:,} of {progress.total:,} tokens"
        case "score":
            return f"Scoring: {progress.done:,} of {progress.total:,} texts"
        case "tool":
            return f"Running {progress.detail}"


def ending(feed: Feed) -> str:
    """How the reply ended, and any messages that it did not see. It is empty if it saw all and the model ended it."""
    match feed.ending:
        case Finished(cause=cause, dropped_messages=dropped, other_model=other):
            notes = dropped_messages_note(dropped) if dropped else "", other and other_model_note(other)
            return " ".join(filter(None, (CUT_SHORT.get(cause), *notes)))
        case Cancelled(note=note):
            return f"Stopped{f': {note}' if note else ''}. This turn is not in the history."
        case Failed(error=error):
            return f"Failed: {error}"
    return ""


def statistics(feed: Feed) -> str:
    """Its counts and timing, without what a server has not reported."""
    usage = feed.usage
    tokens = "" if usage.completion_tokens is None else plural(usage.completion_tokens, "token")
    if isinstance(feed.ending, Finished) and (source := feed.ending.source) != "generated":
        how = "replayed unchecked" if source == "unchecked" else source
        where = "an earlier run" if source == "reused" else "the recording"
        return " · ".join(filter(None, (tokens, f"{how} from {where}")))
    timing = measure(feed)
    if timing.time_to_first_token is None:
        return tokens if feed.has_stored_step else ""
    parts = [
        tokens,
        f"{timing.tokens_per_second:.1f} a second" if timing.tokens_per_second else "",
        f"first after {timing.time_to_first_token:.2f} s",
    ]
    if usage.prompt_tokens is not None and usage.cached_tokens is not None:
        parts.append(f"{usage.cached_tokens:,} of {usage.prompt_tokens:,} prompt tokens reused")
    return " · ".join(filter(None, parts))


def status_report(status: Status, recording: str) -> str:
    lines = [f"Back end  {status.backend}"]
    for model in status.models:
        batching = "batches" if model.batches else "cannot batch, so its requests take turns at batch 1"
        lines.append(
            f"Model     {model.name}: {size(model.weight_bytes)} {model.precision}, {batching}, "
            f"reuses its cache by {model.reuse}"
        )
        lines.append(f"          on the {model.runner} runner: {model.runner_reason}")
    for server in status.servers:
        kind = server.kind or "it has not answered"
        lines.append(f"Server    {server.base_url}: {kind}, {plural(server.requests, 'open request')}")
    disk = f"{size(status.disk_cache_bytes)} of {size(status.disk_budget_bytes)} in {status.disk_folder}"
    lines += [
        f"Requests  {status.running} running, {status.waiting} waiting",
        f"Cache     {size(status.cache_bytes)} of {size(status.budget_bytes)}",
        f"Disk      {disk if status.disk_folder else 'off'}",
        f"Hit rate  {status.hit_rate:.0%} of {plural(status.prompt_tokens, 'prompt token')}",
        f"Recording {recording}",
    ]
    return "\n".join([*lines, status.notice]).rstrip()
