"""Running docs/tutorial.ipynb. `python -m scripts.tutorial` stores its new outputs."""

import os
import shutil
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

PAGE = Path(__file__).parents[1] / "docs" / "tutorial.ipynb"


def stored():
    return nbformat.read(PAGE, as_version=4)


def executed(folder):
    """Run it in `folder`. Standard error is dropped: it holds progress bars and local paths."""
    shutil.copytree(PAGE.parent / "texts", Path(folder, "texts"))
    client = NotebookClient(stored(), timeout=900, record_timing=False, coalesce_streams=True)
    notebook = client.execute(cwd=str(folder), env=os.environ | {"TQDM_DISABLE": "1"})
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    return notebook


def printed(notebook):
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", ()))
    return "\n".join(output.get("text") or output.data["text/plain"] for output in outputs)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        nbformat.write(executed(scratch), PAGE)
