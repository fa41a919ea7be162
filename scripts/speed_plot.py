"""Draws docs/speed.svg from the tables of docs/benchmarks.md. It needs matplotlib."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parents[1] / "docs"
Curves = dict[str, dict[int, float]]


def rows(heading: str) -> Iterator[tuple[str, int, list[float]]]:
    """The case, the tokens and the times in each row of the table that starts so."""
    table = (DOCS / "benchmarks.md").read_text().split(f"| {heading} |")[1].split("\n\n")[0]
    case = ""
    for line in table.splitlines()[2:]:
        name, tokens, *times = (cell.strip() for cell in line.strip("|").split("|"))
        case = name or case
        yield case, int(tokens), list(map(float, times))


def speed_ups(heading: str, column: int) -> Curves:
    curves: Curves = defaultdict(dict)
    for case, tokens, times in rows(heading):
        ours, *peers = times[column : column + 3]
        curves[case][tokens] = min(peers) / ours
    return curves


def main() -> None:
    panels = {
        "NVFP4 linears": speed_ups("N x K", 0),
        "MXFP4 linears": speed_ups("N x K", 3),
        "Experts": speed_ups("Block", 0),
    }
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fp4pass", "font.size": 9})
    figure, axes = plt.subplots(1, 3, figsize=(10, 3.2), sharey=True, layout="constrained")
    for axis, (title, curves) in zip(axes, panels.items(), strict=True):
        axis.axhline(1, color="grey", linewidth=0.8)
        for case, points in curves.items():
            axis.semilogx(list(points), list(points.values()), "o-", markersize=3, label=case)
        axis.set_xticks(list(points), list(map(str, points)))
        axis.minorticks_off()
        axis.set(title=title, xlabel="Tokens")
        axis.legend(frameon=False, fontsize=8)
    axes[0].set_ylabel("Speed-up over the faster peer")
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
