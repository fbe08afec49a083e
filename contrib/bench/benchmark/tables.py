"""The results as Markdown tables, aligned for a terminal too."""

from collections.abc import Sequence

from . import registration
from .instructions import SIZES
from .results import FLOOR, OURS, PEERS, UNITS, Key, Results, size_text
from .targets import Target
from .transports import TITLES

HEADLINES: tuple[tuple[str, Key], ...] = (
    *(
        (f"instructions, MPI_Send + MPI_Recv of {size_text(size)}", ("instructions", size))
        for size in SIZES
    ),
    ("the same, 8 B under MPI_THREAD_MULTIPLE", ("thread-instructions", 8)),
    ("the same, 8 B with no ring", ("no-ring-instructions", 8)),
    ("the same, 8 B as datagrams", ("datagram-instructions", 8)),
    *(
        (f"the same, {size_text(size)} placed in order", ("in-order-instructions", size))
        for size in SIZES
    ),
    ("the same, 8 B from any source with any tag", ("wildcard-instructions", 8)),
    ("instructions, 8 B by persistent requests", ("persistent-instructions", 8)),
    ("instructions per message, window 64", ("stream-instructions", 8)),
    ("the same under MPI_THREAD_MULTIPLE", ("thread-stream-instructions", 8)),
    ("us, 8-byte latency (floor: raw RDMA write)", ("latency", 8)),
    ("8-byte messages per us, window 64", ("rate", 8)),
    ("8-byte messages per us, 2 threads", ("thread-rate", 2)),
    ("ns per message, 4,096 matched in reverse", ("matching", 4096)),
    ("ns per message, 40,960 matched in reverse", ("matching", 40960)),
    ("us, put and flush", ("put", 8)),
    ("us, get and flush", ("get", 8)),
    ("us, fetch-and-op and flush", ("fetch-and-op", 8)),
    ("us, lock, put and unlock", ("locked-put", 8)),
    ("round trips, lock, put and unlock", ("locked-put-trips", 8)),
    ("round trips, fetch-and-op and flush", ("fetch-and-op-trips", 8)),
    *(
        (f"instructions, {name} and flush, {title}", (f"{name}-{who}", 8))
        for who, title in (("origin", "origin"), ("both", "both ends"))
        for name in ("put", "get", "fetch-and-op")
    ),
    ("us, accumulate on 5,000 blocks", ("strided-accumulate", 5000)),
    ("MB/s, 1 MiB puts", ("put-bandwidth", 1 << 20)),
    ("MB/s, 1 MiB gets", ("get-bandwidth", 1 << 20)),
    ("us, fetch-and-op on a computing rank", ("computing-target", 8)),
    ("us, the same with the adapter's atomics", ("computing-adapter", 8)),
    ("share of 32 MiB hidden behind computation", ("overlap", 32 << 20)),
    ("share of a port, if a queue pair gets half", ("fill", 64 << 20)),
    ("share of the link, 64 MiB staged", ("staged-slow-link", 64 << 20)),
    ("share of the GPU's rate, 64 MiB staged", ("staged-slow-gpu", 64 << 20)),
    ("share of the link, 64 MiB by GPUDirect", ("direct", 64 << 20)),
    *(
        (f"time with no cache over that with, {size_text(size)} {how}", (quantity, size))
        for quantity, how in zip(registration.QUANTITIES, ("alone", "in a stream"), strict=True)
        for size in registration.SIZES
    ),
    ("us, on one host (floor: ob1, shared memory)", ("on-host", 8)),
    ("MiB of private memory added, 16 ranks", ("memory", 16)),
    ("MiB of private memory added, 128 ranks", ("memory", 128)),
    ("KiB per further peer, 16 to 128 ranks", ("peer-memory", 128)),
)


def number(value: float | None) -> str:
    if value is None:
        return ""
    return (
        f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}" if value < 0.1 else f"{value:.2f}"
    )


def markdown(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the heading. Columns with nothing under it are left out."""
    lines = [""] * (len(rows) + 1)
    for index, column in enumerate(zip(*rows, strict=True)):
        if not any(column[1:]):
            continue
        width = max(3, *map(len, column))
        cells = [cell.rjust(width) if index else cell.ljust(width) for cell in column]
        cells.insert(1, "-" * (width - 1) + (":" if index else "-"))
        lines = [f"{line}| {cell} " for line, cell in zip(lines, cells, strict=True)]
    return "".join(f"{line}|\n" for line in lines) + "\n" if len(rows) > 1 else ""


def heading(corner: str) -> list[str]:
    return [corner, *TITLES.values(), *(f"{name.upper()} / best peer" for name in OURS)]


def row(results: Results, label: str, key: Key) -> list[str]:
    def cell(transport: str) -> str:
        failed = "failed" if results.failed(transport, key[0]) else ""
        return number(results.median(transport, key)) or failed

    ratios = [number(results.against(name, key, PEERS)) for name in OURS]
    return [label, *map(cell, TITLES), *ratios]


def headline_table(results: Results) -> str:
    rows = [heading("")]
    for label, key in HEADLINES:
        rows.append(row(results, label, key))
        if key == ("latency", 8) and results.median(FLOOR, key):
            over_raw = [number(results.against(name, key, [FLOOR])) for name in TITLES]
            rows.append(["8-byte latency over raw RDMA write", *over_raw, *("" for _ in OURS)])
    return markdown([each for each in rows if any(each[1:])])


def size_table(results: Results, quantity: str) -> str:
    rows = [
        row(results, size_text(size), (quantity, size)) for size in results.parameters(quantity)
    ]
    floor = heading("").index(TITLES[FLOOR])
    table = [heading(f"{quantity}, {UNITS[quantity]}"), *rows]
    return markdown([each[:floor] + each[floor + 1 :] for each in table])


def target_table(targets: Sequence[Target]) -> str:
    rows = [
        [
            f"{target.transport.upper()}: {target.text}",
            "" if target.value is None else f"{target.value:,.{0 if target.limit > 100 else 3}f}",
            f"{'>=' if target.at_least else '<='} {target.limit:,g}",
            target.verdict,
        ]
        for target in targets
        if target.value is not None
    ]
    missing = len(targets) - len(rows)
    note = f"{missing} of {len(targets)} targets lack a figure in this run.\n\n" if missing else ""
    return markdown([["target", "measured", "limit", "verdict"], *rows]) + note


def render(results: Results, targets: Sequence[Target]) -> str:
    failures = "".join(
        f"- {TITLES[failure.transport]}, {failure.job}: {failure.reason}\n"
        for failure in results.failures
    )
    return (
        size_table(results, "latency")
        + size_table(results, "bandwidth")
        + headline_table(results)
        + target_table(targets)
        + (f"Failed:\n\n{failures}\n" if failures else "")
    )
