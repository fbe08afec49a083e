"""The cases in which instructions are counted, and their figures."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from . import callgrind
from .launch import PRELOADS, Rig
from .results import OURS, Figures, RunFailed
from .transports import Transport

SIZES = (8, 64, 256, 1024, 2048)
WINDOW = 64
IN_ORDER = "version = 1\n[device soft0]\nin_order = yes\n"
# With more, the count is mostly of waiting, and depends on the machine's speed.
MOST_STALLS_PER_WINDOW = 4


@dataclass(frozen=True)
class Case:
    name: str
    quantities: dict[str, str]  # by openib_perftest's name for the part
    arguments: tuple[str, ...] = ()
    mca: dict[str, str] = field(default_factory=dict)
    profile: str | None = None  # of softhca


def cases_for(transport: Transport, device: str, sizes: str | None) -> Iterator[Case]:
    """With `sizes`, the user has asked for little, and gets only the plain case at 8 bytes."""
    plain = {
        "counted-blocking": "instructions",
        "counted-wildcard": "wildcard-instructions",
        "counted-persistent": "persistent-instructions",
        "counted-stream": "stream-instructions",
    }
    all_sizes = ("--sizes", ",".join(map(str, SIZES)))
    yield Case("instructions", plain, () if sizes else all_sizes)
    if sizes:
        return
    threads = {
        "counted-blocking": "thread-instructions",
        "counted-stream": "thread-stream-instructions",
    }
    yield Case("thread-instructions", threads, ("--thread-multiple",))
    if transport.name in (*OURS, "stock"):
        no_ring = {"counted-blocking": "no-ring-instructions"}
        yield Case("no-ring-instructions", no_ring, mca={"btl_openib_use_eager_rdma": "0"})
    if transport.name in OURS:
        datagrams = {"counted-blocking": "datagram-instructions"}
        mca = {"btl_openib_use_datagrams": "1", "btl_openib_promotion_threshold": "1000000000"}
        yield Case("datagram-instructions", datagrams, mca=mca)
    if transport.name in OURS and device in PRELOADS:
        in_order = {"counted-blocking": "in-order-instructions"}
        yield Case("in-order-instructions", in_order, all_sizes, profile=IN_ORDER)


def profile_paths(rig: Rig, transport: str) -> list[Path]:
    return sorted(rig.logs.parent.glob(f"profile.{transport}.*.txt"))


def count(rig: Rig, transport: Transport, case: Case) -> Figures:
    output = rig.logs / f"callgrind.{transport.name}.{case.name}"
    for stale in rig.logs.glob(f"{output.name}.*"):
        stale.unlink()
    if case.profile:
        rig = rig.with_profile(case.name, case.profile)
    parts = rig.perftest(
        replace(transport, mca={**transport.mca, **case.mca}),
        case.name,
        ["-t", "counted", *case.arguments],
        wrapper=callgrind.wrapper(output),
        weight=10,
    )
    stalls = parts.pop(("counted-stalls", 8)) * WINDOW / parts["counted-stream", 8]
    figures: Figures = {}
    text = ""
    for number, ((part, size), messages) in enumerate(parts.items(), 1):
        if part not in case.quantities:
            continue
        profile = callgrind.Profile(counts_driver=rig.device == "connectx")
        for rank in (0, 1):
            path = Path(f"{output}.{rank}.{number}")
            if not path.exists():
                raise RunFailed(f"callgrind found no symbols in {transport.perftest}")
            profile.read(path)
        quantity = case.quantities[part]
        text += profile.describe(f"{transport.name}, {quantity}, {size} B", messages)
        if part == "counted-stream" and stalls:
            text += f"That includes idle polls: {stalls:.2f} stalls per window.\n\n"
        if part != "counted-stream" or stalls <= MOST_STALLS_PER_WINDOW:
            figures[quantity, size] = profile.total() / messages
    (rig.logs.parent / f"profile.{transport.name}.{case.name}.txt").write_text(text)
    return figures
