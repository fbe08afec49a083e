"""Latency and bandwidth against message size, drawn by gnuplot."""

import subprocess
from pathlib import Path

from .results import OURS, UNITS, Results, size_text
from .transports import NAMES, TITLES

# Okabe and Ito's palette, which colour-blind readers can tell apart
COLOURS = ("#0072b2", "#d55e00", "#555555", "#009e73", "#cc79a7", "#e69f00")


def draw(results: Results, quantity: str, device: str, folder: Path) -> None:
    sizes = results.parameters(quantity)
    curves, data = [], []
    for index, name in enumerate(NAMES):
        points = [(s, value) for s in sizes if (value := results.median(name, (quantity, s)))]
        if len(points) < 2:
            continue
        line = "linewidth 2.5" if name in OURS else "linewidth 1.5 dashtype 2"
        curves.append(
            f"'-' title '{TITLES[name]}' with linespoints linecolor rgb '{COLOURS[index]}' "
            f"{line} pointtype {index + 4} pointsize 0.5"
        )
        data += [*(f"{size} {value}" for size, value in points), "e"]
    if not curves:
        return
    ticks = ", ".join(f"'{size_text(size)}' {size}" for size in sizes[:: 1 + len(sizes) // 8])
    quoted_device = device.replace("'", "''")
    script = [
        "set terminal svg size 760,460 font 'sans-serif,13' background 'white' noenhanced",
        f"set title 'MPI {quantity} on {quoted_device}'",
        "set logscale xy",
        "set autoscale xfix",
        "set grid",
        "set key top left reverse Left",
        f"set xtics ({ticks})",
        "set xlabel 'message size'",
        f"set ylabel '{UNITS[quantity]}'",
        f"plot {', '.join(curves)}",
        *data,
    ]
    with (folder / f"{quantity}.svg").open("w") as svg:
        subprocess.run(["gnuplot"], input="\n".join(script), text=True, stdout=svg, check=True)
