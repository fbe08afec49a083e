"""Gives a job's ranks their turns: each sends a byte when it is ready, and sleeps until we do."""

import select
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack

POLL_SECONDS = 0.2


def take_turns(
    process: "subprocess.Popen[bytes]", listener: socket.socket, ranks: int, patience: float
) -> Iterator[None]:
    """Yields whenever all ranks sleep, until the job ends. Raises TimeoutError if it hangs."""

    def readable(source: socket.socket) -> bool:
        deadline = time.monotonic() + patience
        while not select.select([source], [], [], min(POLL_SECONDS, patience))[0]:
            if process.poll() is not None:
                return False
            if time.monotonic() > deadline:
                raise TimeoutError
        return True

    with ExitStack() as stack:
        peers = [
            stack.enter_context(listener.accept()[0]) for _ in range(ranks) if readable(listener)
        ]
        while peers and all(readable(peer) and peer.recv(1) for peer in peers):
            yield
            try:
                for peer in peers:
                    peer.send(b".")
            except BrokenPipeError:
                return
