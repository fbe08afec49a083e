! Passes checked arrays round a ring, reduces, and puts. With -DF08 it uses mpi_f08.
! Each rank makes 6 calls of MPI_Sendrecv and one of MPI_Allreduce.
program ring
#ifdef F08
    use mpi_f08
    implicit none
    type(MPI_Win) :: window
#else
    use mpi
    implicit none
    integer :: window
#endif
    integer, parameter :: counts(6) = [1, 50, 1000, 3100, 20000, 262144]
    integer, allocatable :: sent(:)
    integer, allocatable, asynchronous :: received(:)
    integer :: rank, ranks, next, previous, total, round, n, i, error

    call MPI_Init(error)
    call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
    call MPI_Comm_size(MPI_COMM_WORLD, ranks, error)
    next = mod(rank + 1, ranks)
    previous = mod(rank + ranks - 1, ranks)

    do round = 1, size(counts)
        n = counts(round)
        sent = [(i * ranks + rank + round, i = 1, n)]
        received = [(0, i = 1, n)]
        call MPI_Sendrecv(sent, n, MPI_INTEGER, next, 0, received, n, MPI_INTEGER, previous, 0, &
                          MPI_COMM_WORLD, MPI_STATUS_IGNORE, error)
        if (any(received /= sent - rank + previous)) error stop 'wrong message'
    end do

    call MPI_Allreduce(rank, total, 1, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, error)
    if (total /= ranks * (ranks - 1) / 2) error stop 'wrong sum'

    received(:) = 0
    call MPI_Win_create(received, 4_MPI_ADDRESS_KIND * n, 4, MPI_INFO_NULL, MPI_COMM_WORLD, &
                        window, error)
    call MPI_Win_fence(0, window, error)
    call MPI_Put(sent, n, MPI_INTEGER, next, 0_MPI_ADDRESS_KIND, n, MPI_INTEGER, window, error)
    call MPI_Win_fence(0, window, error)
    call MPI_Win_free(window, error)
    if (any(received /= sent - rank + previous)) error stop 'wrong put'

    if (rank == 0) print '(a)', 'ok ring'
    call MPI_Finalize(error)
end program ring
