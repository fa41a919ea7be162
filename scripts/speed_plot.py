"""Draws docs/speed.svg from the table in docs/benchmarks.md. It needs matplotlib."""

from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parents[1] / "docs"


def table() -> list[list[str]]:
    """The cells of the speed-ups, heading first."""
    blocks = (DOCS / "benchmarks.md").read_text().split("\n\n")
    (block,) = (block for block in blocks if block.startswith("| Speed-up, by tokens |"))
    heading, _, *rows = block.splitlines()
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in (heading, *rows)]


def main() -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fp4pass", "font.size": 9})
    figure, axis = plt.subplots(figsize=(5.5, 3.2), layout="constrained")
    (_, *labels), *rows = table()
    tokens = list(map(int, labels))
    axis.axhline(1, color="grey", linewidth=0.8)
    for name, *speed_ups in rows:
        axis.semilogx(tokens, list(map(float, speed_ups)), "o-", markersize=3, label=name)
    axis.set_xticks(tokens, labels)
    axis.minorticks_off()
    axis.set(xlabel="Tokens", ylabel="Speed-up over the faster peer")
    axis.legend(frameon=False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
