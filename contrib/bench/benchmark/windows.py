"""The one-sided jobs that need more than a run of openib_perftest."""

from dataclasses import replace
from pathlib import Path

from . import callgrind
from .launch import Rig
from .results import Figures, RunFailed
from .transports import Transport

TIMED = (
    "locked-put",
    "strided-accumulate",
    "put-bandwidth",
    "get-bandwidth",
    "computing-target",
    "computing-adapter",
)
OPERATIONS = ("put", "get", "fetch-and-op")
COUNTED = tuple(f"{name}-{who}" for name in OPERATIONS for who in ("origin", "both"))
# The parts in which a flush waits one more round.
LATE_PARTS = {"put": 5, "get": 6}
YIELD_OFTEN = {"mpi_yield_when_idle": "1", "opal_common_ucx_progress_iterations": "4"}
ROUND_TRIPS = ("locked-put-trips", "fetch-and-op-trips")
# Long enough for the software's time to vanish beside it.
SLOW_LINK = "version = 1\n[device soft0]\n[port 1]\nlatency_us = 1000\n"


def profile_path(rig: Rig, transport: str) -> Path:
    return rig.logs.parent / f"window-profile.{transport}.txt"


def count_instructions(rig: Rig, transport: Transport) -> Figures:
    """The target's share is what its MPI calls cost beyond those that find nothing to do."""
    counts_driver = rig.device == "connectx"
    output = rig.logs / f"window-callgrind.{transport.name}"
    for stale in rig.logs.glob(f"{output.name}.*"):
        stale.unlink()
    work = rig.perftest(
        replace(transport, mca={**transport.mca, **YIELD_OFTEN}),
        "window-instructions",
        ["-t", "counted-window"],
        wrapper=[*callgrind.wrapper(output), "--toggle-collect=uncounted_calls"],
        weight=3,
    )

    def read(rank: int, part: int) -> callgrind.Profile:
        path = Path(f"{output}.{rank}.{part}")
        if not path.exists():
            raise RunFailed(f"callgrind found no symbols in {transport.perftest}")
        profile = callgrind.Profile(counts_driver)
        profile.read(path)
        return profile

    def waiting(part: int, late_part: int) -> float:
        """The ConnectX model answers only when the origin yields. Without the idle rounds before
        that, the count is of a flush that finds its answer at the first poll."""
        rounds, late_rounds = work["counted-yields", part], work["counted-yields", late_part]
        if late_rounds - rounds < count / 2:
            return 0
        return (
            rounds * (read(0, late_part).total() - read(0, part).total()) / (late_rounds - rounds)
        )

    count = work["counted-operations", 8]
    idle_turn = read(1, 1).total() / work["counted-turns", 1]
    figures: Figures = {}
    text = ""
    for part, name in enumerate(OPERATIONS, start=2):
        if counts_driver and name not in LATE_PARTS:
            continue
        idle = waiting(part, LATE_PARTS[name]) if counts_driver else 0
        origin, target = read(0, part), read(1, part)
        served = max(0, target.total() - idle_turn * work["counted-turns", part])
        figures[f"{name}-origin", 8] = (origin.total() - idle) / count
        figures[f"{name}-both", 8] = (origin.total() - idle + served) / count
        text += origin.describe(f"{transport.name}, {name} and flush", count)
        if idle:
            text += f"That includes {idle / count:.0f} of waiting, which the figures leave out.\n\n"
        text += target.describe(f"{transport.name}, the target of a {name}", count)
    profile_path(rig, transport.name).write_text(text)
    return figures


def count_round_trips(rig: Rig, transport: Transport) -> Figures:
    """Times on a slow link of softhca, in units of a message and its answer."""
    slow = rig.with_profile("slow-link", SLOW_LINK)
    arguments = ["-t", "latency,one-sided,locked-put", "-s", "8", "--seconds", "0.2"]
    times = slow.perftest(transport, "round-trips", arguments)
    return {
        (name, 8): times[name.removesuffix("-trips"), 8] / (2 * times["latency", 8])
        for name in ROUND_TRIPS
    }
