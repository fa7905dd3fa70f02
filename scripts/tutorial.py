"""Running the notebooks in docs/. `python -m scripts.tutorial [NAME]` stores their new outputs."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

DOCS = Path(__file__).parents[1] / "docs"
READS = {"tutorial": "texts", "inside": "reproduction/by_sentence"}
"""Each notebook, and the folder that it reads."""


def stored(name):
    return nbformat.read(DOCS / f"{name}.ipynb", as_version=4)


def executed(name, folder):
    """Run it in `folder`. Standard error is dropped: it holds progress bars and local paths."""
    shutil.copytree(DOCS / READS[name], Path(folder, READS[name]))
    client = NotebookClient(stored(name), timeout=900, record_timing=False, coalesce_streams=True)
    notebook = client.execute(cwd=str(folder), env=os.environ | {"TQDM_DISABLE": "1"})
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    return notebook


def printed(notebook):
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", ()))
    return "\n".join(output.get("text") or output.data["text/plain"] for output in outputs)


if __name__ == "__main__":
    for name in sys.argv[1:] or READS:
        with tempfile.TemporaryDirectory() as scratch:
            nbformat.write(executed(name, scratch), DOCS / f"{name}.ipynb")
