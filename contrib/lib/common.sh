# shellcheck shell=bash
# What the scripts in contrib share.

SRC=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
# Downloads, Debian trees and compiler results, shared by all clones. Safe to delete.
CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/openib
PATH=$PATH:/usr/sbin:/sbin
source "$SRC/contrib/lib/packages.sh"

say() {
    echo "${0##*/}: $*" >&2
}

die() {
    say "$@"
    exit "${die_status:-1}"
}

as_root() {
    if ((EUID == 0)); then
        "$@"
    elif command -v sudo >/dev/null; then
        sudo "$@"
    else
        die "this needs root, and sudo is missing: $*"
    fi
}

# logged FILE COMMAND...: shows the command's output only if it fails.
logged() {
    "${@:2}" >"$1" 2>&1 && return
    tail -n 40 "$1" >&2
    die "failed: ${*:2} (all output is in $1)"
}

missing_packages() {
    comm -23 <(printf '%s\n' "$@" | sort -u) <(
        dpkg-query -W -f '${db:Status-Status} ${Package}\n' | sed -n 's/^installed //p' | sort -u
    )
}

# One unreachable source among several must not stop us; the installation shows what matters.
update_package_lists() {
    as_root apt-get -qq update || say "apt-get update failed; going on with the lists at hand"
}

install_packages() {
    (($#)) || return 0
    if ! command -v dpkg-query >/dev/null; then
        say "this is not a Debian system; assuming that it has the equivalents of: $*"
        return
    fi
    local missing log
    mapfile -t missing < <(missing_packages "$@")
    ((${#missing[@]})) || return 0
    say "installing ${missing[*]}"
    update_package_lists
    log=$(mktemp)
    logged "$log" as_root env DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 \
        install -y --no-install-recommends "${missing[@]}"
    rm -f "$log"
}

# cached NAME FUNCTION: makes $CACHE/NAME once, by running FUNCTION in a folder that is renamed
# when it is complete. Other callers wait.
cached() {
    local target=$CACHE/$1
    [[ -d $target ]] && return
    mkdir -p "$CACHE"
    (
        flock 8
        [[ -d $target ]] && exit
        rm -rf "$target.partial"
        mkdir "$target.partial"
        cd "$target.partial" || exit
        "$2" 8>&-
        mv "$target.partial" "$target"
    ) 8>"$target.lock"
}

# usage ARGUMENT: prints the comment at the top of the script, as an error unless it was asked for.
usage() {
    local text
    text=$(sed -n '2,/^set /s/^# \?//p' "$0")
    [[ $1 == -h || $1 == --help ]] && echo "$text" && exit
    echo "$text" >&2
    echo >&2
    die "${1:+unknown argument }${1:-an argument is missing}"
}

# run_steps PREFIX STEP...: runs each function PREFIX+STEP, also after one has failed.
run_steps() {
    local prefix=$1 step start status failed=()
    shift
    for step in "$@"; do
        start=$SECONDS
        # Not `STEP || ...`, which would switch off `set -e` inside the step.
        set +e
        (set -e && "$prefix$step")
        status=$?
        set -e
        say "$step: status $status after $((SECONDS - start)) s"
        ((status == 0)) || failed+=("$step")
    done
    ((${#failed[@]} == 0)) || die "failed: ${failed[*]}"
}
