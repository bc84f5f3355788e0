import json
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from benchmarks import chart
from benchmarks.floor import Floor
from benchmarks.measure import Cell, at_one_pace
from benchmarks.report import Row


def row(name, *seconds):
    cells = [Cell(compile_seconds=1.0, run_seconds=each) if each else Cell("failed") for each in seconds]
    engines = dict(zip(("tensorkiln", "xla", "iree"), cells, strict=True))
    return Row(name, "Loops" if name == "broken" else "Maps", engines, Floor(0.5, 0.25)).to_json()


def run(folder, text):
    rows = [row("a<b", 1, 8, 4), row("slow", 2, 1, None), row("broken", None, 1, 1)]
    document = {"machine": {"threads": 2, "peak_flops": 1e11}, "versions": {}, "workloads": rows}
    (folder / "run.json").write_text(json.dumps(document))
    (folder / "page.md").write_text(text, encoding="utf-8")
    result = CliRunner().invoke(chart.main, [str(folder / "run.json"), "--page", str(folder / "page.md")])
    return result.exit_code, (folder / "page.md").read_text(encoding="utf-8")


def test_wins_losses_and_failures_are_all_shown(tmp_path):
    status, page = run(tmp_path, f"above\n{chart.BEGIN}\nstale\n{chart.END}\nbelow\n")
    assert status == 0
    assert page.startswith("above\n")
    assert page.endswith("\nbelow\n")
    assert "stale" not in page
    assert f"| Maps | 2 | {chart.times(2**0.5)} |" in page
    assert "| Loops | 1 | - |" in page
    rows = (tmp_path / chart.ROWS_PAGE).read_text(encoding="utf-8")
    assert f"| `slow` | 2.00 s | 1.00 s | failed | **{chart.times(0.5)}** | {chart.times(4)} |" in rows
    assert "| `broken` | failed |" in rows
    assert run(tmp_path, page) == (0, page)
    image = ElementTree.parse(tmp_path / "page.svg")
    bars = {bar.get("class"): float(bar.get("width")) for bar in image.iterfind("{*}rect")}
    assert bars["win"] == pytest.approx(2 * bars["loss"], abs=0.2)
    assert {"a<b", "failed"} <= {text.text for text in image.iterfind("{*}text")}


def test_a_page_without_markers_is_left_alone(tmp_path):
    assert run(tmp_path, "prose\n") == (1, "prose\n")


def test_one_lucky_turn_does_not_decide_a_ratio():
    ours, peer = at_one_pace([[2, 2, 2, 1, 2], [3, 1.5, 3, 1.5, 3]])
    assert (ours, peer) == pytest.approx((2, 3))


def test_each_figure_is_against_the_peer_that_is_best_at_it():
    figures = {"tensorkiln": (2, 1), "xla": (1, 8), "xla-newest": (6, 3)}
    cells = {name: Cell(compile_seconds=x, run_seconds=y) for name, (x, y) in figures.items()}
    both = Row("", "", cells | {"iree": Cell("wrong", compile_seconds=0.1)}, Floor(1, 1))
    assert (both.ratio("compile_seconds"), both.ratio("run_seconds")) == (0.5, 3)
