# shellcheck shell=bash
# What configure says, and the headers that it makes. Whole builds are in sites.sh.

configure_here() {
    "$SRC/configure" --quiet MPICC="$(PATH=$MPI_BIN command -v mpicc.openmpi mpicc | sed -n 1p)" "$@"
}

configure_lists_all_that_is_missing() {
    PKG_CONFIG_LIBDIR=/nonexistent expect_failure_once 'install what is missing' configure_here
    expect_count 1 'libibverbs >= [0-9.]+ +libibverbs-dev +rdma-core-devel'
    expect_count 1 'librdmacm >= [0-9.]+ +librdmacm-dev +rdma-core-devel'
    expect_count 1 'inih +libinih-dev +inih-devel'
}
test_case quick configure/missing configure_lists_all_that_is_missing

configure_refuses_old_rdma_core() {
    printf '%s\n' 'Name: libibverbs' 'Description: rdma-core 30' 'Version: 1.9.30.0' >libibverbs.pc
    printf '%s\n' 'Name: librdmacm' 'Description: rdma-core 30' 'Version: 1.2.30.0' >librdmacm.pc
    PKG_CONFIG_PATH=$PWD expect_failure_once 'install what is missing' configure_here
    expect_count 2 'lib(ibverbs|rdmacm) >= .* rdma-core-devel'
}
test_case full configure/old-rdma-core configure_refuses_old_rdma_core

configure_refuses_sources() {
    mkdir -p 'old one/opal/mca/btl'
    touch 'old one/opal/mca/btl/btl.h'
    printf '%s\n' major=4 minor=0 release=7 >'old one/VERSION'
    tar -czf old.tar.gz 'old one'
    local remedy="Give --with-ompi-source the tarball of Open MPI $OMPI_SERIES"
    expect_failure_once "old.tar.gz holds Open MPI 4.0.7, but .* $remedy" \
        configure_here --with-ompi-source=old.tar.gz
    echo '<html>404</html>' >page.tar.bz2
    expect_failure_once "page.tar.bz2 is not the source of Open MPI. $remedy" \
        configure_here --with-ompi-source=page.tar.bz2
}
test_case quick configure/wrong-source configure_refuses_sources

configure_refuses_without_dlopen() {
    mkdir bin
    ln -s "$(PATH=$MPI_BIN command -v mpicc.openmpi mpicc | sed -n 1p)" bin
    printf '#!/bin/sh\n"%s" "$@" | sed s/dlopen:yes/dlopen:no/\n' "$MPI_BIN/ompi_info" >bin/ompi_info
    chmod +x bin/ompi_info
    expect_failure_once 'without --disable-dlopen' configure_here MPICC="$(echo "$PWD"/bin/mpicc*)"
}
test_case quick configure/no-dlopen configure_refuses_without_dlopen

# configure_layouts BUILD: the size and alignment of each structure that compat.h declares.
configure_layouts() {
    # shellcheck disable=SC2016,SC2046 # make's variable, a list of words
    g++ -std=c++20 -fsyntax-only -fdump-lang-class=stdout -I"$SRC" \
        $(make -s -C "$1" -f Makefile flags --eval 'flags: ; @echo $(OMPI_CPPFLAGS)') \
        -x c++ - <<<'#include "opal/mca/common/openib/compat.h"' |
        grep -A 1 -E '^Class (mca|ompi|opal)_' | paste - - - | cut -f 1,2 | sort
}

# Debian's installed headers, less the one that its configure wrote, serve as the source.
configure_makes_the_same_headers() {
    local installed version
    installed=$(mpicc --showme:incdirs | cut -d ' ' -f 1)/openmpi
    [[ -f $installed/opal_config.h ]] || skip "needs an Open MPI with its internal headers"
    cp -rL "$installed" 'the source'
    mkdir -p 'the source/opal/include'
    rm 'the source/opal_config.h'
    mv 'the source'/*.h 'the source/opal/include'
    IFS=. read -r -a version < <(ompi_info --version | grep -Eo -m 1 '[0-9.]{5,}')
    printf 'major=%s\nminor=%s\nrelease=%s\n' "${version[@]}" >'the source/VERSION'
    expect_success configure_here --with-ompi-source='the source'
    configure_layouts "$BUILD" >expected
    grep -q '^Class mca_btl_base_module_t' expected
    configure_layouts . | diff expected -

    sed -i 's/^struct ompi_win_t {/& long added;/' 'the source/ompi/win/win.h'
    expect_failure_once 'they do not. .* ompi_win_t has' configure_here --with-ompi-source='the source'
}
test_case quick configure/same-headers configure_makes_the_same_headers
