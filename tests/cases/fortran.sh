# shellcheck shell=bash
# libopenib_f77, the Fortran 77 example, and the two Fortran modules.
source "$SRC/tests/lib/mpi_tests.sh"

fortran_link() {
    compile_fortran "$@" -L"$PREFIX/lib" -Wl,-rpath,"$PREFIX/lib" -lopenib_f77
}

fortran_symbols() {
    local function name
    for function in {,p}mpi_{lookup,publish,unpublish}_name; do
        for name in "${function^^}" "$function"{,_,__}; do echo "W $name"; done
    done | sort >expected
    nm -D --defined-only "$PREFIX/lib/libopenib_f77.so" | cut -d ' ' -f 2- | sort | diff expected -
}
test_case quick fortran/symbols fortran_symbols

fortran_names() {
    fortran_link "$SRC/tests/mpi/names.f" -o names
    expect_output '^ok names' mpi_run -n 1 ./names
    expect_failure_once 'the port name has 6 characters, but the variable holds 5' \
        mpi_run -n 1 ./names fatal
}
test_case quick fortran/names fortran_names

fortran_preloaded() {
    compile_fortran "$SRC/tests/mpi/names.f" -o names
    expect_output '^ok names' mpi_run -n 1 -x "LD_PRELOAD=$PREFIX/lib/libopenib_f77.so" ./names
}
test_case quick fortran/preloaded fortran_preloaded

# fortran_example [MPIFORT-ARG...]
fortran_example() {
    fortran_link "$@" "$SRC/examples/name_client.f" -o client
    stop_name_server_at_exit
    mpi_run --name-server uri -n 1 "$BUILD/examples/name_server" >server.out 2>&1 &
    local server=$!
    expect_output '^client: 1 MiB came back doubled' mpi_run --name-server uri -n 1 ./client
    wait "$server"
    expect_equal 'server: doubled 262144 integers' "$(<server.out)"
}
mpi_case quick fortran/example fortran_example
test_case full fortran/example-second-underscore fortran_example -fsecond-underscore
test_case full fortran/example-tcp over_tcp fortran_example
mpi_case full fortran/example-rxe --guest '' fortran_example

fortran_module() {
    compile_fortran "$@" "$SRC/tests/mpi/ring.F90" -o ring
    expect_output '^ok ring' mpi_run --nodes na:2,nb:1 -n 3 "$PWD/ring"
}
mpi_case quick fortran/use-mpi fortran_module
mpi_case quick fortran/use-mpi-f08 fortran_module -DF08
