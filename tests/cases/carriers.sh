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
    test_case full carriers/rxe-$carrier --guest '' --timeout 900 carriers_everything \
        --mca btl_openib_cpc_include $carrier
done
mpi_case full carriers/rc-only carriers_everything --profile "$SRC/contrib/softhca/profiles/rc-only.ini"
