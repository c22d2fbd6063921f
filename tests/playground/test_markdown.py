"""The page's Markdown renderer and <think> parser, in Chromium."""

import re
from urllib.parse import unquote

import pytest
import pytest_asyncio

from llm_playground.static_files import load_static_files

pytestmark = pytest.mark.asyncio(loop_scope="module")

CASES = {
    "a **b** *c*": "<p>a <strong>b</strong> <em>c</em></p>",
    "~~a~~ `*b*`": "<p><s>a</s> <code>*b*</code></p>",
    "**a *b***": "<p><strong>a <em>b</em></strong></p>",
    "***a***": "<p><em><strong>a</strong></em></p>",
    "**注意：**这里": "<p><strong>注意：</strong>这里</p>",
    "snake_case_name, 2 * 3 * 4, **open": "<p>snake_case_name, 2 * 3 * 4, **open</p>",
    "\\*a\\* ``a`b``": "<p>*a* <code>a`b</code></p>",
    "a\r\nb\n\nc": "<p>a\nb</p><p>c</p>",
    " def f():\n     pass": "<p>def f():\n     pass</p>",
    "# A\n#b\n\n---": "<h3>A</h3><p>#b</p><hr>",
    "<b>&amp;": "<p>&lt;b&gt;&amp;</p>",
    "2*3*4 = 24, (a+b)*c*(d), x**2 + y**2": "<p>2*3*4 = 24, (a+b)*c*(d), x**2 + y**2</p>",
    "**2*3** **H**i 很*好*看": "<p><strong>2*3</strong> <strong>H</strong>i 很<em>好</em>看</p>",
    "a\n\n    b = *c* **d**": "<p>a</p><div><pre><code>b = *c* **d**</code></pre></div>",
    "From $5 to $6, or $7-$8": "<p>From $5 to $6, or $7-$8</p>",
    "π*r*r, 3*π*2, 50%*2*3, x²*2*3": "<p>π*r*r, 3*π*2, 50%*2*3, x²*2*3</p>",
    "Price ($) and tax ($), cheap ($$) or not ($$$)": "<p>Price ($) and tax ($), cheap ($$) or not"
    " ($$$)</p>",
    "In ($M)|Out ($M)\n-|-": "<div><table><thead><tr><th>In ($M)</th><th>Out ($M)</th></tr>"
    "</thead></table></div>",
    "$\\nope{a}$": "<p><span><code>\\nope{a}</code></span></p>",
    "see \\[1\\] a_b": "<p>see [1] a_b</p>",
    "[1]: a": "<p>[1]: a</p>",
    "[a](https://h/x_(y))": '<p><a href="https://h/x_(y)">a</a></p>',
    "(https://h/a_b_c).": '<p>(<a href="https://h/a_b_c">https://h/a_b_c</a>).</p>',
    "> a\n> - b": "<blockquote><p>a</p><ul><li><p>b</p></li></ul></blockquote>",
    "3. a\n   - b\n\n4. c\n\nd": '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li>'
    "<li><p>c</p></li></ol><p>d</p>",
    "````md\n```\n\n  # a\n````\nb": "<div><pre><code>```\n\n  # a</code></pre></div><p>b</p>",
    "- a\n  ```\n  b\n\n  c": "<ul><li><p>a</p><div><pre><code>b\n\nc</code></pre></div></li></ul>",
    "x\na | b\n-|-:\n`c` | d\\|e": "<p>x</p><div><table><thead><tr><th>a</th><th>b</th></tr>"
    "</thead><tbody><tr><td><code>c</code></td><td>d|e</td></tr></tbody></table></div>",
}
RENDER_SCRIPT = """async ([chunks, isFinished]) => {
    const { MarkdownView } = await import("./playground/markdown/view.js");
    const view = new MarkdownView();
    for (const chunk of chunks) {
        view.appendText(chunk);
        view.render();
    }
    if (isFinished) view.finish();
    return view.element.innerHTML;
}"""
IGNORED_MARKUP_PATTERN = re.compile(r'<header>.*?</header>| (?!href|start)[\w-]+="[^"]*"')


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def page(browser):
    """An empty page that can import the playground's modules."""

    async def serve(route):
        file = load_static_files().get(route.request.url.removeprefix("http://127.0.0.1"))
        media_type = file.media_type.decode() if file else "text/html"
        await route.fulfill(
            body=file.content if file else "<!doctype html>", content_type=media_type
        )

    page = await browser.new_page()
    await page.route("**/*", serve)
    await page.goto("http://127.0.0.1/empty")
    return page


async def render_html(page, *chunks, is_finished=False):
    html = await page.evaluate(RENDER_SCRIPT, [list(chunks), is_finished])
    return IGNORED_MARKUP_PATTERN.sub("", html)


@pytest.mark.parametrize(("text", "html"), CASES.items())
async def test_markdown_renders_expected_html(page, text, html):
    assert await render_html(page, text) == html


@pytest.mark.parametrize(
    ("before", "url", "after"),
    [
        ("见", "https://zh.wikipedia.org/wiki/北京", "。然后"),
        ("访问", "https://example.com", "获取"),
        ("打开", "http://localhost:8501", "查看"),
        ("（", "https://example.com", "）和"),
        ("(see ", "https://en.wikipedia.org/wiki/Go_(game)", ")."),
    ],
)
async def test_bare_link_ends_only_at_surrounding_punctuation(page, before, url, after):
    html = await render_html(page, before + url + after)
    assert unquote(html) == f'<p>{before}<a href="{url}">{url}</a>{after}</p>'


async def test_pipe_in_code_or_math_does_not_split_table_cell(page):
    html = await render_html(page, "a|b|c|d\n-|-|-|-\n`x | y` `\\|`|$|z|$|$5|$6")
    cells = [re.sub("<.*?>", "", cell) for cell in re.findall("<td>(.*?)</td>", html)]
    assert cells == ["x | y |", "|z|", "$5", "$6"]


@pytest.mark.parametrize(
    "template",
    [
        "a $%s$ b",
        "即$%s$。",
        "a ($%s$) b",
        r"a \(%s\)",
        "$$%s$$",
        "a\n\\[\n%s\n\\]",
        "- a: $$%s$$ b",
        r"a \[ %s \] b",
    ],
)
async def test_latex_renders_as_mathml(page, template):
    html = await render_html(page, template % r"\frac{x_1}{2}")
    assert "<mfrac><msub><mi>x</mi><mn>1</mn></msub><mn>2</mn></mfrac>" in html
    assert not re.search(r"[$\\]", html)


@pytest.mark.parametrize(
    "source",
    [
        r"\def\a{xx}\a\a",
        r"\newcommand{\a}{xx}\a\a",
        r"\begin{alignat}{1000}a\end{alignat}",
        r"\begin {aligned at}{1e3}a\end{alignedat}",
    ],
)
async def test_latex_that_can_expand_without_limit_is_shown_as_code(page, source):
    assert await render_html(page, f"$${source}$$") == f"<p><code>{source}</code></p>"


async def test_search_for_closing_parenthesis_of_formula_is_bounded(page):
    assert "<math>" in await render_html(page, rf"\({'x' * 1000}\)")
    assert await render_html(page, rf"\({'x' * 1001}\)") == f"<p>({'x' * 1001})</p>"


async def test_incremental_rendering_matches_single_render(page):
    text = "\n\n".join(CASES)
    assert await render_html(page, *text) == await render_html(page, text)
    formula = "$$\na\n\n+b\n\n+c\n\n+d\n$$"
    assert await render_html(page, *formula, is_finished=True) == await render_html(page, formula)


async def test_appending_text_does_not_rerender_earlier_blocks(page):
    element_count = await page.evaluate(
        """async () => {
            const { MarkdownView } = await import("./playground/markdown/view.js");
            const [view, create] = [new MarkdownView(), document.createElement];
            view.appendText("A **paragraph**.\\n\\n".repeat(2000));
            view.render();
            let element_count = 0;
            document.createElement = (tag) => (element_count++, create.call(document, tag));
            view.appendText("More");
            view.render();
            delete document.createElement;
            return element_count;
        }"""
    )
    assert 0 < element_count <= 5


@pytest.mark.parametrize(
    "unit", [">", "- ", "*a ", "[", "[a](", "`", "_", " ", "|", "*", "$a ", "\\(", "\\["]
)
async def test_markdown_renders_extreme_nesting_and_repetition(page, unit):
    assert "end" in await render_html(page, unit * 20_000 + "end`")


@pytest.mark.parametrize(
    ("output", "reasoning", "text"),
    [
        ("\n<think>a < b, I think</think>Yes", "a < b, I think", "Yes"),
        ("<think>cut off", "cut off", ""),
        ("<thin", "", "<thin"),
        ("Use <think> tags", "", "Use <think> tags"),
    ],
)
async def test_think_tags_are_parsed_across_chunk_boundaries(page, output, reasoning, text):
    events = await page.evaluate(
        """async (output) => {
            const { extractReasoning } = await import("./playground/reasoning.js");
            return Array.fromAsync(extractReasoning([...output].map((text) => ({ text }))));
        }""",
        output,
    )
    joined = ["".join(event.get(field, "") for event in events) for field in ("reasoning", "text")]
    assert joined == [reasoning, text]
