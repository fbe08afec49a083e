#!/bin/sh
# Generates ./configure in a git clone. Release tarballs already have it.
set -eu
cd "$(dirname "$0")"
for need in autoreconf:autoconf automake:automake libtoolize:libtool pkg-config:pkg-config; do
    if ! command -v "${need%:*}" >/dev/null; then
        echo "autogen.sh: ${need%:*} is missing; install the Debian package ${need#*:}" >&2
        exit 1
    fi
done
autoreconf --force --install
