"""The notebooks run, and their stored outputs are fit to be read."""

import nbformat
import pytest
from helpers import ROOT
from nbclient import NotebookClient

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def figures(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_draws_what_is_stored(path):
    stored, fresh = (nbformat.read(path, as_version=4) for _ in range(2))
    assert path.stat().st_size < 2**20 and not any(output.get("name") == "stderr" for output in outputs(stored))
    NotebookClient(fresh, resources={"metadata": {"path": path.parent}}).execute()
    assert figures(fresh) == figures(stored) > 0
