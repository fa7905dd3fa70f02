"""Opening a page in a real browser, with the network off, and looking it over."""

import shutil
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from tests.pages.programs import firefox_downloads, is_firefox, launch_firefox
from twinlens.support.tables import read_table


@contextmanager
def opened(browser, folder, width=1280, view="", **options):
    """The page is first taken out of its folder, as if it had been sent to a colleague."""
    viewport = {"width": width, "height": 800}
    with (
        TemporaryDirectory() as elsewhere,
        _in_scheme(browser, options.get("color_scheme")) as themed,
        themed.new_context(offline=True, viewport=viewport, **options) as context,
    ):
        address = Path(shutil.copy(folder / "report.html", elsewhere)).as_uri()
        page, problems, requests = context.new_page(), [], []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda said: said.type == "error" and problems.append(said.text))
        page.on("request", lambda asked: requests.append(asked.url))
        page.goto(address + view)
        assert not problems  # a script that failed would never finish drawing
        drawn(page)
        yield page
        assert not problems
        fetched = {url.partition("#")[0] for url in requests}
        assert {url for url in fetched if not url.startswith(("blob:", "data:"))} <= {address}


def _in_scheme(browser, color_scheme):
    """Firefox is dark only if it was started so."""
    if is_firefox(browser) and color_scheme == "dark":
        return launch_firefox(browser.browser_type, dark=True)
    return nullcontext(browser)


def tap(page, x, y):
    """Playwright cannot touch Firefox's screen, so there it clicks."""
    if is_firefox(page.context.browser):
        page.mouse.click(x, y)
    else:
        page.touchscreen.tap(x, y)


def drawn(page):
    page.wait_for_selector("body[data-drawn]", timeout=120_000)


def unfold(page):
    page.evaluate("document.querySelectorAll('details').forEach(each => (each.open = true))")


def choose(page, **labels):
    for menu, label in labels.items():
        page.select_option(f"#menu-{menu}", label=label)
    drawn(page)


def downloaded(page, action):
    """The name and the path of the file that `action` makes the page save."""
    if is_firefox(page.context.browser):
        action()
        file = _finished_download(page)
        return file.name, file.rename(Path(mkdtemp(dir=file.parent)) / file.name)
    page.wait_for_timeout(150)  # Chromium drops any download past ten in one second
    with page.expect_download() as download:
        action()
    return download.value.suggested_filename, download.value.path()


def _finished_download(page):
    """The one file in Firefox's folder, once it has stopped growing."""
    before = None
    for _ in range(600):
        page.wait_for_timeout(100)
        files = [each for each in firefox_downloads().iterdir() if each.is_file()]
        if len(files) == 1 and files[0].suffix != ".part":
            size = files[0].stat().st_size
            if size and size == before:
                return files[0]
            before = size
    raise TimeoutError("Firefox saved no file")


def saved(page, section, ending):
    button = page.locator(section).get_by_role("button", name=ending.upper())
    name, path = downloaded(page, button.click)
    assert name.endswith(f".{ending}")
    return path


def saved_table(page, section):
    return read_table(saved(page, section, "csv"))


def legend(page, figure):
    return page.locator(f"{figure} .role-legend-label text").all_text_contents()


def broken_links(page):
    return page.evaluate("""[...document.links]
        .map(link => link.getAttribute("href"))
        .filter(href => !href.startsWith("#") || !document.getElementById(href.slice(1)))""")


def cut_off(page):
    """Whatever scrolls sideways, or lies outside the window or outside its chart."""
    return page.evaluate("""() => {
        const scrolling = [document.documentElement, ...document.querySelectorAll(".scrolls")]
            .filter(each => each.scrollWidth > each.clientWidth);
        const parts = [...document.querySelectorAll("main :not(svg *), svg text")];
        const outside = parts.filter(each => {
            const box = each.getBoundingClientRect();
            const frame = (each.ownerSVGElement ?? document.body).getBoundingClientRect();
            const shown = box.width && getComputedStyle(each).opacity !== "0";
            return shown && (box.left < frame.left - 1 || box.right > frame.right + 1);
        });
        return [...scrolling, ...outside].map(each => each.outerHTML.slice(0, 200));
    }""")


def smallest_text(page):
    """In the charts, in pixels on the screen."""
    return page.evaluate("""Math.min(...[...document.querySelectorAll("svg text")]
        .filter(text => text.getBoundingClientRect().width)
        .map(text => {
            const { a, b } = text.getScreenCTM();
            return parseFloat(getComputedStyle(text).fontSize) * Math.hypot(a, b);
        }))""")


def least_contrast(page):
    """Of any text with what lies behind it, as WCAG defines it."""
    return page.evaluate("""() => {
        const luminance = colour => {
            const [r, g, b] = colour.match(/[\\d.]+/g).map(part => part / 255)
                .map(part => part <= 0.04045 ? part / 12.92 : ((part + 0.055) / 1.055) ** 2.4);
            return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
        };
        const behind = element => {
            const colour = getComputedStyle(element).backgroundColor;
            return colour === "rgba(0, 0, 0, 0)" ? behind(element.parentElement) : colour;
        };
        const hasText = element => [...element.childNodes].some(node => node.data?.trim());
        const texts = [...document.querySelectorAll("main :not(script)")].filter(hasText);
        return Math.min(...texts.map(element => {
            const style = getComputedStyle(element);
            const ink = luminance(element.ownerSVGElement ? style.fill : style.color);
            const ground = luminance(behind(element));
            return Math.max(ink / ground, ground / ink);
        }));
    }""")
