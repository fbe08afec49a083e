# shellcheck shell=bash disable=SC2034 # used by the scripts that source this
# The Debian packages that the scripts in contrib install, by purpose.

build_packages=(
    autoconf automake libtool make ccache pkgconf g++ gfortran
    libopenmpi-dev openmpi-bin libpmix-dev libhwloc-dev libevent-dev
    libibverbs-dev librdmacm-dev ibverbs-providers
    libboost-dev libcli11-dev libfmt-dev libinih-dev libxxhash-dev nlohmann-json3-dev
)

test_packages=(
    libboost-context-dev libgtest-dev librapidcheck-dev
    ibverbs-utils rdmacm-utils perftest iproute2 procps jq
    hpcc netpipe-openmpi python3-mpi4py python3-numpy
)

full_test_packages=(
    environment-modules eztrace gnuplot-nox lammps libarmci-mpi-dev libcoarrays-openmpi-dev
    libjemalloc2 libtcmalloc-minimal4 nwchem-openmpi ocl-icd-opencl-dev otf2-tools pocl-opencl-icd
    prometheus slurm-wlm tmux
)

guest_packages=(qemu-system-x86 busybox-static cpio kmod xz-utils zstd elfutils iproute2 socat)

# For a test in a guest. The Debian trees, where CI runs no guest, are made without it.
go_packages=(golang-go)

# For the tests that count instructions. CI runs none of them in the Debian trees.
counting_packages=(valgrind)

fuzz_packages=(clang libclang-rt-dev)

lint_packages=(git clang-format clang-tidy libclang-rt-dev shellcheck mypy)
