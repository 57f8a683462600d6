import pytest
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook

SETUP = "%load_ext accumlab\nimport torch\nw = torch.ones(2, requires_grad=True)\nsgd = torch.optim.SGD([w], 0.1)"
STALE = "\nfor i in range(3):\n    w.square().mean().backward()\n    sgd.step()"
FREED = "%%check\ny = w.exp()\ny[0].backward()\ny[1].backward()"


@pytest.mark.lessons
def test_check_magic():
    sources = [SETUP, "%%check\n" + STALE, "i", "%%check --ignore stale-grad" + STALE, FREED, "%%check --ignore x\n1"]
    notebook = NotebookClient(new_notebook(cells=list(map(new_code_cell, sources))), allow_errors=True).execute()
    _, stale, variable, ignored, freed, misused = (cell.outputs for cell in notebook.cells)
    assert stale[0].data["text/plain"].startswith("cell:5: stale-grad") and "<img alt=" in stale[0].data["text/html"]
    assert variable[0].data["text/plain"] == "2"
    assert ignored[0].data["text/plain"].startswith("No mistake found")
    assert freed[0].data["text/plain"].startswith("cell:4: graph-freed") and freed[-1].ename == "RuntimeError"
    assert "the kinds are" in misused[0].text
