"""Runs the notebooks and stores their outputs, without stderr and without this computer's paths."""

import pathlib
import re

import nbclient
import nbformat

NOTEBOOKS = sorted(pathlib.Path(__file__).parent.glob("*.ipynb"))


def executed(path: pathlib.Path) -> nbformat.NotebookNode:
    notebook = nbclient.execute(nbformat.read(path, 4), timeout=600, record_timing=False)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    return notebook


if __name__ == "__main__":
    for path in NOTEBOOKS:
        text = nbformat.writes(executed(path))
        path.write_text(re.sub(r'/[^ ";]*/(site-packages|ipykernel_\d+)/', "", text) + "\n")
