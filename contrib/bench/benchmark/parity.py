"""The MTL against the BTL, for each place, layout, pattern and size."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt
from pathlib import Path
from statistics import median

from .launch import Rig
from .results import Figures, Results, RunFailed, Turns, size_text
from .tables import markdown
from .targets import NOISE, Target
from .transports import Transport

PLACES = {
    "shared-memory": "within a host",
    "adapter": "across the adapter",
    "slow-link": "across a link with 200 us of latency",
    "self": "from a rank to itself",
}
MEASUREMENTS = {f"parity-{place}": place for place in PLACES}
LAYOUTS = ("contiguous", "small-blocks", "large-blocks", "gathered", "scattered")
PATTERNS = ("latency", "bandwidth", "exchange")
# Among them are sizes just above a fast box, each eager limit and fragment, and the first extent.
SIZES = "8,100,1100,4000,4200,12000,16600,33000,100000,256k,600000,1600000,4M"
SLOW_LINK_SIZES = "8,12000,16600,100000,1M,4M"
SLOW_LINK = "version = 1\n[device soft0]\n[port 1]\nlatency_us = 200\n"


def quantity(place: str, pattern: str, layout: str) -> str:
    return f"parity/{place}/{pattern}/{layout}"


def bytes_in(text: str) -> int:
    shift = {"k": 10, "m": 20, "g": 30}.get(text[-1].lower(), 0)
    return int(text[:-1] if shift else text) << shift


def measure(
    rig: Rig, transport: Transport, program: Path, place: str, seconds: float, sizes: str | None
) -> Turns:
    """Microseconds a message, for every batch."""
    if place == "shared-memory":
        transport = transport.with_shared_memory()
    if place == "slow-link":
        rig = rig.with_profile(f"parity.{transport.name}", SLOW_LINK)
    sizes = sizes or (SLOW_LINK_SIZES if place == "slow-link" else SIZES)
    arguments = [str(seconds), "self" if place == "self" else "other"]
    arguments += [str(bytes_in(size)) for size in sizes.split(",")]
    output = yield from rig.in_turns(
        transport,
        f"parity-{place}",
        lambda turns: [str(program), turns, *arguments],
        threads=1,
        weight=2 + 40 * seconds,
    )
    batches: dict[tuple[str, int], list[float]] = {}
    for line in output:
        if line.startswith("batch "):
            _, pattern, layout, size, time = line.split()
            key = quantity(place, pattern, layout), int(size)
            batches.setdefault(key, []).append(float(time))
    if not batches:
        raise RunFailed(f"printed no figures; see {rig.logs}")
    figures: Figures = {key: median(times) for key, times in batches.items()}
    return figures


@dataclass(frozen=True)
class Cell:
    place: str
    pattern: str
    layout: str
    size: int
    ratios: tuple[float, ...]  # the MTL's time over the BTL's, in each round

    @property
    def slowness(self) -> float:
        return median(self.ratios)

    @property
    def noise(self) -> float:
        """The standard error of that median, from the rounds' median deviation, as a share."""
        deviation = median(abs(each - self.slowness) for each in self.ratios)
        return 1.86 * deviation / sqrt(len(self.ratios)) / self.slowness

    @property
    def text(self) -> str:
        return f"{1 / self.slowness if self.pattern == 'bandwidth' else self.slowness:.2f}"


def cells_of(results: Results) -> list[Cell]:
    cells = []
    for name, size in results.samples:
        if not name.startswith("parity/"):
            continue
        times = zip(*(results.rounds(each, (name, size)) for each in ("mtl", "btl")), strict=False)
        if ratios := tuple(mtl / btl for mtl, btl in times):
            _, place, pattern, layout = name.split("/")
            cells.append(Cell(place, pattern, layout, size, ratios))
    return cells


def place_table(place: str, cells: Sequence[Cell]) -> str:
    texts = {(cell.size, cell.layout, cell.pattern): cell.text for cell in cells}
    patterns = [name for name in PATTERNS if any(cell.pattern == name for cell in cells)]
    rows = [
        [
            size_text(size),
            *(" ".join(texts[size, layout, name] for name in patterns) for layout in LAYOUTS),
        ]
        for size in sorted({cell.size for cell in cells})
    ]
    noise = sorted(cell.noise for cell in cells)
    text = f"MTL / BTL {PLACES[place]}: {', '.join(patterns)}."
    if len(cells[0].ratios) > 2:
        text += (
            f" The standard error is {median(noise):.1%} for half of the ratios,"
            f" and at most {noise[len(noise) * 9 // 10]:.1%} for nine in ten."
        )
    return f"{text}\n\n" + markdown([["size", *LAYOUTS], *rows])


def render(results: Results) -> str:
    cells = cells_of(results)
    if not cells:
        return ""
    text = "".join(
        place_table(place, here)
        for place in PLACES
        if (here := [cell for cell in cells if cell.place == place])
    )
    missed = [cell for cell in cells if cell.slowness > 1 + NOISE]
    rows = [
        [
            f"{cell.place}, {cell.layout}, {size_text(cell.size)}, {cell.pattern}",
            cell.text,
            f"{cell.noise:.1%}",
            f"{sum(each > 1 + NOISE for each in cell.ratios)} of {len(cell.ratios)}",
        ]
        for cell in sorted(missed, key=lambda cell: -cell.slowness)
    ]
    text += f"In {len(missed)} of {len(cells)} cases the MTL takes over {NOISE:.0%} longer.\n\n"
    return text + markdown([["case", "MTL / BTL", "standard error", "rounds that miss"], *rows])


def targets(results: Results) -> list[Target]:
    cells = cells_of(results)
    return [
        Target(
            "mtl",
            f"worst time / BTL {title}",
            max((cell.slowness for cell in cells if cell.place == place), default=None),
            1 + NOISE,
        )
        for place, title in PLACES.items()
    ]
