"""Every flag of %%chat, once. The parser, `%%chat?`, Tab and the terminal chat all read this table."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Flag:
    names: tuple[str, ...]
    value: str | None  # what it takes, or None for a switch
    help: str
    repeats: bool = False

    @property
    def key(self) -> str:
        return next(name for name in self.names if name.startswith("--"))[2:].replace("-", "_")

    @property
    def usage(self) -> str:
        return f"{', '.join(self.names)} {self.value or ''}".strip()


STICKY = (
    Flag(("-m", "--model"), "ID", "a Hugging Face name or a folder"),
    Flag(("--revision",), "REV", "the model's branch, tag or commit"),
    Flag(("--adapter-path",), "DIR", "a LoRA adapter"),
    Flag(("--system",), "TEXT", "the system prompt"),
)
GENERATION = (
    Flag(("-t", "--temp", "--temperature"), "T", "0, the default, always takes the likeliest token"),
    Flag(("--top-p",), "P", "draw from the likeliest tokens that add up to P"),
    Flag(("--top-k",), "K", "draw from the K likeliest tokens"),
    Flag(("--min-p",), "P", "drop tokens under P times the likeliest one's probability"),
    Flag(("--repetition-penalty",), "X", "above 1, discourages the last 20 tokens"),
    Flag(("--max-tokens",), "N", "cut the reply after N tokens"),
    Flag(("--stop",), "TEXT", "cut the answer before TEXT", repeats=True),
    Flag(("--seed",), "N", "0 by default; `random` draws a seed and shows it"),
    Flag(("--prefill",), "TEXT", "start the reply with TEXT"),
    Flag(("--think",), None, "ask the chat template for reasoning"),
    Flag(("--no-think",), None, "ask the chat template for none"),
    Flag(("--template-arg",), "KEY=VALUE", "pass a variable to the chat template", repeats=True),
)
CONSTRAINTS = (
    Flag(("--schema",), "EXPR", "reply in JSON that fits a JSON Schema dict or a pydantic model"),
    Flag(("--regex",), "PATTERN", "reply with text that matches"),
    Flag(("--choice",), "TEXT", "reply with one of the choices", repeats=True),
)
CELL = (
    Flag(("--role",), "ROLE", "add the body as a system, user or assistant message, and generate nothing"),
    Flag(("--once",), None, "read the session but commit nothing"),
    Flag(("--from",), "SESSION", "start this session as a fork of another"),
    Flag(("--before",), "TURN", "with --once, --from or a sweep: leave out that turn and those after it"),
    Flag(("-o", "--out"), "NAME", "bind the Reply or Sweep to a variable, without waiting for it"),
    Flag(("-f", "--format"), "FORMAT", "show the reply as markdown or text"),
    Flag(("--wait",), None, "block until the reply ends"),
    Flag(("--raw",), None, "send the body with no templating"),
)
SWEEP = (
    Flag(("--each",), "[NAME=]EXPR", "repeat for each value, or for each row of a table", repeats=True),
    Flag(("--samples",), "N", "draw N replies for each row, with seeds from --seed up"),
    Flag(("--expect",), "EXPR", "a row passes if this is true; it sees `reply`, `row` and the row's names"),
    Flag(("--min-pass",), "RATE", "wait, and fail the cell if less than this share passes"),
)
GROUPS = {
    "For this turn and the session's later ones": STICKY,
    "For this turn": GENERATION,
    "Constraints": CONSTRAINTS,
    "The cell": CELL,
    "Sweeps": SWEEP,
}
WITH_ESCAPES = ("stop", "prefill", "system")  # where \n and \t are a newline and a tab
BY_NAME = {name: flag for flags in GROUPS.values() for flag in flags for name in flag.names}


def reference() -> str:
    def line(flag: Flag) -> str:
        return f"  {flag.usage:<28} {flag.help}{' (repeatable)' if flag.repeats else ''}"

    return "\n\n".join("\n".join([f"{title}:", *map(line, flags)]) for title, flags in GROUPS.items())
