# shellcheck shell=bash disable=SC2016 # commands for inner shells
# Whole builds with other Open MPIs, compilers and processors. They need root, to install packages.

sites_mpi_tests=(--no-guests mpi/{sizes,semantics,hostile,threads}{,-btl}
    mpi/{flow,32-ranks,counters,beside-shared-memory,sessions,profiler} 'mpi/guard-*'
    mtl/{own,send-ahead,shared-memory} choice/{by-file,wrapper-and-site}
    rma/{2+1,2+1-btl,one-node,threads,plain-mpirun}
    devices/carrier-{udcm,rdmacm,pmix} links/{seeded,windows} run/plain-mpirun 'exports/*')

# sites_begin PACKAGE...
sites_begin() {
    need_softhca
    ((EUID == 0)) || skip "installing packages needs root"
    source "$SRC/contrib/lib/common.sh"
    source "$SRC/contrib/lib/build.sh"
    source "$SRC/contrib/lib/debian-tree.sh"
    install_packages "$@"
}

# sites_build NAME CONFIGURE-ARG...: sets `build`.
sites_build() {
    build=$(build_folder "$1")
    configure_in "$build" --enable-werror --disable-unit-tests "${@:2}"
    make_in "$build" stage test-programs
}

# sites_fetch_source SUITE: Debian's source package of Open MPI.
sites_fetch_source() {
    [[ -n $(debian_mirror Debian) ]] || update_package_lists
    mkdir -p lists/partial
    echo "deb-src [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]" \
        "$(debian_mirror Debian) $1 main" >sources.list
    local options=(-qq -o Dir::Etc::SourceList="$PWD/sources.list" -o Dir::Etc::SourceParts=-
        -o Dir::State::Lists="$PWD/lists" -o Dir::Cache="$PWD" -o APT::Sandbox::User=root)
    apt-get "${options[@]}" update
    apt-get "${options[@]}" source --download-only openmpi
}

# sites_conda SUITE: conda-forge's Open MPI of the release that this Debian suite has.
sites_conda() {
    need_command micromamba "micromamba of conda-forge"
    sites_begin
    sites_fetch_source "$1"
    local tarball release env
    tarball=$(echo openmpi_*.orig.tar.*)
    release=${tarball#*_} release=${release%.orig*} env=$CACHE/conda-openmpi-$release
    mkdir -p "$CACHE"
    mv "$tarball" "$CACHE"
    [[ -x $env/bin/mpicc ]] ||
        micromamba create -qy -p "$env" --override-channels -c conda-forge "openmpi=$release"
    sites_build "conda-$1" "${unoptimised[@]}" MPICC="$env/bin/mpicc" \
        --with-ompi-source="$CACHE/$tarball"
    TEST_CUDA=1 "$SRC/tests/run" --build "$build" "${sites_mpi_tests[@]}" 'gpu/cuda-*'
}

# sites_with CC CXX PACKAGE COMMAND...: each build tries another compiler too, which saves two more.
sites_with() {
    sites_begin "$3"
    CC=$1 CXX=$2 "${@:4}"
}
test_case full sites/conda-4.1-gcc-11 --timeout 3600 sites_with gcc-11 g++-11 g++-11 sites_conda bookworm
test_case full sites/conda-5.0-clang --timeout 3600 sites_with clang clang++ clang sites_conda trixie

sites_sid() {
    sites_begin
    "$SRC/contrib/debian-sid" "$SRC/contrib/check" --werror --unoptimised --no-unit-tests \
        "${sites_mpi_tests[@]}"
}
test_case full sites/open-mpi-6 --timeout 3600 sites_sid

sites_make_sysroot() {
    # shellcheck source=/dev/null
    make_debian_tree --variant=extract --arch=arm64 \
        "$(source /etc/os-release && echo "$VERSION_CODENAME")" "$PWD/root" libc6-dev \
        lib{openmpi,pmix,hwloc,event,ibverbs,rdmacm,boost,fmt,xxhash}-dev nlohmann-json3-dev
}

# The sysroot has none of the libraries of the tools, softhca and the tests.
sites_aarch64() {
    sites_begin g++-aarch64-linux-gnu mmdebstrap
    local root=$CACHE/aarch64/root
    cached aarch64 sites_make_sysroot
    build=$(build_folder aarch64)
    export PKG_CONFIG_SYSROOT_DIR=$root
    export PKG_CONFIG_LIBDIR=$root/usr/lib/aarch64-linux-gnu/pkgconfig
    PKG_CONFIG_LIBDIR+=:$root/usr/lib/aarch64-linux-gnu/openmpi/lib/pkgconfig
    CC="aarch64-linux-gnu-gcc --sysroot=$root" CXX="aarch64-linux-gnu-g++ --sysroot=$root" \
        configure_in "$build" --host=aarch64-linux-gnu --enable-werror --disable-tools CXXFLAGS=-O0
    make_in "$build" stage
    for library in libopenib mca_btl_openib mca_mtl_openib mca_osc_openib; do
        expect_output 'Machine: +AArch64' readelf -h "$build/stage/usr/local/lib/openib/$library.so"
    done
}
test_case full sites/aarch64 --timeout 1800 sites_aarch64

# Unpacked in another folder than it was built for, and used through its module file.
sites_rpm() {
    sites_begin rpm cpio environment-modules
    install_make_dist
    local name
    # shellcheck disable=SC2153 # the runner's variable
    name=$(sed -n 's/^PACKAGE_STRING = //p' "$BUILD/Makefile" | tr ' ' -)
    tar -czf "$name.tar.gz" --transform "s/^openib/$name/" openib
    CC='ccache gcc' CXX='ccache g++' rpmbuild -tb --nodeps --define "_topdir $PWD/rpm" \
        --define 'optflags -O0' "$name.tar.gz"
    mkdir moved
    rpm2cpio rpm/RPMS/*/"$name"-*.rpm | cpio -id -D moved
    install_use_module "$PWD/moved/usr" "$PWD/moved/usr/share/modulefiles"
}
test_case full sites/rpm --timeout 1800 sites_rpm
