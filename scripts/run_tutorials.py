"""Run notebooks and save them with their outputs: those named, or else the tutorials."""

import sys
from pathlib import Path

import nbformat
from tutorials import TUTORIALS, executed

WIDGET = "application/vnd.jupyter.widget-view+json"


def worth_saving(output):
    """A widget is only an id, which means nothing without its kernel. A dashboard's static view is another output."""
    data = output.get("data")
    if data is None:
        return "site-packages" not in output.get("text", "")  # other libraries' import warnings name local paths
    if "text/html" in data:
        data["text/plain"] = data.get("text/plain", "").partition("\n")[0]
    return WIDGET not in data and any(data.values())


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]) if sys.argv[1:] else TUTORIALS:
        notebook = executed(path)
        notebook.metadata = {"kernelspec": notebook.metadata.kernelspec}  # GitHub refuses `widgets`
        for cell in notebook.cells:
            if cell.cell_type == "code":
                cell.outputs = list(filter(worth_saving, cell.outputs))
        nbformat.write(notebook, path)
        print(f"Saved {path.name}")
