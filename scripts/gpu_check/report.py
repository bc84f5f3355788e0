"""The results: results.json, which is whole after every step, and the table."""

import json
import threading
from collections import Counter
from statistics import geometric_mean

HEADING = f"{'':<42}{'us':>9}{'XLA':>9}{'speed':>7}{'copy':>5}  TFLOP/s (PyTorch's)"
MOST_PROBLEMS = 30
PRODUCTS = ("matmul", "convolution", "causal_attention", "grouped_attention")
KEPT = ("name", "label", "kind", "stamp", "targets", "tolerance", "traffic", "operations")
KEPT += ("of", "decision", "choice", "cost", "default_choice", "default_cost")  # A candidate's.


class Results:
    def __init__(self, folder, cases, facts, resume):
        """Resuming keeps the rows of the programs that have not changed, if the device is the same."""
        folder.mkdir(parents=True, exist_ok=True)
        self._path, self._lock, self.facts = folder / "results.json", threading.Lock(), facts
        earlier = json.loads(self._path.read_text()) if resume and self._path.exists() else {}
        same_device = all(earlier.get(key) == facts[key] for key in ("device", "name"))
        self.rows = {row["name"]: row for row in earlier["cases"]} if same_device else {}
        for case in cases:
            if self.rows.get(case["name"], {}).get("stamp") != case["stamp"]:
                self.rows[case["name"]] = {key: case[key] for key in KEPT if key in case} | {
                    "status": "not run"
                }
        if same_device and "copy_bytes_per_second" in earlier:
            facts["copy_bytes_per_second"] = earlier["copy_bytes_per_second"]
        self.add(cases[0], {})  # An earlier run's file must not pass for this one's.

    def __getitem__(self, case):
        return self.rows[case["name"]]

    def add(self, case, news):
        with self._lock:
            self[case].update(news)
            partial = self._path.with_suffix(".part")
            partial.write_text(json.dumps(self.facts | {"cases": list(self.rows.values())}))
            partial.replace(self._path)


def line(row, copy_speed):
    seconds, peer = row["seconds"], row.get("xla_seconds")
    text = f"{row['name']:<42}{seconds * 1e6:>9.1f}"
    text += f"{peer * 1e6:>9.1f}{peer / seconds:>6.2f}x" if peer else " " * 16
    text += f"{row['traffic'] / seconds / copy_speed:>5.0%}" if copy_speed else " " * 5
    if row["name"].startswith(PRODUCTS):
        text += f"{row['operations'] / seconds / 1e12:>7.1f}"
    if library := row.get("torch_seconds"):
        rate = (
            f"{row['operations'] / library / 1e12:.1f}"
            if row["name"].startswith(PRODUCTS)
            else f"{library * 1e6:.1f} us"
        )
        text += f" ({rate}: {library / seconds:.0%})"
    return text.rstrip()


def problems(row):
    found = [f"{row['status'].upper()} {row['name']}: {problem}" for problem in row.get("problems", [])]
    return found + [
        f"{key} {row['name']}: {row[key]}" for key in ("xla_failure", "torch_failure") if key in row
    ]


def _contests(candidates):
    """By case and decision, the rows that were timed, after the default's."""
    timed, found = {row["name"]: row for row in candidates if "seconds" in row}, {}
    for row in timed.values():
        if "decision" in row and (default := timed.get(f"{row['of']}#0")):
            default = default | {"choice": f"{row['default_choice']} (default)", "cost": row["default_cost"]}
            found.setdefault(f"{row['of']}, {row['decision']}", [default]).append(row)
    return found


def _loss(contest):
    return contest[0]["seconds"] / min(row["seconds"] for row in contest)


def decisions(candidates):
    lines = []
    for title, contest in _contests(candidates).items():
        lines += ["", f"{title}: the default takes {_loss(contest):.2f}x the best time"]
        lines.append(f"{'predicted':>11}{'us':>10}")
        for row in contest:
            cost = "by rule" if row["cost"] is None else f"{row['cost']:.4g}"
            lines.append(f"{cost:>11}{row['seconds'] * 1e6:>10.1f}  {row['choice']}")
    return "\n".join(lines)


def _tuning(candidates):
    losses = {title: _loss(contest) for title, contest in _contests(candidates).items()}
    worst = [x for x in sorted(losses, key=losses.get, reverse=True)[:5] if losses[x] > 1.05]
    lines = [f"{losses[title]:.2f}x the best time: {title}" for title in worst]
    if losses:
        mean = geometric_mean(losses.values())
        lines.append(
            f"the defaults take {mean:.2f}x the best time (geometric mean of {len(losses)} decisions)"
        )
    if others := [row for row in candidates if "decision" in row]:
        lines.append(_counts(others, f"other candidates right as {others[0]['targets']}"))
    return lines


def _counts(rows, right):
    counts = Counter(row["status"] for row in rows)
    first = f"{counts.pop('ok', 0)} of {len(rows)} {right}"
    return ", ".join([first, *(f"{n} {status}" for status, n in counts.items())])


def summary(rows, candidates, facts):
    copy_speed, timed = facts.get("copy_bytes_per_second"), [row for row in rows if "seconds" in row]
    lines = [HEADING, *(line(row, copy_speed) for row in timed)] if timed else []
    # The first of each case comes before the second of any.
    found = sorted(
        ((n, text) for row in rows + candidates for n, text in enumerate(problems(row))), key=lambda x: x[0]
    )
    lines += [text[:200] for _, text in found[:MOST_PROBLEMS]]
    if len(found) > MOST_PROBLEMS:
        lines.append(f"and {len(found) - MOST_PROBLEMS} more problems, in results.json")
    beside = [row for row in timed if "xla_seconds" in row]
    for label in dict.fromkeys(row["label"] for row in beside):
        ratios = [row["xla_seconds"] / row["seconds"] for row in beside if row["label"] == label]
        speed = f"{geometric_mean(ratios):.2f}x the speed of XLA on the {beside[0]['xla_platform'].upper()}"
        lines.append(f"{label and f'@{label}: '}{speed} (geometric mean of {len(ratios)})")
    for key, library in {"exchanged_with_jax": "JAX", "exchanged_with_torch": "PyTorch"}.items():
        if count := sum(key in row for row in rows):
            lines.append(f"{count} exchanged arrays with {library}")
    lines += _tuning(candidates)
    if copy_speed:
        lines.append(f"{facts['name']} copies at {copy_speed / 1e9:.0f} GB/s")
    return "\n".join([*lines, _counts(rows, f"right on {facts['device']}")])
