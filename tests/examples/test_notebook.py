"""The lesson's notebook, run cell by cell at a tiny size."""

import json
import sys
import types

from tests.fixtures.tiny import ROOT

TINY = {
    "experiments.toy": "--steps 120 --width 32 --layers 1 --lr 1e-2 --train-problems 150 --test-problems 10",
    "synth": "--limit 100",
    "sft": "--steps 60 --batch-size 8 --lr 5e-3",
    "sample": "--limit 40 --samples 8 --max-new-tokens 50",
    "reward": "--steps 2",
    "ppo": "--steps 1 --rollout-size 16 --max-new-tokens 50",
    "evaluate": "--samples 4 --max-new-tokens 50",
}


def test_the_notebook_has_no_outputs_and_its_cells_train_show_and_plot(tmp_path, monkeypatch, capsys):
    notebook = json.loads((ROOT / "examples" / "lesson.ipynb").read_text(encoding="utf-8"))
    shown, names = [], {}
    monkeypatch.setitem(sys.modules, "IPython.display", types.SimpleNamespace(HTML=shown.append))
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.chdir(ROOT / "examples")
    for cell in (cell for cell in notebook["cells"] if cell["cell_type"] == "code"):
        assert not cell["outputs"] and cell["execution_count"] is None
        exec("".join(cell["source"]), names)
        if cell["metadata"].get("tags") == ["parameters"]:
            names |= {"OUT": str(tmp_path), "CHANGES": TINY}
    assert "m<|reflect|>\033[0m " in capsys.readouterr().out
    for title in ("held-out scores", "attempts and checks", "against tokens: toy", "pass@k: toy"):
        assert f"{title}</title>" in "".join(shown)
    assert "sft on toy" in shown[-1] and (tmp_path / "report.html").exists()
