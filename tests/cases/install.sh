# shellcheck shell=bash disable=SC2016 # commands for inner shells
# Installing: from the tarball, and in Debian trees that have nothing but apt.

install_make_dist() {
    make -s -C "$BUILD" distdir distdir="$SCRATCH/openib" top_distdir="$SCRATCH/openib"
}

# install_fresh_tree SUITE [PACKAGE...]: a tree in ./root, with the sources in its /src/openib.
install_fresh_tree() {
    ((EUID == 0)) || skip "making a Debian tree needs root"
    source "$SRC/contrib/lib/common.sh"
    source "$SRC/contrib/lib/debian-tree.sh"
    make_debian_tree "$1" "$PWD/root" mount "${@:2}"
    # As the installer does. Debian 12 has the guests' kernel only there.
    echo "deb $(debian_mirror Debian-Security) $1-security main" >>root/etc/apt/sources.list
    install_make_dist
    mkdir root/src
    mv openib root/src
    # As in a git clone.
    rm -r root/src/openib/{configure,Makefile.in,aclocal.m4,build-aux}
}

# install_in_tree SCRIPT: the cache is this machine's, which saves compiling the same files again.
install_in_tree() {
    in_debian_tree "$SCRATCH/root" --bind "$CACHE" env -i PATH=/usr/sbin:/usr/bin HOME=/root \
        XDG_CACHE_HOME="${CACHE%/*}" DEBIAN_FRONTEND=noninteractive \
        bash -euxo pipefail -c "cd /src/openib && $1"
}

install_readme_commands='contrib/quickstart | grep intact && contrib/check'

install_readme_as_root() {
    install_fresh_tree "$1"
    install_in_tree "$install_readme_commands"
}

install_readme_as_user() {
    install_fresh_tree "$1" passwd sudo
    install_in_tree 'useradd -m user && echo "user ALL=(ALL) NOPASSWD: ALL" >/etc/sudoers.d/user
        mkdir -p ~user/.cache/openib && cp -r "$XDG_CACHE_HOME/openib/ccache" ~user/.cache/openib
        chown -R user . ~user'
    install_in_tree "sudo -u user bash -eo pipefail -c '$install_readme_commands'"
}

# The commit of version 1.0.0, whose packages ours must upgrade.
install_last_release=10048b2

install_packages_work() {
    install_fresh_tree "$1" build-essential ccache lintian
    git -C "$SRC" archive --prefix=released/openib/ $install_last_release | tar -x -C root ||
        skip "needs a git clone"
    install_in_tree 'apt-get -y build-dep --no-install-recommends ./
        export CCACHE_DIR=$XDG_CACHE_HOME/openib/ccache
        PATH=/usr/lib/ccache:$PATH dpkg-buildpackage -us -uc -b
        apt-get -y build-dep --no-install-recommends /released/openib
        (cd /released/openib && DEB_BUILD_OPTIONS="nocheck noopt" PATH=/usr/lib/ccache:$PATH \
            dpkg-buildpackage -us -uc -b)
        lintian --allow-root --fail-on error ../*.changes
        ls ../openib-dbgsym_*.deb
        mpicc -o /pingpong examples/pingpong.c'
    install_use_and_remove_packages
}

install_use_and_remove_packages() {
    install_in_tree 'cd .. && rm -r openib
        state() {
            dpkg-divert --list
            find /etc/openmpi /usr/lib/*/{openmpi,pmix2} -type l -printf "%p %l\n" -o -type f \
                -exec md5sum {} + | sort
        }
        state >before
        apt-get -y install --no-install-recommends /released/*.deb
        apt-get -y install --no-install-recommends ./*.deb
        LD_PRELOAD=$(echo /usr/lib/*/openib/libsofthca.so) timeout -k 5 60 mpirun --allow-run-as-root \
            --oversubscribe --mca btl openib --mca btl_openib_summary 1 -n 2 /pingpong 2>&1 | tee job
        grep intact job
        grep "^openib.*soft0" job
        if grep -i "pmix\|mca" job; then exit 1; fi
        timeout -k 5 60 openib_run --soft --allow-run-as-root --oversubscribe \
            --mca btl openib,self -n 2 /pingpong 2>errors | grep intact
        diff /dev/null errors
        apt-get -y install --reinstall ./openib_*.deb
        apt-get -y remove openib "libopenib-f77*"
        state | diff before -
        test ! -e /usr/lib/*/openib'
}

install_private_prefix() {
    need_softhca
    need_command modulecmd environment-modules
    install_make_dist
    (
        source "$SRC/contrib/lib/common.sh"
        source "$SRC/contrib/lib/build.sh"
        SRC=$SCRATCH/openib CCACHE_BASEDIR=$SCRATCH/openib
        configure_in "$SRC/build/private" --prefix="$SCRATCH/prefix"
        make_in "$SRC/build/private" install
    )
    rm -r openib
    mv prefix moved
    install_use_module "$PWD/moved" "$PWD/moved/share/openib/modulefiles"
}

# install_use_module PREFIX MODULEPATH
install_use_module() {
    eval "$(MODULEPATH=$2 modulecmd bash load openib)"
    expect_equal "$1/bin/openib_run" "$(command -v openib_run)"
    allow_oversubscription
    LD_PRELOAD=$(find "$1" -name libsofthca.so) expect_success with_deadline 60 \
        mpirun --mca btl openib --mca btl_openib_summary 1 -n 2 "$BUILD/examples/pingpong"
    expect_count 1 intact
    grep '^openib.*soft0' stderr
}

install_distcheck() {
    need_softhca
    make -C "$BUILD" -j "$(nproc)" distcheck \
        DISTCHECK_CONFIGURE_FLAGS="CC='ccache gcc' CXX='ccache g++'"
}

# shellcheck disable=SC2031 # another case changes its own copy
install_files_compile_alone() {
    git -C "$SRC" rev-parse HEAD || skip "needs a git clone"
    "$SRC/contrib/lint" includes
}

test_case full install/file-by-file --timeout 3600 install_files_compile_alone
test_case full install/private-prefix --timeout 1800 install_private_prefix
test_case full install/distcheck --timeout 3600 install_distcheck
for install_suite in bookworm trixie; do
    test_case full "install/$install_suite-root" --timeout 3600 install_readme_as_root "$install_suite"
    test_case full "install/$install_suite-user" --timeout 3600 install_readme_as_user "$install_suite"
    test_case full "install/$install_suite-packages" --timeout 3600 install_packages_work "$install_suite"
done

install_tarball_is_complete() {
    # shellcheck disable=SC2031 # another case changes its own copy
    git -C "$SRC" ls-files ':!.*' >tracked 2>/dev/null || skip "needs a git clone"
    install_make_dist
    expect_equal '' "$(cd openib && find . -type f -printf '%P\n' | sort | comm -13 - <(sort ../tracked))"
}
test_case quick install/tarball-is-complete install_tarball_is_complete
