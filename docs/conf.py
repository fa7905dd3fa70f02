"""Sphinx's settings. The site is built from the repository's root, so that a link which works in
the Markdown works in the site too."""

import re
from pathlib import Path

from twinlens import __version__

project = "twinlens"
release = __version__
html_show_copyright = False

extensions = ["myst_nb"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/**"]
exclude_patterns = [".*", "**/.*", "build", "runs"]
myst_heading_anchors = 3
nb_execution_mode = "off"  # the tests run the notebooks

html_theme = "furo"
html_title = "twinlens"
html_copy_source = False
html_static_path = ["site.css"]
html_css_files = ["site.css"]


def unlink_folders(app, name, source):
    """A site has no page for a folder, so a link to one that exists becomes plain text."""
    here = Path(app.srcdir, name).parent
    source[0] = re.sub(
        r"\[([^\]]+)\]\(([\w./-]+)\)",
        lambda link: link[1] if (here / link[2]).is_dir() else link[0],
        source[0],
    )


def add_menu(app, name, source):
    """Each row of the README's table of pages is a section of the menu."""
    if name == root_doc:
        for caption, cell in re.findall(r"^\| \*\*(.+)\*\* \|(.+)", source[0], re.MULTILINE):
            pages = "\n".join(re.findall(r"\]\((.+?)\)", cell))
            source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{pages}\n```\n"


def write_index(app, error):
    redirect = f'<!doctype html><meta http-equiv="refresh" content="0; url={root_doc}.html">'
    if error is None:
        Path(app.outdir, "index.html").write_text(redirect)


def setup(app):
    app.connect("source-read", unlink_folders)
    app.connect("source-read", add_menu)
    app.connect("build-finished", write_index)
