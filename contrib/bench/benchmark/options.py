"""The command line, with the defaults that suit the device."""

import argparse
import math
import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from . import parity
from .jobs import MEASUREMENTS
from .launch import GUEST_DEVICES
from .results import OTHER_OSC
from .transports import NAMES

SOURCE = Path(__file__).resolve().parents[3]
DEVICE_TITLES = {
    "softhca": "softhca",
    "connectx": "softhca's ConnectX model, with the driver counted",
    "adapter": "this machine's adapter",
    "rxe": "Soft-RoCE in a QEMU guest",
    "siw": "soft iWARP in a QEMU guest",
}
# The other peers do not run on these devices.
GUEST_PEERS = {"rxe": ["conda-ucx"], "siw": ["libfabric"]}
COUNTS = ["instructions", "window-instructions"]
GUEST_MEASUREMENTS = ["latency", "bandwidth", "rate", "one-sided"]


@dataclass(frozen=True)
class Options:
    device: str
    transports: list[str]
    measurements: list[str]
    build: Path | None
    prefix: Path | None
    out: Path
    rounds: int
    seconds: float
    sizes: str | None
    timeout: float
    mca: dict[str, str]
    profile: bool


def list_of(choices: Sequence[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        words = text.lower().replace(",", " ").split()
        for word in words or [""]:
            if word not in choices:
                raise argparse.ArgumentTypeError(f"'{word}' is not one of {', '.join(choices)}")
        return words

    return parse


def positive(text: str) -> float:
    if not 0 < (value := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return value


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="contrib/bench/run",
        description="Runs our BTL and MTL beside their peers on one device, and compares them.",
    )
    add = parser.add_argument
    add(
        "-d",
        "--device",
        type=str.lower,
        choices=DEVICE_TITLES,
        help="rxe and siw boot a guest, and connectx only counts instructions (default: an adapter "
        "if there is one, otherwise softhca)",
    )
    add(
        "-t",
        "--transports",
        type=list_of(NAMES),
        action="extend",
        metavar="LIST",
        help=f"of {', '.join(NAMES)} (default: those that run on the device)",
    )
    add(
        "-m",
        "--measure",
        type=list_of((*MEASUREMENTS, "parity")),
        action="extend",
        metavar="LIST",
        help=f"of {', '.join(MEASUREMENTS)}, or parity for all parity-* (default: all; in a guest "
        f"{', '.join(GUEST_MEASUREMENTS)})",
    )
    add("--hardware", action="store_true", help="refuse to fall back on softhca")
    add("--build", type=Path, help="build in this configured folder (default: build/bench/tree)")
    add("--prefix", type=Path, help="measure this installation, and build nothing")
    add("-o", "--out", type=Path, help="folder for the results (default: build/bench/DEVICE)")
    add("--rounds", type=positive, help="times to repeat each timed job (5; 3 in a guest)")
    add("--seconds", type=positive, help="time for each figure in a round (0.04; 0.2 in a guest)")
    add("--sizes", metavar="LIST", help="such as 8,64k,1M (the powers of two from 8 to 4M)")
    add("--timeout", type=positive, help="seconds until a short job has hung (40; 400 in a guest)")
    add(
        "--mca",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "VALUE"),
        help="a parameter for our transports only",
    )
    add("--profile", action="store_true", help="also print the instructions by function")
    return parser


def parse_options() -> Options:
    parser = make_parser()
    given = parser.parse_args()
    has_adapter = any(Path("/sys/class/infiniband").glob("*"))
    device = given.device or os.environ.get("GUEST_DEVICE")
    device = device or ("adapter" if has_adapter or given.hardware else "softhca")
    if device == "adapter" and not has_adapter:
        parser.error("this machine has no adapter in /sys/class/infiniband; try --device softhca")
    prefix = given.prefix and given.prefix.expanduser().resolve()
    if prefix and not (prefix / "bin/openib_perftest").exists():
        parser.error(f"{prefix} has no bin/openib_perftest; give the prefix of `make install`")
    build = given.build and given.build.expanduser().resolve()
    if build and not (build / "config.status").exists():
        parser.error(f"{build} is not a folder in which configure has run")

    guest = device in GUEST_DEVICES
    transports = ["btl", "mtl", *GUEST_PEERS.get(device, ["stock", "ucx", "conda-ucx", *OTHER_OSC])]
    if not shutil.which("micromamba"):
        if "conda-ucx" in (given.transports or []):
            parser.error("conda-ucx needs micromamba on the PATH")
        transports = [name for name in transports if name != "conda-ucx"]
    measurements = given.measure or (GUEST_MEASUREMENTS if guest else MEASUREMENTS)
    if "parity" in measurements:
        measurements = [*measurements, *parity.MEASUREMENTS]
    if device == "connectx":
        measurements = given.measure or COUNTS
        if not set(measurements) <= set(COUNTS):
            parser.error("times on the ConnectX model mean nothing; it only counts instructions")
    return Options(
        device=device,
        transports=[name for name in NAMES if name in (given.transports or transports)],
        measurements=[*measurements, *(["instructions"] if given.profile else [])],
        build=build,
        prefix=prefix,
        out=(given.out or SOURCE / "build/bench" / device).expanduser().resolve(),
        rounds=math.ceil(given.rounds or (3 if guest else 5)),
        seconds=given.seconds or (0.2 if guest else 0.04),
        sizes=given.sizes,
        timeout=given.timeout or (400 if guest else 40),
        mca=dict(given.mca),
        profile=given.profile,
    )
