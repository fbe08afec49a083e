# shellcheck shell=bash disable=SC2016 # commands for the ranks' shells
# openib_run.

run_show='echo "$(hostname) pml=$OMPI_MCA_pml btl=$OMPI_MCA_btl mtl=$OMPI_MCA_mtl $LD_PRELOAD"'

run_reaches_every_context() {
    [[ $OMPI_SERIES == 4.1 ]] || skip "Debian 13's mpirun crashes on several programs"
    need_softhca
    expect_silent mpi_run --shared-memory --nodes na:1,nb:1 \
        -n 1 sh -c "$run_show" : -n 1 sh -c "$run_show"
    expect_count 2 '^n[ab] pml=\^ucx btl=openib,self,(vader|sm) mtl=\^ofi.*libsofthca.so$'
}

run_user_settings_win() {
    OMPI_MCA_pml=mine expect_output 'pml=mine btl=tcp,self ' \
        mpi_run --mca btl tcp,self -n 1 sh -c "$run_show"
}

run_epoll_stays_where_it_is_wanted() {
    local job=(-n 2 sh -c 'echo "${EVENT_NOEPOLL-unset}" && exec "$@"' sh "$BUILD/examples/pingpong")
    expect_output "^$([[ $OMPI_SERIES == 4.1 ]] && echo 1 || echo unset)$" mpi_run "${job[@]}"
    expect_output '^unset$' mpi_run --mca opal_event_include epoll "${job[@]}"
    OMPI_MCA_opal_event_include=epoll expect_output '^unset$' mpi_run "${job[@]}"
    echo 'opal_event_include = epoll' >site.conf
    OMPI_MCA_mca_base_param_files=$PWD/site.conf expect_output '^unset$' mpi_run "${job[@]}"
}

run_barred_by_variable() {
    OMPI_MCA_btl=^openib expect_success mpi_run -n 2 "$BUILD/examples/pingpong"
    expect_count 1 "^openib_run: openib is not used, because OMPI_MCA_btl is '\^openib'"
}

run_flags_among_mpiruns() {
    local show='echo "$OMPI_MCA_pml $*"' launch=(with_deadline 60 openib_run --stdin none)
    expect_output '^cm --btl$' "${launch[@]}" -n 1 --mtl sh -c "$show" sh --btl
    expect_output '^ob1 --soft$' "${launch[@]}" --mca osc sm -x A=/b --btl -n 1 --oversubscribe sh -c "$show" sh --soft
    mkdir elsewhere
    ln -s /bin/echo elsewhere/program
    expect_output '^--mtl$' "${launch[@]}" -n 1 --wdir elsewhere --oversubscribe ./program --mtl
}

run_keeps_user_preloads() {
    need_softhca
    expect_output ' libm.so.6:.*libsofthca.so$' mpi_run -x LD_PRELOAD=libm.so.6 -n 1 sh -c "$run_show"
    LD_PRELOAD=libm.so.6 expect_output ' libm.so.6:.*libsofthca.so$' mpi_run -n 1 sh -c "$run_show"
}

run_beside_env_list() {
    expect_output intact mpi_run --mca mca_base_env_list A=1 -n 2 "$BUILD/examples/pingpong"
}

run_moved_installation() {
    cp -a "$PREFIX" "moved here"
    mkdir links
    ln -s "$PWD/moved here/bin/openib_run" links
    cp "$BUILD/examples/pingpong" "ping pong"
    PATH=$PWD/links:$PATH
    expect_output "/moved here/" mpi_run -n 1 printenv OMPI_MCA_mca_base_component_path
    expect_output intact mpi_run --nodes na:1,nb:1 -n 2 "./ping pong"
}

run_soft_is_never_silent() {
    expect_output '^preload=$' with_deadline 60 openib_run -n 1 sh -c 'echo "preload=$LD_PRELOAD"'
}

run_bad_arguments() {
    expect_failure_once '^Usage' openib_run --soft
    expect_failure_once 'not both' openib_run --btl -n 1 --mtl true
    expect_failure_once 'needs a file name' openib_run --name-server -n 1 true
    expect_failure_once 'cannot write .* missing/uri' openib_run --name-server missing/uri -n 1 true
}

run_name_server() {
    local first
    trap 'kill "$(<"my uri.pid")"' EXIT
    mpi_run --name-server "my uri" -n 1 true &
    expect_output intact mpi_run --name-server "my uri" -n 2 "$BUILD/examples/pingpong"
    wait $!
    first=$(<"my uri.pid")
    expect_silent mpi_run --name-server "my uri" -n 1 true
    expect_equal "$first" "$(<"my uri.pid")"

    kill -KILL "$first"
    flock "my uri.pid" true
    expect_output intact mpi_run --name-server "my uri" -n 2 "$BUILD/examples/pingpong"
}

run_plain_mpirun() {
    export_component_path
    allow_oversubscription
    expect_output intact on_device \
        timeout --foreground -k 5 60 mpirun --mca btl openib -n 2 "$BUILD/examples/pingpong"
}

test_case quick run/plain-mpirun run_plain_mpirun
test_case quick run/reaches-every-context run_reaches_every_context
test_case quick run/user-settings-win run_user_settings_win
test_case quick run/epoll-stays-where-it-is-wanted run_epoll_stays_where_it_is_wanted
test_case quick run/barred-by-variable run_barred_by_variable
test_case quick run/flags-among-mpiruns run_flags_among_mpiruns
test_case quick run/keeps-user-preloads run_keeps_user_preloads
test_case quick run/beside-env-list run_beside_env_list
test_case quick run/moved-installation run_moved_installation
test_case quick run/soft-is-never-silent run_soft_is_never_silent
test_case quick run/bad-arguments run_bad_arguments
test_case quick run/name-server run_name_server
