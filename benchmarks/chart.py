"""Draw docs/performance.png from the AVX2 tables in docs/performance.md: `python -m benchmarks.chart`."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"

models = re.findall(r"(?m)^### ([^,\n]*)\n\n((?:\|.*\n)+)", (DOCS / "performance.md").read_text())
figure = Figure(figsize=(11, 4.6), layout="constrained")
for panel, (model, table) in zip(figure.subplots(ncols=len(models), sharex=True, sharey=True), models, strict=True):
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines()[2:]]
    for place, (_, _, _, result, target) in enumerate(rows):
        ratio, low, high = map(float, re.findall(r"[\d.]+", result))
        panel.barh(place, ratio - 1, left=1, color="#7cc0b5")
        panel.plot([low, high], [place, place], color="#1c6b60")
        panel.plot(float(target.split("x")[0]), place, "k|", markersize=13)
        panel.annotate(f"{ratio:.2f}", (high, place), xytext=(4, 0), textcoords="offset points", va="center", size=8)
    panel.set_yticks(range(len(rows)), [row[0] for row in rows], size=9)
    panel.set(title=model, xlim=(1, 4.2), ylim=(len(rows) - 0.4, -0.6))
    panel.spines[["top", "right"]].set_visible(False)
figure.supxlabel(
    "times llama-server's speed at its best settings: the median, its range, and a tick at the target", size=10
)
figure.savefig(DOCS / "performance.png", dpi=100)
