# shellcheck shell=bash
# Builds in folders under build/, one per purpose and Debian release.

export CCACHE_DIR=${CCACHE_DIR-$CACHE/ccache} CCACHE_BASEDIR=$SRC CCACHE_NOHASHDIR=1

# For configure, in builds that are only tested. Linking fmt saves compiling it in each unit.
# shellcheck disable=SC2034 # used by the scripts that source this
unoptimised=(CXXFLAGS='-O0 -g1' CPPFLAGS='-UFMT_HEADER_ONLY -DOPENIB_CHECK_LOCKS' LIBS=-lfmt)

# build_folder PURPOSE
build_folder() {
    # shellcheck source=/dev/null
    echo "$SRC/build/$1-$(source /etc/os-release && echo "$ID${VERSION_ID-}")"
}

generate_configure() {
    mkdir -p "$SRC/build"
    if [[ ! -x $SRC/configure || -n $(find "$SRC" -path "$SRC/build" -prune -o \
        \( -name '*.inc' -o -name '*.am' -o -name '*.ac' -o -name 'open*.m4' \) \
        -newer "$SRC/Makefile.in" -print -quit) ]]; then
        logged "$SRC/build/autogen.log" "$SRC/autogen.sh"
    fi
}

# configure_in FOLDER [CONFIGURE-ARG...]: does nothing if that has been done with the same packages.
configure_in() {
    local folder=$1 inputs
    set -- CC="ccache ${CC-gcc}" CXX="ccache ${CXX-g++}" "${@:2}"
    inputs="$* $(cksum /var/lib/dpkg/status 2>/dev/null || true)"
    generate_configure
    [[ -f $folder/Makefile && $(cat "$folder/inputs" 2>/dev/null) == "$inputs" ]] && return
    rm -rf "$folder"
    mkdir -p "$folder"
    # By a relative path, so that every clone uses the same ccache entries.
    logged "$folder/configure.log" env -C "$folder" ../../configure "$@"
    echo "$inputs" >"$folder/inputs"
}

# make_in FOLDER TARGET...
make_in() {
    say "building in ${1#"$SRC"/}"
    logged "$1/make.log" make -C "$1" -j "$(nproc)" "${@:2}"
}

has_active_port() {
    grep -qs ACTIVE /sys/class/infiniband/*/ports/*/state
}
