"""The lateness plot."""

from collections.abc import Mapping, Sequence
from pathlib import Path


def plot_lateness(curves: Mapping[str, Sequence[float]], file: Path) -> None:
    """For each contestant, the share of its starts that had arrived by each moment after they were due."""
    import matplotlib  # takes a second, and most runs draw nothing
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    for label, lateness in curves.items():
        ordered = sorted(lateness)
        shares = [step / 2 for step in range(201)]
        seconds = [ordered[round(share / 100 * (len(ordered) - 1))] for share in shares]
        axes.plot(seconds, shares, linewidth=2, label=f"{label}: {ordered[-1]:.1f} s")
    axes.set(xlabel="Seconds after the slot", ylabel="Started, %", ylim=(0, 102))
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right")
    file.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "downbeat"}):
        figure.savefig(file, metadata={"Date": None})
