"""Runs a tutorial in a real kernel, in a folder of its own."""

import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

TUTORIALS = sorted((Path(__file__).parents[2] / "nbs/tutorials").glob("*.ipynb"))


def executed(path):
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        client = NotebookClient(notebook, timeout=900, record_timing=False, coalesce_streams=True)
        return client.execute(cwd=folder)
