"""LaTeX as MathML, which browsers draw with no script and no fonts to fetch."""

from html import escape, unescape
from xml.etree.ElementTree import Element

from latex2mathml.converter import convert_to_element

# The converter copies \href and \style through, so only what is listed here is kept.
TAGS = frozenset(
    [
        "math",
        "mi",
        "mn",
        "mo",
        "ms",
        "mtext",
        "mspace",
        "mrow",
        "mfrac",
        "msqrt",
        "mroot",
        "mstyle",
        "mpadded",
        "mphantom",
        "menclose",
        "msub",
        "msup",
        "msubsup",
        "munder",
        "mover",
        "munderover",
        "mtable",
        "mtr",
        "mtd",
    ]
)
ATTRIBUTES = frozenset(
    [
        "display",
        "displaystyle",
        "mathvariant",
        "stretchy",
        "fence",
        "form",
        "accent",
        "accentunder",
        "linethickness",
        "columnalign",
        "lspace",
        "rspace",
        "minsize",
        "maxsize",
        "movablelimits",
        "notation",
        "scriptlevel",
        "width",
    ]
)


def render_maths(latex: str, block: bool) -> str:
    try:
        return _serialise(convert_to_element(latex.strip(), display="block" if block else "inline"))
    except Exception:  # models write much that is not LaTeX
        return f"<code>{escape(latex)}</code>"


def _serialise(element: Element) -> str:
    tag = element.tag if element.tag in TAGS else "mrow"
    attributes = "".join(f' {key}="{escape(value)}"' for key, value in element.items() if key in ATTRIBUTES)
    inside = escape(unescape(element.text or "")) + "".join(map(_serialise, element))
    return f"<{tag}{attributes}>{inside}</{tag}>"
