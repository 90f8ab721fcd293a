"""Draw docs/performance.png from the first table of docs/performance.md: `python -m benchmarks.chart`."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"

table = re.search(r"(?m)(^\|.*\n)+", (DOCS / "performance.md").read_text())[0]
bars, workload = [], ""
for line in table.replace("`", "").splitlines()[2:]:
    name, _, beside, result, target = (cell.strip() for cell in line.strip("|").split("|"))
    workload = workload if name == "the same" else name
    if re.fullmatch(r"[\d.]+x", result):
        goal = float(target.split("x")[0]) if target else None
        bars.append((f"{workload} — {beside.rpartition(':')[0]}", float(result[:-1]), goal))

figure = Figure(figsize=(11, 0.26 * len(bars) + 1), layout="constrained")
panel = figure.subplots()
for place, (_, ratio, goal) in enumerate(bars):
    panel.barh(place, ratio - 1, left=1, color="#1c6b60" if ratio >= 1 else "#d9541e")
    panel.annotate(
        f"{ratio:.3g}",
        (max(ratio, goal or 0, 1), place),
        xytext=(6, 0),
        textcoords="offset points",
        va="center",
        size=8,
    )
    if goal:
        panel.plot(goal, place, "k|", markersize=11)
panel.set_yticks(range(len(bars)), [label for label, _, _ in bars], size=8)
panel.set(xscale="log", xlim=(0.4, 300), ylim=(len(bars), -1), xlabel="times the peer's speed; a tick marks the target")
panel.set_xticks([0.5, 1, 2, 5, 10, 20, 50, 100], ["0.5", "1", "2", "5", "10", "20", "50", "100"])
panel.axvline(1, color="black", linewidth=0.8)
panel.spines[["top", "right"]].set_visible(False)
figure.savefig(DOCS / "performance.png", dpi=100)
