"""Turn a model's Markdown into HTML that runs no script and loads nothing."""

from collections.abc import Sequence

import pygments
from markdown_it import MarkdownIt
from markdown_it.common.utils import escapeHtml
from markdown_it.renderer import RendererHTML
from markdown_it.token import Token
from markdown_it.utils import EnvType, OptionsDict
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

_LINK = {"target": "_blank", "rel": "noopener noreferrer"}


class _Renderer(RendererHTML):
    def link_open(self, tokens: Sequence[Token], index: int, options: OptionsDict, env: EnvType) -> str:
        tokens[index].attrs |= _LINK
        return self.renderToken(tokens, index, options, env)

    def image(self, tokens: Sequence[Token], index: int, options: OptionsDict, env: EnvType) -> str:
        """A link, since loading an image would tell its host whatever the model had put in the address."""
        image = tokens[index]
        address = str(image.attrs["src"])
        link = Token("link_open", "a", 1, attrs={"href": address, **_LINK})
        return f"<a{self.renderAttrs(link)}>{escapeHtml(image.content or address)}</a>"

    def th_open(self, tokens: Sequence[Token], index: int, options: OptionsDict, env: EnvType) -> str:
        """The page's Content-Security-Policy allows no inline style."""
        if style := tokens[index].attrs.pop("style", ""):
            tokens[index].attrs["class"] = str(style).removeprefix("text-align:")
        return self.renderToken(tokens, index, options, env)

    td_open = th_open


class _Markdown(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(("http://", "https://", "mailto:"))


def _highlight(code: str, language: str, _attributes: str) -> str:
    """Empty for an unknown language, whose code markdown-it then escapes."""
    try:
        lexer = get_lexer_by_name(language, stripnl=False)
    except ClassNotFound:
        return ""
    return str(pygments.highlight(code, lexer, HtmlFormatter(nowrap=True)))


_MARKDOWN = _Markdown("js-default", {"html": False, "breaks": True, "highlight": _highlight}, renderer_cls=_Renderer)


def to_html(text: str) -> str:
    return str(_MARKDOWN.render(text))
