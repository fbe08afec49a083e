// Go's runtime gives heap pages back by system calls of its own, and then reuses their addresses.
// Rank 0 sends new slices, and rank 1 receives into new slices and checks them.
package main

/*
#include <mpi.h>

static int start(void) {
    int level, rank;
    MPI_Init_thread(0, 0, MPI_THREAD_FUNNELED, &level);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    return rank;
}

static void pass(int rank, void* bytes, int size) {
    if (rank == 0) MPI_Send(bytes, size, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
    if (rank == 1) MPI_Recv(bytes, size, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}
*/
import "C"

import (
	"bytes"
	"fmt"
	"os"
	"runtime"
	"runtime/debug"
	"unsafe"
)

const (
	rounds = 4
	each   = 3
	size   = 1 << 20
)

func main() {
	runtime.LockOSThread()
	rank, wrong := C.start(), 0
	for round := 0; round < rounds; round++ {
		for index := 0; index < each; index++ {
			mark := []byte{byte(1 + round*each + index)}
			slice := make([]byte, size)
			if rank == 0 {
				slice = bytes.Repeat(mark, size)
			}
			C.pass(rank, unsafe.Pointer(&slice[0]), size)
			if bytes.Count(slice, mark) != size {
				wrong++
			}
		}
		debug.FreeOSMemory() // what the scavenger would do within seconds
	}
	C.MPI_Finalize()
	if wrong != 0 {
		fmt.Fprintln(os.Stderr, wrong, "of", rounds*each, "messages are wrong")
		os.Exit(1)
	}
	fmt.Println("ok slices")
}
