"""Draw the first table of docs/benchmarks.md: python -m benchmarks.chart"""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"


def main() -> None:
    table = re.search(r"(^\|.*\n)+", (DOCS / "benchmarks.md").read_text(), re.MULTILINE)[0]
    header, _, *lines = (
        [cell.strip(" `*×") for cell in line.split("|")] for line in table.splitlines()
    )
    rows = [dict(zip(header, line, strict=True)) for line in lines]
    figure = Figure((7, 0.3 * len(rows) + 1.2), layout="constrained")
    axes = figure.subplots()
    for k, row in enumerate(rows):
        ratio = float(row["Ratio"])
        axes.barh(k, ratio - 1, 0.6, left=1, color="C0" if ratio >= 1 else "C1")
        axes.text(1.02, k, f"{row['Ratio']}×", va="center", transform=axes.get_yaxis_transform())
    marks = [(float(row["Target"]), k) for k, row in enumerate(rows) if row["Target"]]
    axes.plot(*zip(*marks, strict=True), "k|", markersize=14, markeredgewidth=2, label="target")
    axes.axvline(1, color="0.4", linewidth=0.8)
    ticks = [0.25, 0.5, 1, 2, 5, 10, 30]
    axes.set(xscale="log", xlabel="the peer's time over jaxreg's", ylim=(len(rows) - 0.4, -0.6))
    axes.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
    axes.set_yticks(range(len(rows)), [f"{row['Problem']} ({row['Peer']})" for row in rows])
    axes.minorticks_off()
    axes.legend(loc="lower right")
    figure.savefig(DOCS / "figures/benchmarks.png", dpi=110)


if __name__ == "__main__":
    main()
