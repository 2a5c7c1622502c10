"""Draw the README's chart from docs/performance.md. Usage: python -m benchmarks.chart"""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
# The first job of each of these sections is drawn.
SECTIONS = {
    "Batches": "5,000 Poisson responses",
    "Bootstrap": "2,000 bootstrap resamples",
    "Genes": "2,000 negative binomial responses",
    "Screens": "5,000 screen candidates",
    "Factors": "Factors, 600,000 rows",
    "Lasso paths": "Lasso path",
    "One fit": "One fit, 1,000,000 rows",
    "Gradients": "Value and gradient",
}


def first_ratio(page, section):
    table = re.search(rf"^## {section}$.*?^\| ---.*?\n(.*?)\n", page, re.MULTILINE | re.DOTALL)
    _, _, _, peer, ratio, *_ = table[1].split("|")
    return float(ratio), peer.split(",")[0].strip()


if __name__ == "__main__":
    page = (DOCS / "performance.md").read_text(encoding="utf-8")
    rows = sorted((*first_ratio(page, section), label) for section, label in SECTIONS.items())
    ratios, _, labels = zip(*rows, strict=True)
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "jaxglm"})
    figure, ax = plt.subplots(figsize=(7.5, 3), layout="constrained")
    ax.bar_label(ax.barh(labels, ratios), [f"{r:.1f} ({peer})" for r, peer, _ in rows], padding=4)
    ax.axvline(1, color="0.2", linewidth=0.8)
    ax.set(xlabel="Times as fast as the fastest peer", xlim=(0, 1.3 * max(ratios)))
    ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "ratios.svg", metadata={"Date": None, "Creator": None})
