"""The command `python -m benchmarks.chart`: puts a saved run in the docs, as a chart and tables."""

import json
import math
import statistics
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path
from typing import Any

import click

from benchmarks.engines import NEWEST_XLA
from benchmarks.floor import Floor
from benchmarks.measure import Cell
from benchmarks.report import OURS, Row, duration

BEGIN, END = "<!-- benchmarks:begin -->", "<!-- benchmarks:end -->"
COLUMNS = "Run time", "Over floor", "Cold compile", "Peak memory"
ROWS_PAGE = "workloads.md"
TITLES = {OURS: OURS, "xla": "XLA", NEWEST_XLA: "XLA", "iree": "IREE"}

WIDTH, MARGIN, LABEL_WIDTH, TOP, ROW_HEIGHT = 960, 16, 240, 84, 17
VALUE_WIDTH = 46  # Kept free for the figure at the end of a bar.
# It paints its own background, since a page's theme need not be the one that the browser reports.
STYLE = """
text{font:12px system-ui,"Segoe UI",Helvetica,Arial,sans-serif;fill:#1f2328}
.title{font-size:16px;font-weight:600}.quiet{fill:#59636e}.card{fill:#fff;stroke:#d1d9e0}
.grid{stroke:#e3e7eb}.level{stroke:#59636e}.win{fill:#2a78c5}.loss{fill:#c2410c}
@media(prefers-color-scheme:dark){
text{fill:#e6edf3}.quiet{fill:#9da7b1}.card{fill:#0d1117;stroke:#3d444d}
.grid{stroke:#262c36}.level{stroke:#9da7b1}.win{fill:#58a6ff}.loss{fill:#ff9352}}
"""


def read_row(entry: dict[str, Any]) -> Row:
    cells = {engine: Cell(**cell) for engine, cell in entry["engines"].items()}
    return Row(entry["name"], entry["kind"], cells, Floor(**entry["floor"]))


def speed(row: Row) -> float | None:
    return row.ratio("run_seconds")


def times(ratio: float | None) -> str:
    if ratio is None:
        return "-"
    if ratio < 1:
        return f"{min(ratio, 0.99):.2f}×"  # noqa: RUF001  # A loss is never rounded up to a tie.
    return f"{ratio:.{(ratio < 10) + (ratio < 100)}f}×"  # noqa: RUF001


def headline(rows: Sequence[Row]) -> str:
    ratios = [ratio for row in rows if (ratio := speed(row))]
    ahead = sum(ratio >= 1 for ratio in ratios)
    missing = f"; {len(rows) - len(ratios)} could not be compared" * (len(ratios) < len(rows))
    return (
        f"Geometric mean {times(statistics.geometric_mean(ratios))} over {len(ratios)} workloads: "
        f"ahead on {ahead}, behind on {len(ratios) - ahead}{missing}."
    )


def chart(rows: Sequence[Row]) -> str:
    """Best first, in two panels with the same logarithmic scale."""
    ordered = sorted(rows, key=lambda row: -(speed(row) or 0))
    count = math.ceil(len(rows) / 2)
    halves = ordered[:count], ordered[count:]
    reaches = [_reach(half) for half in halves]
    fixed = [LABEL_WIDTH + VALUE_WIDTH * (1 + (low < 0)) for low, _ in reaches]
    doubling = (WIDTH - MARGIN - sum(fixed)) / sum(high - low for low, high in reaches)
    height = TOP + count * ROW_HEIGHT + 30
    title = "tensorkiln's speed over that of the fastest peer"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" '
        f'width="{WIDTH}" height="{height}" role="img">',
        f"<title>{title}</title><style>{STYLE}</style>",
        f'<rect class="card" x=".5" y=".5" width="{WIDTH - 1}" height="{height - 1}" rx="6"/>',
        _text(MARGIN, 28, title, "title"),
        _text(MARGIN, 48, f"{headline(rows)} The axis is logarithmic; to the right is faster.", "quiet"),
        *_panel(halves[0], 0, doubling),
        *_panel(halves[1], fixed[0] + (reaches[0][1] - reaches[0][0]) * doubling, doubling),
        "</svg>\n",
    ]
    return "\n".join(parts)


def _reach(rows: Sequence[Row]) -> tuple[float, float]:
    """The ends of a panel's axis, as powers of two."""
    powers = [0, 1, *(math.log2(ratio) for row in rows if (ratio := speed(row)))]
    return min(powers), max(powers)


def _panel(rows: Sequence[Row], left: float, doubling: float) -> Iterator[str]:
    if not rows:
        return
    low, high = _reach(rows)
    start = left + LABEL_WIDTH + VALUE_WIDTH * (low < 0)
    level, bottom = start - low * doubling, TOP + len(rows) * ROW_HEIGHT
    for power in range(math.ceil(low), math.floor(high) + 1):
        if power % math.ceil(28 / doubling):  # Its label would touch the next.
            continue
        x, style = level + power * doubling, "grid" if power else "level"
        yield f'<line class="{style}" x1="{x:.1f}" x2="{x:.1f}" y1="{TOP - 3}" y2="{bottom + 2}"/>'
        for y in (TOP - 8, bottom + 16):
            yield _text(x, y, str(2**power) if power >= 0 else f"1/{2**-power}", "quiet", "middle")
    for number, row in enumerate(rows):
        top, ratio = TOP + number * ROW_HEIGHT, speed(row)
        yield _text(left + LABEL_WIDTH - 6, top + 12, row.name, "", "end")
        if ratio is None:
            ours = row.cells[OURS]
            yield _text(level + 4, top + 12, *(("no peer", "quiet") if ours.ok else (ours.status, "loss")))
            continue
        end = level + math.log2(ratio) * doubling
        yield (
            f'<rect class="{"win" if ratio >= 1 else "loss"}" x="{min(level, end):.1f}" y="{top + 2}" '
            f'width="{max(abs(end - level), 1):.1f}" height="12"/>'
        )
        if ratio >= 1:
            yield _text(end + 4, top + 12, times(ratio))
        else:
            yield _text(end - 4, top + 12, times(ratio), "loss", "end")


def _text(x: float, y: float, content: str, style: str = "", anchor: str = "start") -> str:
    return f'<text class="{style}" x="{x:.1f}" y="{y}" text-anchor="{anchor}">{escape(content)}</text>'


def ratios_of(row: Row) -> list[float | None]:
    return [speed(row), row.over_floor(), row.ratio("compile_seconds"), row.ratio("memory_bytes")]


def _line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _header(*titles: str) -> list[str]:
    return [_line(*titles), "|---|" + "--:|" * (len(titles) - 1)]


def _mean(ratios: Sequence[float | None]) -> str:
    known = [ratio for ratio in ratios if ratio]
    if not known:
        return times(None)
    return times(statistics.geometric_mean(known)) + f" (of {len(known)})" * (len(known) < len(ratios))


def table_of_kinds(rows: Sequence[Row]) -> Iterator[str]:
    yield from _header("Kind of work", "Workloads", *COLUMNS, "Worst run time")
    kinds = {row.kind: [other for other in rows if other.kind == row.kind] for row in rows}
    for kind, own in (kinds | {"**All**": rows}).items():
        means = map(_mean, zip(*map(ratios_of, own), strict=True))
        yield _line(kind, str(len(own)), *means, times(min(filter(None, map(speed, own)), default=None)))


def table_of_workloads(rows: Sequence[Row], engines: dict[str, str]) -> Iterator[str]:
    yield from _header("Workload", *engines.values(), *COLUMNS)
    for row in rows:
        cells = [row.cells[engine] for engine in engines]
        spans = [duration(cell.run_seconds) if cell.ok else cell.status for cell in cells]
        ratio, *others = ratios_of(row)
        marked = f"**{times(ratio)}**" if ratio and ratio < 1 else times(ratio)
        yield _line(f"`{row.name}`", *spans, marked, *map(times, others))


def texts(document: dict[str, Any], rows: Sequence[Row], page: Path) -> tuple[str, str]:
    """The section of the page, and the page of all the rows."""
    machine, versions = document["machine"], document["versions"]
    engines = {name: f"{TITLES[name]} {versions.get(name, '')}".strip() for name in rows[0].cells}
    legend = [
        "A ratio is the best peer's figure on that workload over tensorkiln's, so above 1 tensorkiln is",
        'better. "Over floor" is tensorkiln\'s time over the floor. Measured on '
        f"{machine['threads']} threads with a float32",
        f"peak of {machine['peak_flops'] / 1e9:.0f} GFLOP/s ({', '.join(engines.values())}).",
    ]
    image = f"![{headline(rows)}]({page.with_suffix('.svg').name})"
    note = f"The table has geometric means; [{ROWS_PAGE}]({ROWS_PAGE}) has every row."
    origin = f"`python -m benchmarks.chart` writes this page, and its summary in [{page.name}]({page.name})."
    return (
        "\n".join([image, "", *legend, note, "", *table_of_kinds(rows)]),
        "\n".join(["# Workloads", "", origin, "", *legend, "", *table_of_workloads(rows, engines), ""]),
    )


@click.command(context_settings={"show_default": True})
@click.argument("results", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--page", type=click.Path(exists=True, dir_okay=False, path_type=Path), default="docs/performance.md"
)
def main(results: Path, page: Path) -> None:
    """Replaces what is between the page's two markers with RESULTS, from `python -m benchmarks --json`.

    Beside the page go the chart, as an SVG file of the same name, and all the rows, as workloads.md.
    """
    try:
        document = json.loads(results.read_text())
        rows = [read_row(entry) for entry in document["workloads"]]
    except (KeyError, TypeError, ValueError) as error:
        raise click.ClickException(f"{results} is not from `python -m benchmarks --json`: {error}") from None
    if not any(map(speed, rows)):
        raise click.ClickException(f"{results} has no workload that both tensorkiln and a peer ran")
    before, _, rest = page.read_text(encoding="utf-8").partition(BEGIN)
    _, found, after = rest.partition(END)
    if not found:
        raise click.ClickException(f"{page} needs the line {BEGIN} and, after it, {END}")
    section, all_rows = texts(document, rows, page)
    page.with_suffix(".svg").write_text(chart(rows), encoding="utf-8")
    page.with_name(ROWS_PAGE).write_text(all_rows, encoding="utf-8")
    page.write_text(f"{before}{BEGIN}\n\n{section}\n\n{END}{after}", encoding="utf-8")
    click.echo(headline(rows))


if __name__ == "__main__":
    main()
