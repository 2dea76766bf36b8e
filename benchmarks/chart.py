"""Draw the first calls, the first table of docs/benchmarks.md: python -m benchmarks.chart"""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"


def main() -> None:
    table = re.search(r"(^\|.*\n)+", (DOCS / "benchmarks.md").read_text(), re.MULTILINE)[0]
    header, _, *lines = (
        [cell.replace("`", "").strip(" *×") for cell in line.split("|")]
        for line in table.splitlines()
    )
    rows = [dict(zip(header, line, strict=True)) for line in lines]
    rows = [row for row in rows if row["Ratio"]]
    figure = Figure((7, 0.3 * len(rows) + 1.2), layout="constrained")
    axes = figure.subplots()
    for k, row in enumerate(rows):
        ratio = float(row["Ratio"])
        axes.barh(k, ratio - 1, 0.6, left=1, color="C0" if ratio >= 1 else "C1")
        axes.text(1.02, k, f"{row['Ratio']}×", va="center", transform=axes.get_yaxis_transform())
    axes.axvline(1, color="k", linewidth=1.2)
    label = "first call: the fastest peer's time over jaxreg's"
    axes.set(xscale="log", xlabel=label, ylim=(len(rows) - 0.4, -0.6))
    ratios = [float(row["Ratio"]) for row in rows]
    low, high = min(1, *ratios) / 1.25, max(1, *ratios) * 1.25
    ticks = [m * 10.0**k for k in range(-3, 4) for m in (1, 2, 5) if low <= m * 10.0**k <= high]
    axes.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
    axes.set_xlim(low, high)
    axes.set_yticks(range(len(rows)), [f"{row['Problem']} ({row['Peer']})" for row in rows])
    axes.minorticks_off()
    figure.savefig(DOCS / "figures/benchmarks.png", dpi=110)


if __name__ == "__main__":
    main()
