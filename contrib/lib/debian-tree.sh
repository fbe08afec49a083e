# shellcheck shell=bash
# Debian trees to run commands in. All of this needs root.

# make_debian_tree [MMDEBSTRAP-OPTION...] SUITE FOLDER [PACKAGE...]
make_debian_tree() {
    local options=()
    while [[ $1 == --* ]]; do options+=("$1") && shift; done
    local suite=$1 folder=$2 mirror included
    shift 2
    install_packages mmdebstrap
    [[ -n $(debian_mirror Debian) ]] || update_package_lists
    mirror=$(debian_mirror Debian)
    [[ -n $mirror ]] || die "apt's sources name no Debian mirror"
    included=$(IFS=, && echo "$*")
    say "making a Debian $suite tree"
    apt-config dump --no-empty Acquire | grep -Ei 'proxy|Check-(Valid-Until|Date)' >"$folder.apt" || true
    logged "$folder.log" mmdebstrap --variant=apt --aptopt="$folder.apt" --dpkgopt=force-unsafe-io \
        ${included:+"--include=$included"} --skip=cleanup/apt/lists "${options[@]}" \
        "$suite" "$folder" "$mirror"
}

# run_in_cached_tree NAME SUITE COMMAND...: as the calling user, in a tree that has `packages`.
# shellcheck disable=SC2128,SC2154 # the caller's list
run_in_cached_tree() {
    local name=$1 suite=$2 tree=$CACHE/$1/root
    shift 2
    if ((EUID != 0)); then
        mkdir -p "$CACHE"
        as_root env XDG_CACHE_HOME="${CACHE%/*}" "$0" \
            setpriv --reuid "$EUID" --regid "$(id -g)" --clear-groups env HOME=/tmp "$@"
        return
    fi
    # shellcheck disable=SC2317 # `cached` calls it
    make_cached_tree() { make_debian_tree "$suite" "$PWD/root" "${packages[@]}"; }
    cached "$name" make_cached_tree
    local enter=(in_debian_tree "$tree" --bind "$SRC" --bind "$CACHE" env XDG_CACHE_HOME="${CACHE%/*}")
    # The list may have grown since the tree was made.
    if [[ -n $(DPKG_ADMINDIR=$tree/var/lib/dpkg missing_packages "${packages[@]}") ]]; then
        # shellcheck disable=SC2016 # for the inner shell
        "${enter[@]}" flock "$CACHE/$name.lock" bash -ec 'source "$1" && install_packages "${@:2}"' \
            "$name" "$SRC/contrib/lib/common.sh" "${packages[@]}"
    fi
    "${enter[@]}" "$@"
}

# debian_mirror LABEL
debian_mirror() {
    # shellcheck disable=SC2016 # apt's own variable
    apt-get indextargets --format '$(REPO_URI)' "Label: $1" | sed -n 1p
}

# in_debian_tree FOLDER [--bind PATH]... COMMAND...: each PATH has the same name inside. The mounts
# are private to the command.
in_debian_tree() {
    # shellcheck disable=SC2016 # for the inner shell
    unshare --mount bash -euc '
        tree=$1 && shift
        mount --rbind "$tree" "$tree"
        for path in /proc /sys /dev; do mount --rbind "$path" "$tree$path"; done
        for path in /etc/hosts /etc/resolv.conf; do
            if [[ -f $path ]]; then touch "$tree$path" && mount --bind "$path" "$tree$path"; fi
        done
        while [[ $1 == --bind ]]; do
            mkdir -p "$tree$2"
            mount --bind "$2" "$tree$2"
            shift 2
        done
        folder=$PWD
        [[ -d $tree$folder ]] || folder=/
        # Unlike chroot, this leaves user namespaces usable.
        cd "$tree"
        pivot_root . mnt
        cd "$folder"
        unset TMPDIR
        export PATH=/usr/sbin:/usr/bin LC_ALL=C.UTF-8
        hash -r
        umount --lazy /mnt
        exec "$@"' bash "$@"
}
