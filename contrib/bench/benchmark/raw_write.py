"""The latency of an 8-byte RDMA write without MPI, from perftest's ib_write_lat."""

import socket
import subprocess
import time
from pathlib import Path

from .launch import CORES, Rig, finish
from .results import RunFailed

ITERATIONS = 5000
LISTENING = "0A"
# In a guest: Soft-RoCE's IPv4 GID, and librdmacm on the address of soft iWARP's interface.
DEVICE_OPTIONS = {"rxe": ["-x", "1"], "siw": ["-R"]}
SERVER_ADDRESS = {"siw": "10.1.0.1"}


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def is_listening(port: int) -> bool:
    """Connecting to find out would use up the server's only accept."""
    rows = [
        line.split()
        for table in Path("/proc/net").glob("tcp*")
        for line in table.read_text().splitlines()
    ]
    return any(row[1].endswith(f":{port:04X}") and row[3] == LISTENING for row in rows)


def measure_raw_write(rig: Rig) -> float:
    port = free_port()
    environment = [f"{name}={value}" for name, value in rig.device_env.items()]
    options = ["-F", "-s", "8", "-n", str(ITERATIONS), "-p", str(port)]
    options += DEVICE_OPTIONS.get(rig.device, [])
    address = SERVER_ADDRESS.get(rig.device, "127.0.0.1")

    def start(core: int, log: Path, *server: str) -> "subprocess.Popen[bytes]":
        command = ["taskset", "-c", str(core), "env", *environment, "ib_write_lat", *options]
        return rig.start([*command, *server], log, 1)

    server_log, client_log = rig.logs / "raw-write.server.log", rig.logs / "raw-write.log"
    server = start(CORES[0], server_log)
    try:
        while not is_listening(port):
            if server.poll() is not None:
                raise RunFailed(f"ib_write_lat did not start; see {server_log}")
            time.sleep(0.02)
        output = finish(start(CORES[1 % len(CORES)], client_log, address), client_log)
    finally:
        server.terminate()
        server.wait()
    for line in output:
        # bytes, iterations, minimum, maximum, median, ...
        if (columns := line.split())[:2] == ["8", str(ITERATIONS)]:
            return float(columns[4])
    raise RunFailed(f"ib_write_lat printed no figures; see {client_log}")
