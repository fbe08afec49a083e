# shellcheck shell=bash
# The guests' kernel: Debian's 6.12 package, unpacked into the cache, with soft iWARP built for it.

boot_modules=(virtio_pci 9pnet_virtio 9p overlay virtio_console)
other_modules=(
    virtio_net dummy veth rdma_ucm rdma_rxe crc32_generic crc32c_generic libcrc32c
    sch_netem sch_ingress cls_matchall act_gact
)
# Debian 12 and a Debian 13 tree share the cache, and each can build modules only for its own kernel.
kernel_name=kernel-$(cat "${BASH_SOURCE[0]}" /etc/os-release | cksum | cut -d ' ' -f 1)

# dependencies PACKAGE PREFIX
dependencies() {
    { apt-cache depends "$1" 2>/dev/null || true; } | sed -n "s/^  Depends: \($2.*\)/\1/p"
}

# Debian 12 has 6.12 beside its default kernel; in Debian 13 it is the default.
kernel_package() {
    {
        dependencies linux-image-6.12-amd64 linux-image-
        dependencies linux-image-amd64 linux-image-6.12
    } | sed -n 1p
}

unpack_packages() {
    local file
    logged download.log apt-get -o APT::Sandbox::User="$(id -un)" download "$@"
    for file in *.deb; do dpkg-deb -x "$file" tree; done
}

# QEMU boots the bare kernel seconds sooner than one that has to decompress itself.
extract_vmlinux() {
    local sectors offset length decompress=(xz -dc)
    sectors=$(od -An -tu1 -j 497 -N 1 "$1")
    read -r offset length < <(od -An -tu4 -j 584 -N 8 "$1")
    dd if="$1" of=payload iflag=skip_bytes,count_bytes status=none bs=1M \
        skip=$(((sectors + 1) * 512 + offset)) count=$((length - 4))
    [[ $(od -An -tx1 -N 1 payload) == ' 28' ]] && decompress=(zstd -dc)
    "${decompress[@]}" <payload >vmlinux
}

# copy_modules FOLDER MODULE...: with their dependencies, decompressed.
copy_modules() {
    local folder=$1 file name
    mkdir -p "$folder"
    modprobe -C /dev/null -d tree -S "$release" --show-depends -a "${@:2}" |
        awk '$1 == "insmod" && !seen[$0]++ { sub(/^insmod /, ""); print }' |
        while read -r file; do
            name=$(basename "${file%.xz}")
            xz -dcf "$file" >"$folder/$name"
            echo "$name"
        done
}

make_kernel() {
    local package release module
    [[ -n $(kernel_package) ]] || update_package_lists
    package=$(kernel_package)
    [[ -n $package ]] || die "apt's sources offer no Linux 6.12 for amd64"
    release=${package#linux-image-}
    say "fetching Linux $release for the guests"
    unpack_packages "$package"
    [[ -d tree/lib ]] || ln -s usr/lib tree/lib
    depmod -b tree "$release"
    extract_vmlinux "tree/boot/vmlinuz-$release"
    copy_modules initramfs/modules "${boot_modules[@]}" >order
    mv order initramfs/modules/order
    for module in "${other_modules[@]}"; do copy_modules modules "$module" >"$module.order"; done
    mv ./*.order modules
    echo "$release" >release
    rm -rf tree payload ./*.deb
}

# Debian does not ship siw.ko.
make_soft_iwarp() {
    local release headers parts
    release=$(<"$CACHE/$kernel_name/release")
    say "building soft iWARP for Linux $release"
    mapfile -t parts < <(dependencies "linux-headers-$release" 'linux-\(headers\|kbuild\)-')
    ((${#parts[@]})) || die "apt no longer offers linux-headers-$release; delete $CACHE/$kernel_name"
    unpack_packages "linux-headers-$release" "${parts[@]}" linux-source-6.12
    xz -dc -T0 tree/usr/src/linux-source-6.12.tar.xz |
        tar -x --strip-components=4 linux-source-6.12/drivers/infiniband/sw/siw
    headers=$PWD/tree/usr/src/linux-headers-$release
    sed -i "s| /usr/src/| $PWD/tree/usr/src/|" "$headers/Makefile"
    logged build.log env -u MAKEFLAGS make -j "$(nproc)" -C "$headers" M="$PWD/siw" \
        CONFIG_RDMA_SIW=m CONFIG_DEBUG_INFO_BTF_MODULES= modules
    strip --strip-debug -o siw.ko siw/siw.ko
    rm -rf tree siw ./*.deb
}
