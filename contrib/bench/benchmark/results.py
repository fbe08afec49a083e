"""Every sample of a run, and why some are missing."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from statistics import median

# A quantity and its parameter: bytes, depth, threads or ranks.
Key = tuple[str, int]
Figures = dict[Key, float]
# A running job, which yields whenever its rivals may have the machine.
Turns = Generator[None, None, Figures]

OURS = ("btl", "mtl")
# Open MPI's one-sided components over our BTL.
OTHER_OSC = ("osc-pt2pt",)
PEERS = ("stock", "ucx", "conda-ucx", "libfabric", *OTHER_OSC)
# The column for what no MPI transport on the adapter can beat.
FLOOR = "floor"

SHARES = ("overlap", "fill", "staged-slow-link", "staged-slow-gpu", "direct")
UNITS = {
    "instructions": "instructions",
    "stream-instructions": "instructions",
    "wildcard-instructions": "instructions",
    "persistent-instructions": "instructions",
    "thread-instructions": "instructions",
    "thread-stream-instructions": "instructions",
    "no-ring-instructions": "instructions",
    "datagram-instructions": "instructions",
    "in-order-instructions": "instructions",
    "latency": "us",
    "bandwidth": "MB/s",
    "rate": "messages/us",
    "thread-rate": "messages/us",
    "matching": "ns/message",
    "put": "us",
    "get": "us",
    "fetch-and-op": "us",
    "locked-put": "us",
    "strided-accumulate": "us",
    "put-bandwidth": "MB/s",
    "get-bandwidth": "MB/s",
    "computing-target": "us",
    "computing-adapter": "us",
    "locked-put-trips": "round trips",
    "fetch-and-op-trips": "round trips",
    **{
        f"{name}-{who}": "instructions"
        for name in ("put", "get", "fetch-and-op")
        for who in ("origin", "both")
    },
    **dict.fromkeys(SHARES, "share"),
    "uncached-message": "ratio",
    "uncached-stream": "ratio",
    "direct-copies": "copies",
    "on-host": "us",
    "memory": "MiB",
    "peer-memory": "KiB",
}
MORE_IS_BETTER = ("bandwidth", "rate", "thread-rate", "put-bandwidth", "get-bandwidth", *SHARES)


class RunFailed(Exception):
    """A job gave no figures. The text says why."""


@dataclass(frozen=True)
class Failure:
    transport: str
    job: str
    quantities: tuple[str, ...]
    reason: str


@dataclass
class Results:
    samples: dict[Key, dict[str, list[float]]] = field(default_factory=dict)
    failures: list[Failure] = field(default_factory=list)

    def add(self, transport: str, figures: Figures) -> None:
        for key, value in figures.items():
            self.samples.setdefault(key, {}).setdefault(transport, []).append(value)

    def median(self, transport: str, key: Key) -> float | None:
        values = self.rounds(transport, key)
        return median(values) if values else None

    def parameters(self, quantity: str) -> list[int]:
        return sorted(parameter for name, parameter in self.samples if name == quantity)

    def rounds(self, transport: str, key: Key) -> list[float]:
        return self.samples.get(key, {}).get(transport, [])

    def against(self, transport: str, key: Key, rivals: Sequence[str]) -> float | None:
        """The ratio to the rival that does best against this transport."""
        own = self.rounds(transport, key)
        ratios = [value for name in rivals if (value := ratio(own, self.rounds(name, key)))]
        return (min if key[0] in MORE_IS_BETTER else max)(ratios, default=None)

    def failed(self, transport: str, quantity: str) -> bool:
        return any(f.transport == transport and quantity in f.quantities for f in self.failures)

    def as_json(self) -> list[dict[str, object]]:
        return [
            {
                "name": name,
                "parameter": parameter,
                "unit": "us" if name.startswith("parity/") else UNITS[name],
                "transport": transport,
                "median": median(values),
                "samples": values,
            }
            for (name, parameter), columns in sorted(self.samples.items())
            for transport, values in columns.items()
        ]


def ratio(values: Sequence[float], references: Sequence[float]) -> float | None:
    """The median of each round's ratio, which the machine's speed in that round cancels out of."""
    ratios = [value / other for value, other in zip(values, references, strict=False) if other]
    return median(ratios) if ratios else None


def size_text(size: int) -> str:
    for unit, shift in (("MiB", 20), ("KiB", 10)):
        if size % (1 << shift) == 0:
            return f"{size >> shift} {unit}"
    return f"{size} B"
