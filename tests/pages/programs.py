"""Finding and starting the real programs that the pages are tried in."""

import atexit
import os
import shutil
from functools import cache
from pathlib import Path
from tempfile import mkdtemp

import pytest

# Firefox would otherwise ask for updates and settings, send telemetry, and look for a login portal.
NO_BACKGROUND_NETWORKING = {
    "app.normandy.enabled": False,
    "app.update.auto": False,
    "app.update.disabledForTesting": True,
    "browser.region.network.url": "",
    "browser.region.update.enabled": False,
    "browser.topsites.contile.enabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "dom.push.connection.enabled": False,
    "extensions.blocklist.enabled": False,
    "extensions.systemAddon.update.enabled": False,
    "extensions.update.enabled": False,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.dns.disabled": True,
    "network.trr.mode": 5,  # no DNS over HTTPS
    "services.settings.server": "data:,#remote-settings-dummy/v1",
    "toolkit.telemetry.enabled": False,
    "toolkit.telemetry.server": "",
    "toolkit.telemetry.unified": False,
}


def installed(variable, *commands):
    """The path of the program that the environment variable names, or else of one of these."""
    for command in (os.environ.get(variable), *commands):
        if command and (path := shutil.which(command)):
            return path
    stop = pytest.fail if os.environ.get("CI") else pytest.skip
    return stop(f"install {commands[0]}, or set {variable} to its path")


def launch_chromium(chromium):
    """Playwright turns off its background networking."""
    path = installed("CHROMIUM", "chromium", "chromium-browser", "google-chrome")
    return chromium.launch(executable_path=path)


@cache
def firefox_downloads():
    """The folder in which Firefox saves files."""
    folder = Path(mkdtemp(prefix="firefox-downloads-"))
    atexit.register(shutil.rmtree, folder)
    return folder


def launch_firefox(firefox, *, dark=False):
    """An ordinary Firefox, driven over WebDriver BiDi in place of Playwright's own build.

    Driven so, it ignores `touchscreen.tap`, `emulate_media` and a context's `color_scheme`, and
    reports no downloads. `browser.py` has helpers that serve both browsers.
    """
    theme = {"ui.systemUsesDarkTheme": int(dark)}
    return firefox.launch(
        channel="moz-firefox",
        executable_path=installed("FIREFOX", "firefox-esr", "firefox"),
        downloads_path=firefox_downloads(),
        firefox_user_prefs=NO_BACKGROUND_NETWORKING | theme,
        env={**os.environ, "MOZ_REMOTE_SETTINGS_DEVTOOLS": "1"},  # or it keeps its settings server
    )


def is_firefox(browser):
    return browser.browser_type.name == "firefox"
