"""Rows as text, as Markdown and as a chart."""

import os
import platform
import subprocess
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from statistics import median

import psutil

_PACKAGES = (
    *("celery-redlock", "celery", "redis", "hiredis", "gevent"),
    *(
        "redlock-py",
        "pottery",
        "python-redis-lock",
        "celery-once",
        "celery-singleton",
        "celery-redbeat",
        *("procrastinate", "pydocket", "limits"),
    ),
)
_COLOURS = {"target met": "#2a7ab0", "target missed": "#d9631e"}


def machine():
    """Describe the hardware and the versions, in two lines."""
    processor = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        processor = Path("/proc/cpuinfo").read_text().split("model name")[1].split("\n")[0]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    server = subprocess.check_output(["redis-server", "--version"], text=True)
    return [
        f"{processor.rpartition(': ')[2]}, {cores} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()} "
        f"{platform.machine()}, load {os.getloadavg()[0]:.1f} at the start",
        f"Python {platform.python_version()}, Redis {server.split('v=')[1].split()[0]}, "
        + ", ".join(f"{name} {version(name)}" for name in _PACKAGES),
    ]


def number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def figure(values):
    """Give the median, with the least and the greatest if they differ."""
    low, high = number(min(values)), number(max(values))
    return number(median(values)) + (f" ({low} to {high})" if low != high else "")


def verdict(row):
    """Give the result and its target, in words."""
    sense, bound, score = row.target.sense, row.target.bound, number(row.score)
    if row.reference is None:
        return f"{score} {row.unit}", f"{sense} {bound:g}"
    if sense == "faster":
        return f"{score}x as fast as {row.reference}", f"at least {bound:g}x"
    return f"{score}x {row.reference}", f"{sense} {bound:g}x"


def text(row):
    lines = [f"  {row.title} [{row.unit}]"]
    lines += [f"    {name:<34}{figure(values)}" for name, values in row.samples.items()]
    if row.target:
        result, target = verdict(row)
        lines.append(f"    -> {'met' if row.met else 'MISSED'}: {result}; target {target}")
    return "\n".join(lines)


def markdown(command, setting, sections):
    lines = [f"`{command}`", "", *(f"- {line}" for line in setting)]
    lines.append("- Figures are medians of the rounds, with the least and the greatest.")
    for description, rows in sections:
        title, _, method = description.partition("\n\n")
        lines += ["", f"### {title.rstrip('.')}", "", *([method, ""] if method else [])]
        lines += ["| Work | Measured | Beside | Result | Target |", "|---|---|---|---|---|"]
        for row in rows:
            ours, *others = (f"{name}: {figure(values)}" for name, values in row.samples.items())
            result, target = verdict(row) if row.target else ("", "")
            if row.target:
                target += ": met" if row.met else ": **missed**"
            cells = f"{row.title} ({row.unit})", ours, "<br>".join(others), result, target
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def chart(path, caption, rows):
    """Draw the rows that race another contender. Further right is better."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    if not (races := [r for r in rows if r.target and r.target.of and r.target.sense != "at most"]):
        return
    # Text stays text and ids are fixed, so the file is small and changes only with the figures.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "bench", "font.size": 9}):
        canvas = Figure(figsize=(12, 0.25 * len(races) + 1.7), layout="constrained")
        _draw(canvas.subplots(), races)
        keys = [Patch(color=colour, label=label) for label, colour in _COLOURS.items()]
        keys.append(Line2D([], [], color="black", marker="|", ms=11, ls="", label="target"))
        canvas.legend(handles=keys, loc="outside upper center", ncols=3, frameon=False)
        canvas.supxlabel(caption, size=8, color="#555555")
        path.parent.mkdir(parents=True, exist_ok=True)
        canvas.savefig(path, metadata={"Date": None})


def _draw(axes, rows):
    for place, row in enumerate(rows):
        value, target = row.score, row.target.bound
        colour = _COLOURS["target met" if row.met else "target missed"]
        axes.barh(place, min(max(value, 1 / 16), 16) - 1, left=1, height=0.65, color=colour)
        axes.plot(target, place, color="black", marker="|", ms=11)
        words = "{} ({})".format(*verdict(row))
        axes.text(1.01, place, words, va="center", transform=axes.get_yaxis_transform())
    axes.set_xscale("log")
    axes.minorticks_off()
    axes.set_xticks(
        [2.0**n for n in range(-4, 5)], ["≤1/16", "1/8", "1/4", "1/2", "1", "2", "4", "8", "≥16"]
    )
    axes.set_yticks(range(len(rows)), [row.title for row in rows])
    axes.set(xlim=(1 / 16, 16), ylim=(len(rows) - 0.4, -0.6), axisbelow=True)
    axes.set_title("Speed, as a multiple of the other's", loc="left", weight="bold")
    axes.axvline(1, color="#555555", linewidth=0.8)
    axes.grid(axis="x", color="#e4e4e4")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
