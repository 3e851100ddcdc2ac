"""The parts of a notebook as HTML that needs no script and no network."""

from base64 import b64encode
from pathlib import Path

from bs4 import BeautifulSoup
from markupsafe import Markup
from nbconvert.filters import ansi2html
from nbconvert.filters.markdown_mistune import InvalidNotebook, IPythonRenderer, MarkdownWithMath
from nbformat import NotebookNode
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from ..outputs import abridge

_LONGEST_OUTPUT = 40_000  # characters. One long log must not crowd its notebook out of the report
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/svg+xml", "image/gif")
_ACTIVE_TAGS = ("script", "iframe", "object", "embed", "link", "meta", "base")


def code(source: str) -> Markup:
    return Markup(highlight(source, PythonLexer(), HtmlFormatter(nowrap=True)).rstrip())


def markdown(source: str, folder: Path, attachments: dict | None = None) -> Markup:
    """Pictures that are attached, or lie in `folder`, are embedded."""
    renderer = IPythonRenderer(
        escape=False, embed_images=True, exclude_anchor_links=True, path=str(folder), attachments=attachments
    )
    try:
        return _inert(MarkdownWithMath(renderer).render(source))
    except (InvalidNotebook, OSError):  # a picture that cannot be read must not cost the report
        return _preformatted(source)


def output(item: NotebookNode, folder: Path) -> Markup:
    if item.output_type == "stream":
        return _preformatted(item.text, item.name)
    if item.output_type == "error":
        return _preformatted("\n".join(item.traceback), "error")
    if any(kind in item.data for kind in _IMAGE_TYPES):
        return image(item)
    if "text/html" in item.data:
        return _inert(item.data["text/html"])
    if "text/markdown" in item.data:
        return markdown(item.data["text/markdown"], folder)
    return _preformatted(item.data.get("text/plain", ""))


def image(item: NotebookNode) -> Markup:
    kind = next((kind for kind in _IMAGE_TYPES if kind in item.data), None)
    if kind is None:
        return Markup()
    # A notebook holds SVG as text, and the other types in base64.
    encoded = b64encode(item.data[kind].encode()).decode() if kind == "image/svg+xml" else item.data[kind]
    width = item.metadata.get(kind, {}).get("width")  # set when the picture has two pixels per point
    return Markup('<img src="data:{};base64,{}" alt="{}"{}>').format(
        kind,
        "".join(encoded.split()),
        item.data.get("text/plain", ""),
        Markup(' width="{}"').format(width) if width else "",
    )


def _preformatted(text: str, kind: str = "") -> Markup:
    html = Markup(ansi2html(abridge(text.rstrip(), _LONGEST_OUTPUT)))  # ansi2html escapes
    return Markup('<pre class="{}">{}</pre>').format(kind, html)


def _inert(html: str) -> Markup:
    """Parsing closes the tags that a fragment leaves open. The page's policy blocks whatever else could run or load."""
    fragment = BeautifulSoup(f"<div>{html}</div>", "html.parser")
    for tag in fragment.find_all(_ACTIVE_TAGS):
        tag.extract()
    for picture in fragment.select('img:not([src^="data:"])'):
        picture.replace_with(f"[{picture.get('alt') or 'picture'}]")
    return Markup(str(fragment))
