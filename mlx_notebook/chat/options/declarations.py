"""Each option, declared once. Its flag, trait, Python keyword, check, help and Tab completion all come from here."""

from dataclasses import KW_ONLY, dataclass
from enum import Enum
from typing import Any

from mlx_notebook.chat.options import checks
from mlx_notebook.chat.options.checks import Check, number
from mlx_notebook.protocol.messages import ROLES
from mlx_notebook.protocol.request import OVERFLOWS

FORMATS = ("markdown", "text")


class Group(Enum):
    """What an option applies to. The values of the first seven head the sections of `%%chat?`."""

    STICKY = "For this turn and the session's later ones"
    GENERATION = "For this turn"
    CONSTRAINT = "Constraints"
    CONTENT = "Tools and images"
    EXAMPLES = "Examples and frozen prompts"
    CELL = "The cell"
    SWEEP = "Sweeps"
    ENGINE = "The engine"
    RECORDING = "Recordings and kept runs"


@dataclass(frozen=True)
class Option:
    name: str  # the Python keyword and the trait; with dashes, the flag
    placeholder: str | None  # stands for its value in the help; None for a switch, which takes no value
    help: str
    check: Check = checks.switch
    _: KW_ONLY
    group: Group
    short: str | None = None  # a one-letter flag
    alias: str | None = None  # another name for the keyword, the trait and the flag
    item: str | None = None  # for a list of Python objects, the name of one; its flag has that name, and takes code
    repeats: bool = False  # it can be given several times, and its value is the list
    may_vary: bool = False  # a switch that a {{ value }} may follow, so that a sweep can turn it on and off
    escapes: bool = False  # on a command line, \n and \t stand for a newline and a tab
    choices: tuple[str, ...] = ()  # the values that Tab offers
    is_flag: bool = True
    is_setting: bool = False  # `%config ChatMagics` can give it a default
    default: Any = None  # what its trait holds until it is set

    @property
    def flag(self) -> str:
        return f"--{(self.item or self.name).replace('_', '-')}"

    @property
    def flags(self) -> tuple[str, ...]:
        """Every way to spell it on a command line."""
        return tuple(filter(None, (self.short, self.flag, self.alias and f"--{self.alias}")))

    @property
    def usage(self) -> str:
        return f"{', '.join(self.flags)} {self.placeholder or ''}".strip()


def _maker(group: Group, **shared: Any) -> Any:
    return lambda *args, **more: Option(*args, group=group, **shared | more)


_sticky = _maker(Group.STICKY, is_setting=True)
_generation = _maker(Group.GENERATION, is_setting=True)
_constraint = _maker(Group.CONSTRAINT)
_content = _maker(Group.CONTENT)
_examples = _maker(Group.EXAMPLES)
_cell = _maker(Group.CELL)
_sweep = _maker(Group.SWEEP)
_engine = _maker(Group.ENGINE, is_setting=True, is_flag=False)
_recording = _maker(Group.RECORDING, is_setting=True, is_flag=False)

# fmt: off
_DECLARED: tuple[Option, ...] = (
    _sticky("model", "ID", "a Hugging Face name or a folder", checks.name_or_folder, short="-m"),
    _sticky("revision", "REV", "the model's branch, tag or commit", checks.name),
    _sticky("adapter_path", "DIR", "a LoRA adapter", checks.name_or_folder),
    _sticky("base_url", "URL", "ask this OpenAI-compatible server for the model; `local` goes back", checks.base_url,
            choices=(checks.LOCAL,)),
    _sticky("api_key_env", "NAME", "the environment variable that holds that server's key", checks.variable_name),
    _sticky("system", "TEXT", "the system prompt", checks.text, escapes=True),

    _generation("temp", "T", "0, the default, always takes the likeliest token", number(0),
                short="-t", alias="temperature", default=0.0),
    _generation("top_p", "P", "draw from the likeliest tokens that add up to P", number(0, 1, above=True)),
    _generation("top_k", "K", "draw from the K likeliest tokens", number(0, whole=True)),
    _generation("min_p", "P", "drop tokens under P times the likeliest one's probability", number(0, 1)),
    _generation("repetition_penalty", "X", "above 1, discourages the last 20 tokens", number(0, above=True)),
    _generation("presence_penalty", "X", "take X from the logit of each token that the reply has", number(-2, 2)),
    _generation("frequency_penalty", "X", "the same, for each time that the reply has it", number(-2, 2)),
    _generation("max_tokens", "N", "cut the reply after N tokens", number(1, whole=True)),
    _generation("stop", "TEXT", "cut the answer before TEXT", checks.texts, repeats=True, escapes=True),
    _generation("seed", "N", "0 by default; `random` draws a seed and shows it", checks.seed, default=0),
    _generation("prefill", "TEXT", "start the reply with TEXT", checks.text, escapes=True, is_setting=False),
    _generation("think", None, "ask the chat template for reasoning"),
    _generation("no_think", None, "ask the chat template for none", is_setting=False),
    _generation("template_arg", "KEY=VALUE", "pass a variable to the chat template", checks.template_args,
                repeats=True),
    _generation("overflow", "RULE", "when the history outgrows the context: error, the default, or drop-oldest",
                checks.one_of(OVERFLOWS), choices=OVERFLOWS, default="error"),

    _constraint("schema", "EXPR", "reply in JSON that fits a JSON Schema dict or a Python type", checks.schema),
    _constraint("regex", "PATTERN", "reply with text that matches", checks.regex),
    _constraint("choice", "TEXT", "reply with one of the choices", checks.choices, repeats=True),
    _constraint("among", "TEXT", "score each text as the whole reply, and answer with the likeliest", checks.among,
                repeats=True),

    _content("tools", "EXPR", "a function or a JSON Schema to call, in this turn and later ones", checks.tools,
             item="tool", repeats=True),
    _content("require_tool", None, "begin the turn with a call"),
    _content("max_steps", "N", "run at most N rounds of calls: 8 by default, 0 to 1,000", number(0, 1000, whole=True)),
    _content("images", "EXPR", "put an image, a figure or an image file before the message", checks.images,
             item="image", repeats=True),

    _examples("examples", "EXPR", "a table whose rows become earlier exchanges: the body, then --answer", checks.text),
    _examples("answer", "TEMPLATE", "an example's answer, rendered with its own columns", checks.text, escapes=True),
    _examples("shots", "N", "show N examples, drawn once with --seed; all of them by default", number(0, whole=True)),
    _examples("nearest", None, "take the examples whose words are most like the message's", may_vary=True),
    _examples("using", "EXPR", "ask with a frozen Prompt, in place of the body", checks.text),

    _cell("role", "ROLE", "add the body as a system, user or assistant message, and generate nothing",
          checks.one_of(ROLES), choices=ROLES),
    _cell("once", None, "read the session but commit nothing"),
    _cell("from", "SESSION", "start this session as a fork of another", checks.text),
    _cell("before", "TURN", "with --once, --from or a sweep: leave out that turn and those after it",
          number(1, whole=True)),
    _cell("out", "NAME", "bind the Reply or Sweep to a variable, without waiting for it", checks.identifier,
          short="-o"),
    _cell("format", "FORMAT", "show the reply as markdown or text", checks.one_of(FORMATS),
          short="-f", choices=FORMATS, is_setting=True, default="markdown"),
    _cell("wait", None, "block until the reply ends", is_setting=True, default=False),
    _cell("fresh", None, "reuse no reply or row of an earlier run"),
    _cell("raw", None, "send the body with no templating"),
    _cell("live", None, "True streams and False blocks, whatever the front end seems to be",
          is_setting=True, is_flag=False),

    _sweep("each", "[NAME=]EXPR", "repeat for each value, or for each row of a table", checks.texts, repeats=True),
    _sweep("prompts", "EXPR", "compare a dict or list of templates; each is `{{ prompt }}` in turn", checks.text),
    _sweep("then", "EXPR", "continue each row's conversation of an earlier sweep", checks.text),
    _sweep("samples", "N", "draw N replies for each row, with seeds from --seed up", number(1, whole=True)),
    _sweep("calibrate", None, "with --among: subtract each text's mean score over a variant's rows before choosing"),
    _sweep("expect", "EXPR", "a row passes if this is true; it sees `reply`, `row` and the row's names", checks.text),
    _sweep("score", "NAME=EXPR", "a number for each row, over the same names as --expect", checks.texts, repeats=True),
    _sweep("min_pass", "RATE", "wait, and fail the cell if less than this share passes", number(0, 1)),

    _engine("cache_bytes", "N", "the budget for all KV caches; None takes a share of the device's memory",
            number(0, whole=True)),
    _engine("disk_cache_bytes", "N", "the room on disk for long prompts' KV; None is 4 GB, and 0 turns it off",
            number(0, whole=True)),
    _engine("max_batch", "N", "how many requests run at once, here or on each server; None is 32",
            number(1, 256, whole=True)),
    _engine("drafts", None, "False stops guessing tokens from the prompt and from a cell's last reply"),
    _engine("wire_memory", None, "True raises Metal's limit on wired memory while requests run"),
    _engine("trust_remote_code", None, "True lets a model's repository run its own code"),

    _recording("runs_bytes", "N", "the room on disk for this folder's kept runs; None is 2 GB, and 0 keeps nothing",
               number(0, whole=True)),
    _recording("verify_tolerance", "X", "the largest margin that verify mode accepts; None is 1", number(0)),
)
# fmt: on

OPTIONS = {option.name: option for option in _DECLARED}


def in_groups(*groups: Group) -> dict[str, Option]:
    return {name: option for name, option in OPTIONS.items() if option.group in groups}


STICKY = in_groups(Group.STICKY)
# A file never says where prompts or keys go, as it may have come from anyone.
OF_THE_SERVER = ("base_url", "api_key_env")
SAVED = {name: option for name, option in STICKY.items() if name not in OF_THE_SERVER}
# These hold for a session's later turns. A file cannot hold the tools.
LASTING = (*STICKY, "tools")
# These are the keywords of `Session.send`.
TURN_OPTIONS = in_groups(Group.STICKY, Group.GENERATION, Group.CONSTRAINT, Group.CONTENT)
# These are the keywords of `configure`. The cell's own settings mean nothing outside a notebook.
SETTINGS = {name: option for name, option in OPTIONS.items() if option.is_setting and option.group is not Group.CELL}
