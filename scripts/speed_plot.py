"""Draws the plots in docs/ from the tables in docs/benchmarks.md. It needs matplotlib."""

from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parents[1] / "docs"


def table(corner: str) -> list[list[str]]:
    """The cells of the table that begins with `corner`, heading first."""
    blocks = (DOCS / "benchmarks.md").read_text().split("\n\n")
    (block,) = (block for block in blocks if block.startswith(f"| {corner}"))
    heading, _, *rows = block.splitlines()
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in (heading, *rows)]


def draw_kernels() -> None:
    figure, axis = plt.subplots(figsize=(5.5, 3.2), layout="constrained")
    (_, *labels), *rows = table("Speed-up, by tokens")
    tokens = list(map(int, labels))
    axis.axhline(1, color="grey", linewidth=0.8)
    for name, *speed_ups in rows:
        axis.semilogx(tokens, list(map(float, speed_ups)), "o-", markersize=3, label=name)
    axis.set_xticks(tokens, labels)
    axis.minorticks_off()
    axis.set(xlabel="Tokens", ylabel="Speed-up over the faster peer")
    axis.legend(frameon=False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


def speed_up(measure: str, cell: str) -> float:
    ours, theirs = map(float, cell.split("/"))
    return theirs / ours if ", ms" in measure else ours / theirs


def draw_models() -> None:
    (_, *models), *rows = table("Ours / vLLM")
    size = (9, 2.6)
    figure, axes = plt.subplots(1, 4, figsize=size, sharex=True, sharey=True, layout="constrained")
    measures = [row[0] for row in reversed(rows)]
    labels = [measure.replace(", ms,", ", prompt of") for measure in measures]
    for column, (model, axis) in enumerate(zip(models, axes, strict=True), 1):
        ratios = [speed_up(row[0], row[column]) for row in reversed(rows)]
        bars = axis.barh(labels, ratios, color=["C0" if ratio >= 1 else "C1" for ratio in ratios])
        axis.bar_label(bars, fmt="%.2f", padding=4)
        axis.axvline(1, color="grey", linewidth=0.8, zorder=0)
        axis.margins(x=0.3)
        axis.set_title(model, fontsize=9)
    figure.supxlabel("Speed-up over vLLM 0.35 on an H100", fontsize=9)
    figure.savefig(DOCS / "models.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fp4pass", "font.size": 9})
    draw_kernels()
    draw_models()
