"""The README, the manual, the notebooks and the command line all run."""

import json
import re
import subprocess
import sys

import pytest

from ipmfilter.experiments.cli import main
from tests.support import ROOT

pytestmark = pytest.mark.optimised

BLOCK = re.compile(r"^```python\n(.*?)^```", re.M | re.S)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if BLOCK.search(page.read_text("utf-8"))
]


@pytest.mark.filterwarnings("ignore:FigureCanvasAgg")
@pytest.mark.parametrize(
    "path", PAGES + sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name
)
def test_examples_run_and_their_assertions_hold(path):
    text = path.read_text("utf-8")
    if path.suffix == ".md":
        blocks = BLOCK.findall(text)
    else:
        cells = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
        assert not any(cell["outputs"] for cell in cells), "clear the outputs before committing"
        blocks = ["".join(cell["source"]) for cell in cells]
    exec(compile("\n".join(blocks), str(path), "exec"), {"__name__": "example"})


def test_reproduce_reaches_the_published_levels(tmp_path, capsys):
    main(["reproduce", "--out", str(tmp_path), "--seeds", "16"])
    rows = re.findall(r"^(\S+) +(EKF|SGD|IPM) +([\d.]+)", capsys.readouterr().out, re.M)
    level = {(panel, method): float(cost) for panel, method, cost in rows}
    for panel, published in ("left", 5.53), ("right", 17.27), ("d=21", 34.4):
        assert level[panel, "EKF"] == pytest.approx(published, rel=0.04)
        assert level[panel, "SGD"] == pytest.approx(published, rel=0.05)
    assert (
        level["left", "IPM"] < 1.05 * 5.51 and level["right", "IPM"] > 1.08 * level["right", "EKF"]
    )
    assert len(list(tmp_path.glob("*.png"))) == 4


def test_the_demonstration_beats_one_pass_of_adam_and_backtests_like_float64(tmp_path, capsys):
    main(["demo", "--out", str(tmp_path)])
    printed = capsys.readouterr().out
    mean, adam, filtered = map(float, re.findall(r" (\d\d\.\d)\b", printed))
    last_week, refitted, backtest = map(float, re.findall(r" (\d\.\d{3})$", printed, re.M))
    assert backtest == pytest.approx(refitted, abs=0.002) and backtest < last_week
    assert (tmp_path / "co2.png").exists()
    assert filtered < adam < mean and (tmp_path / "diabetes.png").exists()


def test_importing_changes_no_setting_and_loads_no_plotting_library():
    script = (
        "import sys, jax, optax; before = dict(jax.config.values); import ipmfilter;"
        "assert dict(jax.config.values) == before; assert not {'matplotlib', 'pandas'} & "
        "set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=False).returncode == 0


def test_a_missing_extra_is_named(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(SystemExit):
        main(["reproduce", "--out", str(tmp_path)])
    assert "`plot` extra" in capsys.readouterr().err
