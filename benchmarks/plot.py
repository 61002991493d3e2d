"""Draw the ratios of one run: `python -m benchmarks.plot RESULTS.jsonl PICTURE.png`."""

import sys
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.collect import read_lines

results = read_lines(Path(sys.argv[1]))
machine = results["machine"]
workloads = {name: each for name, each in results.items() if isinstance(each, dict)}
ratios = {name: each["ratio"] for name, each in workloads.items() if each.get("ratio")}
figure, axis = plt.subplots(figsize=(7, 0.8 + 0.28 * len(ratios)), layout="constrained")
axis.bar_label(
    axis.barh(list(ratios), list(ratios.values()), color="#3a7ca5"), fmt="%g×", padding=3
)
axis.axvline(1, color="black", linewidth=0.8)
axis.invert_yaxis()
axis.spines[["top", "right"]].set_visible(False)
hardware = f"{machine['cores']} cores of {machine['cpu']}"
hardware += ", no GPU" if machine["device"] == "cpu" else f", {machine['device']}"
axis.set_xlabel(f"The fastest peer's time over gpuload's ({hardware})")
figure.savefig(sys.argv[2], dpi=110)
