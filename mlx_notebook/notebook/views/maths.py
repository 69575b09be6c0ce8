"""LaTeX as MathML, which browsers draw with no script and no fonts to fetch.

Chromium draws only MathML Core. js/src/output.css supplies what that lacks, such as boxes and column alignment.
"""

import re
from html import escape, unescape
from xml.etree.ElementTree import Element

from latex2mathml.converter import convert_to_element

# The converter copies \href and \style through, so only what is listed here is kept.
TAGS = re.compile(
    "math|mi|mn|mo|ms|mtext|mspace|mrow|mfrac|msqrt|mroot|mstyle|mpadded|mphantom|menclose"
    "|msub|msup|msubsup|munder|mover|munderover|mtable|mtr|mtd"
)
ATTRIBUTES = re.compile(
    "display|displaystyle|mathvariant|stretchy|fence|form|accent|accentunder|linethickness|columnalign"
    "|lspace|rspace|minsize|maxsize|movablelimits|notation|scriptlevel|width|class"
)
# The converter lacks these environments, so each is rewritten as one that it has.
_REWRITES = (
    (r"\\begin\{align(?:ed)?at\*?\}\{\d+\}", r"\\begin{align*}"),
    (r"\\(begin|end)\{(?:aligned|align(?:ed)?at\*?|eqnarray\*?)\}", r"\\\1{align*}"),
    (r"\\(begin|end)\{(?:gather(?:ed)?|multline)\*?\}", r"\\\1{matrix}"),
    (r"\\(begin|end)\{dcases\}", r"\\\1{cases}"),
    (r"\\(?:begin|end)\{equation\*?\}", ""),
    (r"\\\\\[-?[\d.]+[a-z]{2}\]", r"\\\\"),  # It would print the extra space asked for after a row.
    # To TeX a bare percent sign starts a comment, which would drop the rest of `50% of x`.
    (r"(?<!\\)%", r"\\%"),
)
# A few nested definitions can expand to any size.
_DEFINITION = re.compile(r"\\(?:def|(?:re)?new(?:command|environment)|DeclareMathOperator)(?![A-Za-z])")


def render_maths(latex: str, display: bool) -> str:
    """The formula, then its source. output.css shows the first where MathML survived, and otherwise the second."""
    try:
        drawn = _serialise(_convert(latex.strip(), display))
    except Exception:  # Models write much that is not LaTeX, and the converter has no one class of error.
        return render_source(latex, display)
    # JupyterLab's sanitiser drops a `hidden` that has no value.
    return f'<span class="mlxn-formula" dir="ltr" hidden="hidden">{drawn}</span>{render_source(latex, display)}'


def render_source(latex: str, display: bool) -> str:
    style = ' style="display:block;margin:0.5em 0"' if display else ""
    return f'<code class="mlxn-latex" dir="ltr"{style}>{escape(latex.strip(), quote=False)}</code>'


def _convert(latex: str, display: bool) -> Element:
    if _DEFINITION.search(latex):
        raise ValueError("Definitions are not expanded.")
    for pattern, replacement in _REWRITES:
        latex = re.sub(pattern, replacement, latex)
    # Rows and columns outside any environment would be run together, so the second attempt puts them in one.
    rows = "align*" if "&" in latex else "matrix"
    for source in (latex, rf"\begin{{{rows}}}{latex}\end{{{rows}}}"):
        math = convert_to_element(source, display="block" if display else "inline")
        if not any(element.get("linebreak") == "newline" or element.text == "&" for element in math.iter()):
            _add_classes(math)
            return math
    raise ValueError("The rows cannot be laid out.")


def _add_classes(math: Element) -> None:
    """Mark for output.css what no selector could find: an array's rules, and the names of functions."""
    for element in math.iter():
        element.attrib.pop("class", None)
    for element in math.iter():
        if element.tag == "mi" and re.fullmatch("[a-z]{2,}", element.text or ""):
            element.set("class", "mlxn-function")
        for row, line in zip(element, element.get("rowlines", "").split(), strict=False):
            if line != "none":
                row.set("class", "mlxn-ruled")
        for row in element if "columnlines" in element.attrib else ():
            for cell, line in zip(row, element.attrib["columnlines"].split(), strict=False):
                if line != "none":
                    cell.set("class", "mlxn-ruled")


def _serialise(element: Element) -> str:
    tag = element.tag if TAGS.fullmatch(element.tag) else "mrow"
    attributes = "".join(f' {key}="{escape(value)}"' for key, value in element.items() if ATTRIBUTES.fullmatch(key))
    text = unescape(element.text or "")
    if tag == "mtext":  # The converter leaves the backslash of `\$` or `\%` inside \text.
        text = re.sub(r"\\([$%&#_{}])", r"\1", text)
    return f"<{tag}{attributes}>{escape(text)}{''.join(map(_serialise, element))}</{tag}>"
