EXTRA_DIST += contrib/guest/run contrib/guest/init contrib/guest/boot.sh contrib/guest/kernel.sh \
    contrib/guest/network.sh contrib/guest/bin
