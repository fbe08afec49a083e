# shellcheck shell=bash
# Runs cases on the ConnectX model in place of plain softhca.

# with_model PROGRAM...
with_model() {
    LD_LIBRARY_PATH=$COMPONENTS${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} \
        LD_PRELOAD=${LD_PRELOAD:+$LD_PRELOAD:}libsofthca_connectx.so "$@"
}

# on_connectx COMMAND...: within it, on_device and mpi_run use the model.
on_connectx() (
    need_softhca
    # shellcheck disable=SC2317 # COMMAND calls it
    on_device() { with_model "$@"; }
    # openib_run --soft would preload plain softhca, which hides libibverbs.
    mkdir -p "$SCRATCH/connectx"
    {
        echo '#!/bin/bash'
        declare -f with_model
        # shellcheck disable=SC2016 # for that script
        echo '[[ $1 != --soft ]] || shift; with_model exec "$PREFIX/bin/openib_run" "$@"'
    } >"$SCRATCH/connectx/openib_run"
    chmod +x "$SCRATCH/connectx/openib_run"
    PATH=$SCRATCH/connectx:$PATH
    "$@"
)
