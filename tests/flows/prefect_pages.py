"""Reading the pages of Prefect's UI.

Whenever one of its requests returns, an artifact's page drops its Markdown and renders it again a moment later.
So each function here waits and reads in one step, inside the browser.
"""

from types import SimpleNamespace

from playwright.sync_api import TimeoutError as PageTimeout

_TEXT = """pattern => {
    const text = document.querySelector("main")?.innerText ?? "";
    return new RegExp(pattern).test(text) && text;
}"""

_ARTIFACT = """() => {
    const markdown = document.querySelector("[data-testid=markdown-display]");
    if (!markdown?.querySelector("p, table")) return false;
    const fits = element => element.scrollWidth <= element.clientWidth;
    const isWhole = cell => {
        const box = cell.getBoundingClientRect();
        return box.right <= innerWidth && box.bottom <= innerHeight && [cell, ...cell.children].every(fits);
    };
    return {
        text: markdown.innerText,
        page: document.querySelector("main").innerText,
        commands: [...markdown.querySelectorAll("pre")].map(block => block.innerText.trim()),
        whole_cells: [...markdown.querySelectorAll("td")].filter(isWhole).map(cell => cell.innerText),
    };
}"""


def _read(page, script, argument=None):
    try:
        return page.wait_for_function(script, arg=argument, polling=100).json_value()
    except PageTimeout:
        raise AssertionError(f"{page.url} does not show {argument or 'Markdown'}:\n{page.inner_text('body')}") from None


def page_text(page, pattern):
    """All that the page shows, once that matches a regular expression of JavaScript's."""
    return _read(page, _TEXT, pattern)


def artifact(page):
    """An artifact's `text`, its `commands`, the `whole_cells` that are not cut, and the text of the whole `page`."""
    return SimpleNamespace(**_read(page, _ARTIFACT))


def follow(link):
    """Go where a link leads. A click is lost if the page renders it again while the button is down."""
    link.page.goto(link.evaluate("link => link.href"))
