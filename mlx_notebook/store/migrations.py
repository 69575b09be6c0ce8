"""The version of each kind of file, and how older files are read. Only the current version is ever written.

| Kind | Version | Adds | An older file |
|---|---|---|---|
| session | 2 | Calls, results, images, the names of tools, and whether the model was a server's | Is read as it is |
| recording | 2 | Blocks that entries share | Has each entry whole on its line, as `is_whole_entry` tells |
| sweep | 2 | Tools, images and servers' replies | Is read as it is |
| sweep | 3 | Each row's reply as a `Result` | Goes through `sweep_row` |
| runs | 1 | | |
| prompt | 1 | | |
"""

from typing import Literal

from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.result import Json

Kind = Literal["session", "recording", "sweep", "runs", "prompt"]
VERSIONS: dict[Kind, int] = {"session": 2, "recording": 2, "sweep": 3, "runs": 1, "prompt": 1}


def header(kind: Kind) -> Json:
    """The keys that a file of this kind begins with."""
    return {"format": format_name(kind), "version": VERSIONS[kind]}


def format_name(kind: Kind) -> str:
    return f"mlx_notebook.{kind}"


def check_version(kind: Kind, version: object, error: type[ChatError] = ChatError) -> None:
    if version not in range(1, VERSIONS[kind] + 1):
        raise error(
            f"this is {kind} format {version!r}, and this release reads up to {VERSIONS[kind]}. Upgrade mlx_notebook."
        )


def is_whole_entry(line: Json) -> bool:
    """Whether a recording's line is in version 1. A merge can put both versions in one file, so each line is asked."""
    return "request" in line


def sweep_row(version: int, row: Json) -> Json:
    """A saved sweep's row, with its values decoded, in the current version."""
    if version >= 3:
        return row
    row = dict(row)
    result = {key: row.pop(key) for key in ("text", "thinking", "prompt_ids", "tokens")}
    result |= {"usage": row.pop("usage")} if "usage" in row else {}
    ending = row.pop("ending")
    if "finished" not in ending:
        return row | {"result": result | ending}
    finished = ending["finished"]
    result |= {key: finished[key] for key in ("scores", "dropped_messages", "other_model") if key in finished}
    result |= {
        "finish": finished["cause"],
        "spacing": finished["spacing"],
        "weights": {"revision": finished["revision"]},
    }
    source = "reused" if row["reused"] and finished["source"] == "generated" else finished["source"]
    return row | {"result": result, "source": source}
