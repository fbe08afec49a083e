"""Passes checked objects and buffers round a ring with mpi4py, reduces, and puts."""

import random

from mpi4py import MPI

SIZES = (0, 8, 3000, 12289, 70000, 1 << 20)


def payload(rank: int, size: int) -> bytes:
    return random.Random(f"{rank} {size}").randbytes(size)


def main() -> None:
    world = MPI.COMM_WORLD
    following = (world.rank + 1) % world.size
    preceding = (world.rank - 1) % world.size

    for size in SIZES:
        sent, expected = payload(world.rank, size), payload(preceding, size)
        assert world.sendrecv({"data": sent}, following, source=preceding) == {"data": expected}
        received = bytearray(size)
        world.Sendrecv(sent, following, recvbuf=received, source=preceding)
        assert received == expected

    assert world.allgather(world.rank) == list(range(world.size))

    exposed = bytearray(SIZES[-1])
    window = MPI.Win.Create(exposed, comm=world)
    window.Fence()
    window.Put(sent, following)
    window.Fence()
    window.Free()
    assert exposed == expected

    if world.rank == 0:
        print("ok ring")


if __name__ == "__main__":
    main()
