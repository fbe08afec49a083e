// Global Arrays' runtime promises that a rank's blocking operations on one place happen in order.
// By default it flushes none of them at the target.
#include <armci.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { kRounds = 200, kRows = 16, kRow = 1024, kWords = kRows * kRow };

static void expect_words(long* remote, int count, long expected, int target) {
    static long got[kWords];
    ARMCI_Get(remote, got, count * (int)sizeof(long), target);
    for (int i = 0; i < count; ++i) {
        if (got[i] == expected) continue;
        printf("word %d of %d is %ld, not %ld\n", i, count, got[i], expected);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

int main(void) {
    static long words[kWords];
    int rank = 0, ranks = 0;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    ARMCI_Init();
    void** parts = calloc(ranks, sizeof *parts);
    ARMCI_Malloc(parts, sizeof words);
    const int target = (rank + 1) % ranks;
    long* remote = parts[target];
    for (long round = 1, scale = 1; round <= kRounds; ++round) {
        const int count = round % 4 == 0 ? kWords : round % 4 == 1 ? 1 : kRow;
        const int bytes = count * (int)sizeof(long);
        for (int i = 0; i < kWords; ++i) words[i] = round;
        ARMCI_Put(words, remote, bytes, target);
        ARMCI_Acc(ARMCI_ACC_LNG, &scale, words, remote, bytes, target);
        expect_words(remote, count, 2 * round, target);

        int stride = kRow * sizeof(long), shape[] = {sizeof(long), kRows};
        ARMCI_AccS(ARMCI_ACC_LNG, &scale, words, &stride, remote, &stride, shape, 1, target);
        expect_words(remote, 1, 3 * round, target);
    }
    ARMCI_Barrier();
    ARMCI_Free(parts[rank]);
    free(parts);
    ARMCI_Finalize();
    MPI_Finalize();
    if (rank == 0) puts("ok armci");
    return 0;
}
