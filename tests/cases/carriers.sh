# shellcheck shell=bash
# The MPI tests, hpcc and NetPIPE with each carrier forced, and on an adapter with RC alone.
source "$SRC/tests/lib/mpi_tests.sh"

# carriers_everything MPI_RUN-ARGS...
carriers_everything() {
    mpi_tests "$@" -n 2 -- --effort light threads "${mpi_everything[@]}"
    apps_hpcc 200 --timeout 580 "$@"
    apps_netpipe 1048576 "$@"
}

for carrier in udcm rdmacm pmix; do
    mpi_case full carriers/$carrier carriers_everything \
        --profile "$SRC/contrib/softhca/profiles/roce.ini" --mca btl_openib_cpc_include $carrier
    mpi_case full carriers/rxe-$carrier --guest '' --timeout 900 carriers_everything \
        --mca btl_openib_cpc_include $carrier
done
mpi_case full carriers/rc-only carriers_everything --profile "$SRC/contrib/softhca/profiles/rc-only.ini"

# Each rank's first look-up is refused, and its second is answered with an error.
carriers_failed_look_ups() {
    need_softhca
    need_series 4.1 6.0
    cat >failing.c <<'END'
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
typedef void Answer(int status, void* found, size_t count, void* context);
typedef int LookUp(char** keys, void* info, size_t count, Answer* answer, void* context);
int PMIx_Lookup_nb(char** keys, void* info, size_t count, Answer* answer, void* context) {
    static int calls;
    if (++calls == 1) return puts("refused"), -1;
    if (calls == 2) return answer(-1, NULL, 0, context), 0;
    void* pmix = dlopen("libpmix.so.2", RTLD_LAZY | RTLD_NOLOAD);
    return ((LookUp*)dlsym(pmix, "PMIx_Lookup_nb"))(keys, info, count, answer, context);
}
END
    mpicc -shared -fPIC -o failing.so failing.c
    expect_output intact mpi_run --timeout 30 -n 2 --mca btl_openib_cpc_include pmix \
        -x LD_PRELOAD="$PWD/failing.so" "$BUILD/examples/pingpong"
    grep -q refused stdout || skip "needs an Open MPI that links PMIx"
}
test_case quick carriers/failed-look-ups carriers_failed_look_ups
