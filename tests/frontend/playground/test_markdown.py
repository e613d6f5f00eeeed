"""The playground's Markdown: what it becomes, and the route that renders it."""

import asyncio
from html.parser import HTMLParser

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from despina_frontend.api import pages
from despina_frontend.app import create_app
from despina_frontend.markdown import to_html

INERT_TAGS = {
    *("p", "br", "hr", "a", "em", "strong", "s", "code", "pre", "span", "blockquote", "ul", "ol", "li"),
    *("table", "thead", "tbody", "tr", "th", "td", "h1", "h2", "h3", "h4", "h5", "h6"),
}
PIECES = [
    *("<script>", "<img src=x onerror=a>", "<https://a.test>", "<javascript:a>", "[a](", "![a](", "![<b>](", ")"),
    *("javascript:a", "JaVa&#115;cript:a", "data:image/png;base64,AA", "https://a.test/", "//a.test", "/v1/models"),
    *('"', ' "b"', " onclick=a", "```", "```html\n", "`", "\n", "\n\n", "|a|b|\n|:-:|-:|\n", "[a]: ", "[a]", "*", "> "),
]


def tags_of(html):
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda name, attributes: tags.append((name, dict(attributes)))
    parser.feed(html)
    return tags


@given(st.lists(st.sampled_from(PIECES), min_size=3, max_size=20).map("".join))
def test_no_text_becomes_markup_that_runs_or_loads_anything(text):
    for name, attributes in tags_of(to_html(text)):
        assert name in INERT_TAGS and attributes.keys() <= {"class", "href", "title", "target", "rel", "start"}
        assert name != "a" or (attributes["href"][:8] in ("https://", "") and "noreferrer" in attributes["rel"])


def test_an_image_becomes_a_link():
    html = to_html("![a <b>](https://a.test/b.png)")
    assert [name for name, _ in tags_of(html)] == ["p", "a"] and ">a &lt;b&gt;</a>" in html


def test_code_is_highlighted_before_its_fence_closes_and_an_unknown_language_is_plain():
    assert '<span class="k">return</span>' in to_html("```python\nreturn 1")
    assert to_html("```nosuch\n<a>\n```") == '<pre><code class="language-nosuch">&lt;a&gt;\n</code></pre>\n'


def test_a_column_is_aligned_by_a_class():
    assert ("td", {"class": "right"}) in tags_of(to_html("|a|\n|-:|\n|1|"))


@pytest.mark.slow
def test_text_that_is_too_long_or_too_slow_is_refused_and_the_next_is_rendered(monkeypatch):
    async def check():
        transport = httpx.ASGITransport(create_app(None, None, None, None))
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
            assert (await client.post("/markdown", content="a" * (pages.MAX_MARKDOWN_BYTES + 1))).status_code == 413
            assert (await client.post("/markdown", content="é")).json() == {"html": "<p>é</p>\n"}
            with monkeypatch.context() as patch:
                patch.setattr(pages, "MARKDOWN_SECONDS", 0.05)
                slow = await client.post("/markdown", content="```c\n" + "a " * 100_000)
            assert slow.status_code == 422 and "within 0.05 seconds" in slow.text
            assert (await client.post("/markdown", content="*a*")).json() == {"html": "<p><em>a</em></p>\n"}

    asyncio.run(check())
