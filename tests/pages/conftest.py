import pytest
from playwright.sync_api import sync_playwright

from tests.pages.programs import launch_chromium, launch_firefox


@pytest.fixture(
    scope="module", params=["chromium", pytest.param("firefox", marks=pytest.mark.slow)]
)
def browser(request):
    launch = {"chromium": launch_chromium, "firefox": launch_firefox}[request.param]
    with sync_playwright() as playwright, launch(playwright[request.param]) as launched:
        yield launched


@pytest.fixture
def unrendered(monkeypatch):
    """The figures' files take longer than the page, which does not need them."""
    monkeypatch.setattr("twinlens.lens.report.page._write_figure", lambda *_: None)
