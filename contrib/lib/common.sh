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
