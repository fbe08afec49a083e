"""Passes CuPy arrays of each kind of GPU memory round a ring, with kernels on either side."""

import cupy
from mpi4py import MPI

COUNTS = (1, 375, 1537, 8750, 1 << 17, 3_000_001)
WORLD = MPI.COMM_WORLD
FOLLOWING = (WORLD.rank + 1) % WORLD.size
PRECEDING = (WORLD.rank - 1) % WORLD.size


def payload(rank: int, count: int, turn: int) -> cupy.ndarray:
    return cupy.arange(count, dtype=cupy.int64) * (rank + 2) + turn


def exchange(stream: cupy.cuda.Stream, count: int, turn: int) -> None:
    sent, expected = payload(WORLD.rank, count, turn), payload(PRECEDING, count, turn)
    received, exposed, fetched = (cupy.zeros_like(sent) for _ in range(3))
    stream.synchronize()
    WORLD.Sendrecv(sent, FOLLOWING, recvbuf=received, source=PRECEDING)
    assert (received == expected).all(), f"a message of {count} numbers"

    window = MPI.Win.Create(exposed, comm=WORLD)
    window.Fence()
    window.Put(sent, FOLLOWING)
    window.Fence()
    assert (exposed == expected).all(), f"a put of {count} numbers"
    window.Fence()
    window.Accumulate(sent, FOLLOWING, op=MPI.SUM)
    window.Fence()
    window.Get(fetched, FOLLOWING)
    window.Fence()
    assert (fetched == 2 * sent).all(), f"an accumulate and a get of {count} numbers"
    window.Free()


def main() -> None:
    allocators = {
        "stream-ordered": cupy.cuda.malloc_async,
        "pool": cupy.cuda.MemoryPool().malloc,
        "plain": None,
        "managed": cupy.cuda.malloc_managed,
    }
    # Such a stream does not wait for a copy that MPI has left unfinished.
    with cupy.cuda.Stream(non_blocking=True) as stream:
        for name, allocator in allocators.items():
            cupy.cuda.set_allocator(allocator)
            for turn, count in enumerate(COUNTS * 2):
                exchange(stream, count, turn)
            if WORLD.rank == 0:
                print(f"ok {name}", flush=True)


if __name__ == "__main__":
    main()
