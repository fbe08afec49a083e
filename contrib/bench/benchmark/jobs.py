"""The jobs that make up a run. Each can fail without taking another's figures with it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from . import instructions, large, parity, registration, windows
from .launch import Rig
from .raw_write import measure_raw_write
from .results import FLOOR, OTHER_OSC, OURS, Figures, Turns
from .transports import Transport, shared_memory

MEASUREMENTS = (
    "instructions",
    "latency",
    "bandwidth",
    "rate",
    "matching",
    "one-sided",
    "windows",
    "window-instructions",
    "large",
    "registration",
    "thread-rate",
    "on-host",
    *parity.MEASUREMENTS,
    "memory",
    "peer-memory",
)
MEMORY_RANKS = 16
PEER_MEMORY_RANKS = 128
PROJECTED_RANKS = 100_000


@dataclass(frozen=True)
class Job:
    name: str
    transport: str
    quantities: tuple[str, ...]
    run: Callable[[], Turns]
    most_rounds: int | None = None  # for figures that hardly vary, or take long


def measure_memory(rig: Rig, transport: Transport, ranks: int) -> Figures:
    weight = 1 + ranks / 32
    return rig.perftest(transport, f"memory-{ranks}", ["-t", "memory"], ranks=ranks, weight=weight)


def measure_peer_memory(rig: Rig, transport: Transport) -> Figures:
    small = measure_memory(rig, transport, MEMORY_RANKS)["memory", MEMORY_RANKS]
    figures = measure_memory(rig, transport, PEER_MEMORY_RANKS)
    per_peer = (figures["memory", PEER_MEMORY_RANKS] - small) / (PEER_MEMORY_RANKS - MEMORY_RANKS)
    figures["peer-memory", PEER_MEMORY_RANKS] = per_peer * 1024
    figures["memory", PROJECTED_RANKS] = small + per_peer * (PROJECTED_RANKS - MEMORY_RANKS)
    return figures


def measure_on_host(rig: Rig, transport: Transport, seconds: float) -> Turns:
    arguments = ["-t", "latency", "-s", "8", "--seconds", str(seconds)]
    figures = yield from rig.timed_perftest(transport, "on-host", arguments, 1, 1 + 2 * seconds)
    return {("on-host", 8): figures["latency", 8]}


def in_one_turn(measure: Callable[[], Figures]) -> Callable[[], Turns]:
    def run() -> Turns:
        yield  # until the rivals have started, and are at their first batch
        return measure()

    return run


@dataclass(frozen=True)
class Plan:
    rig: Rig
    measurements: Sequence[str]
    seconds: float
    sizes: str | None
    layouts: Path | None  # the program of the parity jobs, if there are any

    def timed(self, transport: Transport, name: str, tests: Sequence[str], *more: str) -> Turns:
        arguments = ["-t", ",".join(tests), "--seconds", str(self.seconds), *more]
        if self.sizes:
            arguments += ["--sizes", self.sizes]
        threads = 2 if "thread-rate" in tests else 1
        weight = 1 + 2 * self.seconds
        return self.rig.timed_perftest(transport, name, arguments, threads, weight)

    def window_jobs(self, transport: Transport) -> Iterator[Job]:
        rig, name, wanted = self.rig, transport.name, self.measurements
        run: Callable[[], Turns]
        if "one-sided" in wanted:
            run = partial(self.timed, transport, "one-sided", ["one-sided"])
            yield Job("one-sided", name, windows.OPERATIONS, run)
        if "windows" in wanted:
            run = partial(self.timed, transport, "windows", ["locked-put", "windows"])
            yield Job("windows", name, windows.TIMED, run)
        if "windows" in wanted and rig.device == "softhca":
            run = in_one_turn(partial(windows.count_round_trips, rig, transport))
            yield Job("round-trips", name, windows.ROUND_TRIPS, run, 1)
        if "window-instructions" in wanted:
            run = in_one_turn(partial(windows.count_instructions, rig, transport))
            yield Job("window-instructions", name, windows.COUNTED, run, 1)

    def large_jobs(self, transport: Transport) -> Iterator[Job]:
        rig, name = self.rig, transport.name
        for job, measure in (("overlap", large.measure_overlap), ("fill", large.measure_fill)):
            yield Job(job, name, (job,), in_one_turn(partial(measure, rig, transport)), 3)
        if name in OURS and large.has_pretend_gpu(rig):
            run = in_one_turn(partial(large.measure_gpu, rig, transport))
            yield Job("gpu", name, large.GPU_QUANTITIES, run, 3)

    def parity_jobs(self, transport: Transport, program: Path) -> Iterator[Job]:
        for job, place in parity.MEASUREMENTS.items():
            if job in self.measurements and (place != "slow-link" or self.rig.device == "softhca"):
                how = (program, place, self.seconds, self.sizes)
                run = partial(parity.measure, self.rig, transport, *how)
                yield Job(job, transport.name, (job,), run)

    def jobs_of(self, transport: Transport) -> Iterator[Job]:
        rig, name, wanted = self.rig, transport.name, self.measurements
        run: Callable[[], Turns]
        yield from self.window_jobs(transport)
        if name in OTHER_OSC:
            return
        if "large" in wanted and rig.device == "softhca":
            yield from self.large_jobs(transport)
        if "registration" in wanted and rig.device == "softhca" and name in OURS:
            run = in_one_turn(partial(registration.measure, rig, transport))
            yield Job("registration", name, registration.QUANTITIES, run, 3)
        if sweep := tuple(test for test in ("latency", "bandwidth", "rate") if test in wanted):
            yield Job("sweep", name, sweep, partial(self.timed, transport, "sweep", sweep))
        if "matching" in wanted:
            # ob1 walks a list, which takes the better part of a minute at the greater depth.
            depths = "4096" if name in ("btl", "stock") else "4096,40960"
            run = partial(self.timed, transport, "matching", ["matching"], "--depths", depths)
            yield Job("matching", name, ("matching",), run)
        if (test := "thread-rate") in wanted:
            yield Job(test, name, (test,), partial(self.timed, transport, test, [test]))
        if "on-host" in wanted and name == "mtl":
            run = partial(measure_on_host, rig, transport.with_shared_memory(), self.seconds)
            yield Job("on-host", name, ("on-host",), run)
        if self.layouts and name in OURS:
            yield from self.parity_jobs(transport, self.layouts)
        if "instructions" in wanted:
            for case in instructions.cases_for(transport, rig.device, self.sizes):
                run = in_one_turn(partial(instructions.count, rig, transport, case))
                yield Job(case.name, name, tuple(case.quantities.values()), run, 1)
        if "memory" in wanted:
            run = in_one_turn(partial(measure_memory, rig, transport, MEMORY_RANKS))
            yield Job("memory", name, ("memory",), run, 1)
        if "peer-memory" in wanted and name in OURS:
            run = in_one_turn(partial(measure_peer_memory, rig, transport))
            yield Job("peer-memory", name, ("peer-memory",), run, 1)

    def floor_jobs(self, transports: Sequence[Transport]) -> Iterator[Job]:
        if "latency" in self.measurements:
            run = in_one_turn(lambda: {("latency", 8): measure_raw_write(self.rig)})
            yield Job("sweep", FLOOR, ("latency",), run)
        if "on-host" in self.measurements and any(each.name == "mtl" for each in transports):
            run = partial(measure_on_host, self.rig, shared_memory(self.rig.prefix), self.seconds)
            yield Job("on-host", FLOOR, ("on-host",), run)

    def jobs(self, transports: Sequence[Transport]) -> list[list[Job]]:
        """In groups whose figures are compared with each other."""
        groups: dict[str, list[Job]] = {}
        for job in [
            *(job for each in transports for job in self.jobs_of(each)),
            *self.floor_jobs(transports),
        ]:
            groups.setdefault(job.name, []).append(job)
        return list(groups.values())
