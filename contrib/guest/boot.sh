# shellcheck shell=bash disable=SC2154 # the variables come from /run/guest/settings
# The guest's init after the switch of root: sets up the devices, runs the command, powers off.
set -eE
trap 'echo "guest set-up failed at: $BASH_COMMAND"; /run/guest/busybox poweroff -f' ERR
export PATH=$rig/bin:$command_path:/usr/sbin:/sbin
source "$rig/network.sh"

load_modules rdma_ucm
if ((hosts == 1)); then load_modules dummy; else load_modules virtio_net; fi
if [[ $network == routed ]]; then load_modules veth; fi
if [[ $device == rxe ]]; then
    load_modules crc32_generic rdma_rxe
else
    load_modules crc32c_generic libcrc32c
    /run/guest/busybox insmod "$siw_module"
fi
set_up_network
chmod a+rw /dev/infiniband/*

for index in "${!writable[@]}"; do
    /run/guest/busybox mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000,cache=mmap \
        "write$index" "${writable[index]}"
done
# An unprivileged user must reach the source tree even if it is in a private home folder.
for parent in "$rig" "$folder"; do
    while parent=${parent%/*} && [[ -n $parent ]]; do
        [[ $(/run/guest/busybox stat -c %A "$parent") == *[xt] ]] || chmod a+x "$parent"
    done
done
ulimit -l unlimited
ulimit -n 65536

export HOME=/run/tmp TMPDIR=/run/tmp SHELL=/bin/bash
export GUEST_DEVICE=$device GUEST_HOSTS=$hosts GUEST_RAILS=$rails
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
# mpirun keeps to the control network, so that it outlives a rail.
export OMPI_MCA_plm_rsh_agent=guest-rsh OMPI_MCA_oob_tcp_if_include=control
export PRTE_MCA_plm_ssh_agent=guest-rsh PRTE_MCA_prte_if_include=control
# hwloc's plug-ins pull in X11, OpenCL and XML libraries, which are slow to load under emulation.
export HWLOC_PLUGINS_PATH=/run/guest

if ((hosts == 2)); then
    export GUEST_SHARED=/run/control/shared
    socat TCP4-LISTEN:514,bind="host$host",fork,reuseaddr EXEC:"guest-rsh --serve" &
    if ((host == 2)); then while :; do wait || sleep 1; done; fi
    until (: <>/dev/tcp/host2/514) 2>/dev/null; do sleep 0.2; done
fi

cd "$folder"
trap - ERR
set +e
# Through pipes, because a port cannot be opened again as /dev/stdout.
mkfifo -m 666 /run/guest/stdout /run/guest/stderr
ports=(/dev/vport*p[12])
cat /run/guest/stdout >"${ports[0]}" &
copiers=($!)
cat /run/guest/stderr >"${ports[1]}" &
copiers+=($!)
setsid --wait -- "${command[@]}" </dev/null >/run/guest/stdout 2>/run/guest/stderr
echo $? >/run/control/status

# What the command left running would hold the pipes open.
for process in /proc/[0-9]*; do
    [[ " 1 ${copiers[*]} " == *" ${process#/proc/} "* ]] || kill -KILL "${process#/proc/}"
done 2>/dev/null
wait "${copiers[@]}"
sync
echo b >/proc/sysrq-trigger
