"""The tutorial runs in a real kernel, also when cells are run again."""

from pathlib import Path

import nbclient
import nbformat
import pytest
from kit import ROOT


@pytest.mark.manual
def test_the_tutorial_runs_with_its_loss_edited_and_trained_again():
    notebook = nbformat.read(ROOT / "docs/tutorials/notebook.ipynb", as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    code[0].source += "\nSTEPS, SEEDS = 1200, 2"
    define, train = code[3:5]
    again = [nbformat.v4.new_code_cell(define.source.replace("0.5", "0.25")), nbformat.v4.new_code_cell(train.source)]
    notebook.cells = [*code[:5], *again, *code[5:]]
    nbclient.NotebookClient(notebook, timeout=500).execute()

    (bar,) = (output.data["text/plain"] for output in code[1].outputs if output.output_type == "display_data")
    assert bar.startswith("█" * 20 + "  1,200/1,200")
    assert not [output for output in code[1].outputs if output.get("name") == "stderr"]
    assert sorted(path.name for path in Path("runs/tutorial/advantage/.earlier").iterdir()) == ["0-1", "1-1"]
    table = code[-2].outputs[-1].data["text/markdown"]
    assert "advantage learning" in table and "double Q" in table and "4 runs" not in table
    assert any("image/png" in output.get("data", {}) for output in code[-1].outputs)
