"""The project's performance targets, and whether a run meets them."""

from collections.abc import Sequence
from dataclasses import dataclass

from .instructions import SIZES
from .large import HIDDEN_BYTES, LARGE_BYTES
from .results import FLOOR, MORE_IS_BETTER, OURS, PEERS, Key, Results, ratio, size_text

NOISE = 0.05  # "level" allows this much
UCX = ("ucx", "conda-ucx")
PLAIN, STREAM = ("instructions", 8), ("stream-instructions", 8)
THREADS, NO_RING = ("thread-instructions", 8), ("no-ring-instructions", 8)
SIZED = {f"at {size_text(size)}": ("instructions", size) for size in SIZES}


@dataclass(frozen=True)
class Target:
    transport: str
    text: str
    value: float | None  # None when a figure that it needs is missing
    limit: float
    at_least: bool = False

    @property
    def verdict(self) -> str:
        if self.value is None:
            return "not measured"
        met = self.value >= self.limit if self.at_least else self.value <= self.limit
        return "met" if met else "MISSED"


@dataclass(frozen=True)
class Judge:
    results: Results
    transport: str

    def absolute(self, text: str, key: Key, limit: float) -> Target:
        value = self.results.median(self.transport, key)
        return Target(self.transport, text, value, limit, key[0] in MORE_IS_BETTER)

    def relative(self, text: str, key: Key, references: Sequence[float], limit: float) -> Target:
        value = ratio(self.results.rounds(self.transport, key), references)
        return Target(self.transport, text, value, limit)

    def against(self, text: str, key: Key, rivals: Sequence[str], limit: float) -> Target:
        value = self.results.against(self.transport, key, rivals)
        return Target(self.transport, text, value, limit, key[0] in MORE_IS_BETTER)

    def level(self, text: str, key: Key, rivals: Sequence[str]) -> Target:
        return self.against(text, key, rivals, 1 - NOISE if key[0] in MORE_IS_BETTER else 1 + NOISE)

    def level_with_best(self, text: str, key: Key) -> Target:
        return self.level(f"{text} / best peer", key, PEERS)

    def level_with_stock(self, text: str, key: Key) -> Target:
        return self.level(f"{text} / stock", key, ["stock"])

    def worst_size(self, quantity: str) -> Target:
        targets = [
            self.level_with_best(f"worst {quantity} ({size_text(size)})", (quantity, size))
            for size in self.results.parameters(quantity) or [8]
        ]
        sign = -1 if quantity in MORE_IS_BETTER else 1
        return max(targets, key=lambda target: sign * (target.value or 0))


def btl_targets(results: Results) -> list[Target]:
    judge = Judge(results, "btl")
    puts, gets = (results.rounds("stock", (name, 8)) for name in ("put", "get"))
    both = [put + get for put, get in zip(puts, gets, strict=True)]
    return [
        judge.level_with_best("8-byte latency", ("latency", 8)),
        judge.level_with_best("message rate", ("rate", 8)),
        judge.level_with_best("bandwidth at 64 KiB", ("bandwidth", 64 << 10)),
        judge.level_with_best("bandwidth at 1 MiB", ("bandwidth", 1 << 20)),
        # Our put is followed by a read that proves it visible; the stock one is not.
        judge.relative("put / stock put plus get", ("put", 8), both, 1 + NOISE),
        judge.level_with_stock("get", ("get", 8)),
        judge.level_with_stock("fetch-and-op", ("fetch-and-op", 8)),
        judge.level_with_stock("2-thread rate", ("thread-rate", 2)),
        judge.absolute("MiB added at 16 ranks", ("memory", 16), 12),
    ]


def mtl_targets(results: Results) -> list[Target]:
    judge = Judge(results, "mtl")
    shallow, deep = ("matching", 4096), ("matching", 40960)
    return [
        judge.against("8-byte latency / raw write", ("latency", 8), [FLOOR], 1.1),
        judge.worst_size("latency"),
        judge.worst_size("bandwidth"),
        judge.level_with_best("message rate", ("rate", 8)),
        judge.against("matching at 4,096 / best peer", shallow, PEERS, 0.25),
        judge.relative("matching at 40,960 / 4,096", deep, results.rounds("mtl", shallow), 1.25),
        judge.against("on-host latency / ob1", ("on-host", 8), [FLOOR], 1.2),
        judge.absolute("MiB added at 16 ranks", ("memory", 16), 8),
    ]


def window_targets(results: Results) -> list[Target]:
    judge = Judge(results, "btl")
    return [
        judge.absolute("round trips to lock, put and unlock", ("locked-put-trips", 8), 1.25),
        judge.absolute("round trips to fetch-and-op and flush", ("fetch-and-op-trips", 8), 1.25),
        *(
            judge.against(f"instructions per {name} / best peer", (f"{name}-both", 8), PEERS, 1)
            for name in ("put", "get", "fetch-and-op")
        ),
        judge.against("5,000-block accumulate / best peer", ("strided-accumulate", 5000), PEERS, 1),
        judge.level_with_best("1 MiB puts", ("put-bandwidth", 1 << 20)),
        judge.level_with_best("1 MiB gets", ("get-bandwidth", 1 << 20)),
    ]


def instruction_targets(results: Results, *, counts_driver: bool) -> list[Target]:
    btl, mtl = Judge(results, "btl"), Judge(results, "mtl")
    cases = {**SIZED, "with threads": THREADS}
    headline = "instructions per send and receive"
    # UCX has no rings, so its plain case stands against ours without one.
    counted = [results.rounds(name, PLAIN) for name in UCX]
    ucx: list[float] = min((rounds for rounds in counted if rounds), default=[])
    targets = [
        btl.against(f"instructions {case} / stock", key, ["stock"], 1)
        for case, key in {**cases, "with no ring": NO_RING}.items()
    ] + [
        mtl.against(f"instructions {case} / UCX", key, UCX, 0.8)
        for case, key in {**cases, "in a stream": STREAM}.items()
    ]
    if counts_driver:
        return [
            *targets,
            mtl.relative("instructions with no ring / UCX", NO_RING, ucx, 0.8),
            mtl.absolute(headline, PLAIN, 582),
            mtl.absolute("instructions with no ring", NO_RING, 850),
            mtl.absolute("instructions as datagrams", ("datagram-instructions", 8), 1100),
            *(
                judge.against(
                    f"instructions per {name} and flush / UCX", (f"{name}-both", 8), UCX, 0.7
                )
                for judge in (mtl, btl)
                for name in ("put", "get")
            ),
        ]
    return [
        btl.absolute(headline, PLAIN, 1250),
        *targets,
        mtl.absolute(headline, PLAIN, 490),
        mtl.absolute("instructions with threads", THREADS, 620),
        mtl.absolute("instructions with no ring", NO_RING, 800),
    ]


def large_targets(results: Results) -> list[Target]:
    targets = [Judge(results, "mtl").absolute("32 MiB hidden", ("overlap", HIDDEN_BYTES), 0.9)]
    for name in OURS:
        targets += [
            Judge(results, name).absolute(text, (quantity, LARGE_BYTES), limit)
            for text, quantity, limit in (
                ("port filled, if a queue pair gets half", "fill", 0.9),
                ("staged / the slower link", "staged-slow-link", 0.85),
                ("staged / the slower GPU", "staged-slow-gpu", 0.85),
                ("host copies by GPUDirect", "direct-copies", 0),
            )
        ]
    return targets


def judge_all(results: Results, *, counts_driver: bool) -> list[Target]:
    counts = instruction_targets(results, counts_driver=counts_driver)
    if counts_driver:
        return counts
    kinds = (btl_targets, window_targets, mtl_targets, large_targets)
    return counts + [target for kind in kinds for target in kind(results)]
