"""What it costs to register a buffer for each use, on a profile that charges by the page."""

from dataclasses import replace

from .large import MIB, SLOWER, paced
from .launch import Rig
from .results import Figures
from .transports import Transport

SIZES = (64 << 10, MIB, 32 * MIB)
# The paced link takes 20 us for a page. Registering one takes half of that, and each call as long
# as 50 pages do on the link.
COSTS = "register_us = 1000\nregister_page_ns = 10000"
# Each is the time with every buffer registered for each use, over that with the cache.
QUANTITIES = ("uncached-message", "uncached-stream")


def measure(rig: Rig, transport: Transport) -> Figures:
    costly = paced(rig, SLOWER, COSTS)
    arguments = ["-t", "latency,bandwidth", "-s", ",".join(map(str, SIZES))]
    without = replace(transport, mca={**transport.mca, "btl_openib_cache_registrations": "0"})
    cached = costly.perftest(transport, "cached", arguments, weight=2)
    uncached = costly.perftest(without, "uncached", arguments, weight=2)
    message, stream = QUANTITIES
    figures: Figures = {}
    for size in SIZES:
        figures[message, size] = uncached["latency", size] / cached["latency", size]
        figures[stream, size] = cached["bandwidth", size] / uncached["bandwidth", size]
    return figures
