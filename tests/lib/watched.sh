# shellcheck shell=bash
# Runs tests/mpi/mpi_watched in the background. Its output goes to job.out and job.err.

# watched_start RANKS MPI_RUN-ARGS... -- MODE...: returns when every rank has written its pid.
watched_start() {
    local ranks=$1 launch=() rank
    shift
    while [[ $1 != -- ]]; do launch+=("$1") && shift; done
    rm -f go pid.*
    (trap - ERR && mpi_run "${launch[@]}" -n "$ranks" "${WATCHED_WRAPPER[@]}" "$BUILD/tests/mpi/mpi_watched" \
        "${@:2}") >job.out 2>job.err </dev/null &
    WATCHED_JOB=$!
    trap watched_kill EXIT
    for ((rank = 0; rank < ranks; rank++)); do eventually watched_has_started "$rank"; done
}

watched_has_started() {
    [[ ! -f $SCRATCH/.skipped ]] || exit 77
    [[ -f pid.$1 ]] && return
    kill -0 "$WATCHED_JOB" || fail "the job has ended: $(cat job.out job.err)"
    return 1
}

# Lets the job end, and leaves its output as `capture` does.
watched_finish() {
    touch go
    STATUS=0
    wait "$WATCHED_JOB" || STATUS=$?
    trap - EXIT
    cp job.out stdout
    cp job.err stderr
    cat stdout stderr >&9
}

watched_succeeds() {
    watched_finish
    expect_equal 0 "$STATUS"
    expect_count 1 '^finished$'
}

# The launcher ends the other ranks.
watched_kill() {
    trap - EXIT
    [[ ! -f pid.0 ]] || kill -KILL "$(<pid.0)" || true
    wait "$WATCHED_JOB" || true
    cat job.out job.err >&9
}

# watched_top ARGS...: openib_top, on this case's ranks only.
watched_top() {
    openib_top --pid "$(cat pid.* | paste -s -d ,)" "$@"
}

# watched_shows JQ-FILTER: it is true of openib_top's JSON, which is left in top.json.
watched_shows() {
    watched_top --json >top.json && jq -e "$1" top.json >/dev/null
}

# eventually COMMAND...: it succeeds within a minute.
eventually() {
    local deadline=$((SECONDS + 60))
    until "$@"; do
        ((SECONDS < deadline)) || fail "never true: $* $(cat top.json 2>/dev/null)"
        sleep 0.1
    done
}
