# shellcheck shell=bash
# Assertions for test cases. Those that run a COMMAND leave its output in $SCRATCH/stdout and
# $SCRATCH/stderr, and copy both to the log.

fail() {
    echo "FAILED: $*" >&9
    exit 1
}

# skip REASON
skip() {
    echo "$*" >"$SCRATCH/.skipped"
    exit 77
}

# need_command PROGRAM DEBIAN-PACKAGE
need_command() {
    command -v "$1" >/dev/null || skip "needs $1, from the Debian package $2"
}

# need_series SERIES...
need_series() {
    [[ " $* " == *" $OMPI_SERIES "* ]] || skip "only for Open MPI $*"
}

need_softhca() {
    [[ $DEVICE == softhca ]] || skip "needs softhca"
}

# capture COMMAND...: runs it and sets STATUS.
capture() {
    echo "+ $*" >&9
    # In the background, because `COMMAND || ...` would switch off `set -e` inside a function.
    (
        trap - ERR
        "$@"
    ) <&0 >"$SCRATCH/stdout" 2>"$SCRATCH/stderr" &
    STATUS=0
    wait $! || STATUS=$?
    cat "$SCRATCH/stdout" "$SCRATCH/stderr" >&9
    # On a busy machine mpirun warns of a harmless race with the ssh that it has just started.
    sed -i '/ plm:[rs]sh: Warning: setpgid(.*Permission denied/d' "$SCRATCH/stderr"
    [[ ! -f $SCRATCH/.skipped ]] || exit 77
}

# expect_success COMMAND...
expect_success() {
    capture "$@"
    ((STATUS == 0)) || fail "status $STATUS from: $*"
}

# expect_silent COMMAND...: it succeeds and writes nothing to stderr.
expect_silent() {
    expect_success "$@"
    [[ ! -s $SCRATCH/stderr ]] || fail "output on stderr from: $*"
}

# expect_output REGEX COMMAND...: it succeeds silently and a line of its stdout matches.
expect_output() {
    expect_silent "${@:2}"
    grep -Eq -- "$1" "$SCRATCH/stdout" || fail "no line of stdout matches: $1"
}

# expect_count N REGEX: exactly N lines of the last command's stdout and stderr match.
expect_count() {
    local found
    found=$(cat "$SCRATCH/stdout" "$SCRATCH/stderr" | grep -Ec -- "$2" || true)
    ((found == $1)) || fail "$found lines, not $1, match: $2"
}

# expect_failure_once REGEX COMMAND...: it fails by itself, and exactly one line matches.
expect_failure_once() {
    capture "${@:2}"
    ((STATUS != 0)) || fail "success from: ${*:2}"
    ((STATUS != 124)) || fail "a hang in: ${*:2}"
    expect_count 1 "$1"
}

# expect_equal EXPECTED ACTUAL
expect_equal() {
    [[ $1 == "$2" ]] || fail "expected '$1', got '$2'"
}
