"""Rendered Markdown as a tree, for tests of what a reader would see."""

from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

from mlx_notebook.notebook.views.html_stream import HtmlStream
from mlx_notebook.notebook.views.markdown import render_markdown


class _Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tree = TreeBuilder()

    def handle_starttag(self, tag, attributes):
        self.tree.start(tag, dict(attributes))

    def handle_endtag(self, tag):
        self.tree.end(tag)

    def handle_data(self, data):
        self.tree.data(data)


def parse(html):
    parser = _Parser()
    parser.feed(f"<body>{html}</body>")
    return parser.tree.close()


def streamed(pieces):
    """The HTML that a live view holds after the pieces, as js/src/streamed-html.js puts it together."""
    stream, settled, tail = HtmlStream(render_markdown), "", ""
    for piece, last in [*((piece, False) for piece in pieces), ("", True)]:
        if "tail" in (delta := stream.append(piece, last)):
            settled += delta.get("settled", "")
            tail = tail.encode("utf-16-le")[: 2 * delta["keep"]].decode("utf-16-le") + delta["tail"]
    return settled + tail


def rendered(text):
    """The text's tree. Streaming it a character at a time must end in the same HTML."""
    html = render_markdown(text)
    assert streamed(text) == html
    return parse(html)


def text_of(element):
    """What is read where MathML is not drawn."""
    inside = "".join((text_of(child) + (child.tail or "")) for child in element)
    return "" if "hidden" in element.attrib else (element.text or "") + inside


def tags(element):
    return {child.tag for child in element.iter()} - {"body"}


def formulas(element):
    return [code.text for code in element.iter("code") if code.get("class") == "mlxn-latex"]
