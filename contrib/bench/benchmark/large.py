"""Large messages on softhca profiles that pace the link, so that the processor is not the limit."""

from dataclasses import replace

from .launch import Rig
from .results import Figures
from .transports import Transport

MIB = 1 << 20
HIDDEN_BYTES = 32 * MIB
LARGE_BYTES = 64 * MIB
# In MiB a second, and low enough for two cores to make every copy.
SLOWER, FASTER = 200, 300
NDR = "speed = 128"
GPU_QUANTITIES = ("staged-slow-link", "staged-slow-gpu", "direct", "direct-copies")


def has_pretend_gpu(rig: Rig) -> bool:
    return (rig.prefix / "lib/openib/softgpu/mca_accelerator_soft.so").exists()


def paced(rig: Rig, link: int, device: str = "", port: str = "", gpu: int = 0) -> Rig:
    profile = rig.logs / "paced.ini"
    profile.write_text(
        f"version = 1\n[device soft0]\n{device}\n[port 1]\nbytes_per_second = {link}M\n{port}\n"
    )
    env = {"SOFTHCA_PROFILE": str(profile), "SOFTGPU_BYTES_PER_SECOND": f"{gpu}M"}
    return replace(rig, device_env={**rig.device_env, **env})


def run(rig: Rig, transport: Transport, job: str, test: str, size: int) -> Figures:
    return rig.perftest(transport, job, ["-t", test, "-s", str(size)], weight=2)


def share_of(rate: int, megabytes: float) -> float:
    return megabytes * 1e6 / (rate * MIB)


def measure_overlap(rig: Rig, transport: Transport) -> Figures:
    return run(paced(rig, SLOWER), transport, "overlap", "overlap", HIDDEN_BYTES)


def measure_fill(rig: Rig, transport: Transport) -> Figures:
    """Of an NDR port, whose queue pairs each get half its rate."""
    halved = paced(rig, SLOWER, port=f"{NDR}\nbytes_per_second_per_qp = {SLOWER // 2}M")
    figures = run(halved, transport, "fill", "bandwidth", LARGE_BYTES)
    return {("fill", LARGE_BYTES): share_of(SLOWER, figures["bandwidth", LARGE_BYTES])}


def measure_gpu(rig: Rig, transport: Transport) -> Figures:
    """Each rate is a share of the slower of the link and the GPU's copies."""
    on_gpu = replace(transport, launcher=(*transport.launcher, "--soft-gpu"))
    figures: Figures = {}
    for name, link, gpu, device in (
        ("staged-slow-link", SLOWER, FASTER, ""),
        ("staged-slow-gpu", FASTER, SLOWER, ""),
        ("direct", SLOWER, FASTER, "dmabuf = yes"),
    ):
        found = run(paced(rig, link, device, gpu=gpu), on_gpu, name, "gpu", LARGE_BYTES)
        figures[name, LARGE_BYTES] = share_of(SLOWER, found["gpu-bandwidth", LARGE_BYTES])
        if device:
            figures["direct-copies", LARGE_BYTES] = found["gpu-copies", LARGE_BYTES]
    return figures
