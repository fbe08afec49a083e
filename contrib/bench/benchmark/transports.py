"""How to start an MPI job over each transport."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from .results import FLOOR, OTHER_OSC, OURS

TITLES = {
    "btl": "our BTL",
    "mtl": "our MTL",
    "stock": "stock openib",
    "ucx": "Debian UCX",
    "conda-ucx": "conda UCX",
    "libfabric": "libfabric",
    "osc-pt2pt": "osc/pt2pt",
    FLOOR: "floor",
}
NAMES = tuple(name for name in TITLES if name != FLOOR)

UCX_MCA = {
    "pml": "ucx",
    "osc": "ucx",
    "btl": "self",
    "pml_ucx_tls": "any",
    "pml_ucx_devices": "any",
}
UCX_ENV = {"UCX_TLS": "rc_verbs,ud_verbs,self"}
PEER_MCA = {
    "stock": {
        "pml": "ob1",
        "osc": "rdma",
        "btl": "openib,self",
        "btl_openib_allow_ib": "1",
        # By default it pauses for 61 ms whenever its receives run out, which would flatter us.
        "btl_openib_ib_min_rnr_timer": "1",
    },
    "ucx": UCX_MCA,
    # On rc_verbs, MPI_Fetch_and_op fails as it releases osc/ucx's lock; this way it takes none.
    "conda-ucx": {**UCX_MCA, "coll": "^ucc", "osc_ucx_acc_single_intrinsic": "1"},
    "libfabric": {
        "pml": "cm",
        "mtl": "ofi",
        "osc": "pt2pt",
        "btl": "self",
        "mtl_ofi_provider_include": "verbs;ofi_rxm",
    },
}
PEER_ENV: dict[str, dict[str, str]] = {
    "stock": {},
    "ucx": UCX_ENV,
    "conda-ucx": UCX_ENV,
    # Its default queues do not fit the kernel's software devices.
    "libfabric": {
        "FI_OFI_RXM_TX_SIZE": "128",
        "FI_OFI_RXM_RX_SIZE": "128",
        "FI_UNIVERSE_SIZE": "4",
    },
}


@dataclass(frozen=True)
class Transport:
    name: str
    launcher: tuple[str, ...]
    perftest: Path
    mca: dict[str, str]
    env: dict[str, str] = field(default_factory=dict)

    def with_shared_memory(self) -> "Transport":
        return replace(self, mca={**self.mca, "btl": "openib,vader,self"})

    def on_connectx(self) -> "Transport":
        direct = {"UCX_TLS": "rc_mlx5,ud_mlx5,self", "UCX_IB_MLX5_DEVX": "no"}
        return replace(self, env={**self.env, **direct}) if "UCX_TLS" in self.env else self


@dataclass(frozen=True)
class Conda:
    env: Path
    perftest: Path


def is_installed(name: str, prefix: Path) -> bool:
    """Without this check, a missing BTL would have the stock one measured in its name."""
    return name not in OURS or (prefix / f"lib/openib/mca_{name}_openib.so").exists()


def make_transport(name: str, prefix: Path, conda: Conda | None, mca: dict[str, str]) -> Transport:
    """`mca` holds the user's parameters, which only our transports get."""
    perftest = prefix / "bin/openib_perftest"
    if name in OURS:
        launcher = (str(prefix / "bin/openib_run"), f"--{name}")
        return Transport(name, launcher, perftest, {"btl": "openib,self", **mca})
    if name in OTHER_OSC:
        other = {"osc": name.removeprefix("osc-")}
        return replace(make_transport("btl", prefix, conda, other), name=name)
    mpirun = "mpirun"
    if name == "conda-ucx" and conda:
        mpirun, perftest = str(conda.env / "bin/mpirun"), conda.perftest
    return Transport(name, (mpirun,), perftest, PEER_MCA[name], PEER_ENV[name])


def shared_memory(prefix: Path) -> Transport:
    mca = {"pml": "ob1", "btl": "vader,self"}
    return Transport(FLOOR, ("mpirun",), prefix / "bin/openib_perftest", mca)
