"""The example notebook runs, from its CSV to its plots."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.mark.slow
def test_csv_to_plot(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    notebook = nbformat.read(EXAMPLES / "csv_to_plot.ipynb", as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell("print(result.auc, len(sweep.table))"))
    NotebookClient(notebook, timeout=400, resources={"metadata": {"path": EXAMPLES}}).execute()
    pages = [
        out.get("data", {}).get("text/html", "") for cell in notebook.cells for out in cell.get("outputs", ())
    ]
    assert sum("vega-lite" in page for page in pages) == 2
    auc, layers = notebook.cells[-1].outputs[0].text.split()
    assert float(auc) > 0.75
    assert layers == "31"
