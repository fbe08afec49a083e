# shellcheck shell=bash
# softhca itself, and other people's programs running on it unmodified.

softhca_profiles=$SRC/contrib/softhca/profiles

# This program holds its own copy of softhca, so nothing is preloaded.
softhca_own_tests() {
    [[ -x $BUILD/tests/verbs/softhca_test ]] || skip "needs the Debian package libgtest-dev"
    expect_success "$BUILD/tests/verbs/softhca_test" --gtest_brief=1
}
test_case quick softhca/behaviour softhca_own_tests

# softhca_await COMMAND...: until it succeeds, within the case's timeout.
softhca_await() {
    until "$@"; do sleep 0.02; done
}

softhca_is_listening() {
    [[ -n $(ss -Hltn "sport = $1") ]]
}

# Below the ephemeral range.
softhca_free_port() {
    local port=$((20000 + SRANDOM % 10000))
    while softhca_is_listening "$port"; do port=$((port + 1)); done
    echo "$port"
}

softhca_device_tools() {
    need_softhca
    need_command ibv_devinfo ibverbs-utils
    expect_output '^ +soft0\s+[0-9a-f]{16}$' on_device ibv_devices
    local profile
    for profile in "$softhca_profiles"/*.ini; do
        SOFTHCA_PROFILE=$profile expect_output PORT_ACTIVE on_device ibv_devinfo -v
    done
    SOFTHCA_PROFILE=$softhca_profiles/mlx4-port2.ini expect_silent on_device ibv_devinfo
    expect_count 6 '^\s*(hca_id:\s+mlx4_0|vendor_id:\s+0x02c9|vendor_part_id:\s+25418|state:\s+PORT_DOWN.*|port_lid:\s+28|active_mtu:\s+2048.*)$'
}
test_case quick softhca/device-tools softhca_device_tools

# Controls act on the calling process, so a thread is slipped into the watcher to pull its cable.
softhca_asyncwatch() {
    need_softhca
    need_command ibv_asyncwatch ibverbs-utils
    cat >cable.c <<'END'
#include <pthread.h>
#include <unistd.h>
#include "contrib/softhca/softhca.h"
static void* pull(void* unused) {
    while (softhca_counter("live_contexts", NULL, 0) == 0) usleep(1000);
    softhca_set_link("soft0", 1, SOFTHCA_LINK_DOWN);
    softhca_set_link("soft0", 1, SOFTHCA_LINK_UP);
    return unused;
}
__attribute__((constructor)) static void start(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, pull, NULL);
}
END
    cc -shared -fPIC -pthread -I"$SRC" -o cable.so cable.c
    LD_LIBRARY_PATH=$COMPONENTS LD_PRELOAD='libsofthca.so ./cable.so' ibv_asyncwatch >events &
    softhca_await grep -qs PORT_ACTIVE events
    expect_equal 'IBV_EVENT_PORT_ERR IBV_EVENT_PORT_ACTIVE' "$(grep -o 'IBV_\w*' events | xargs)"
}
test_case quick softhca/asyncwatch --timeout 30 softhca_asyncwatch

# softhca_pair REGEX PROGRAM [ARG...]: a server, and a client that prints a matching line.
softhca_pair() {
    local port server
    port=$(softhca_free_port)
    on_device "${@:2}" -p "$port" &
    server=$!
    until softhca_is_listening "$port"; do
        kill -0 "$server"
        sleep 0.02
    done
    expect_success on_device "${@:2}" -p "$port" 127.0.0.1
    expect_count 1 "$1"
    expect_count 0 'invalid data'
    wait "$server"
}

softhca_pingpongs() {
    need_softhca
    need_command ibv_rc_pingpong ibverbs-utils
    local kind
    for kind in rc ud srq; do
        softhca_pair '^50 iters in' "ibv_${kind}_pingpong" --chk --iters 50
        SOFTHCA_PROFILE=$softhca_profiles/roce.ini SOFTHCA_HOSTILE=1 \
            softhca_pair '^50 iters in' "ibv_${kind}_pingpong" --chk --iters 50 --events -g 3
    done
}
test_case quick softhca/pingpongs softhca_pingpongs

softhca_perftest() {
    need_softhca
    need_command ib_write_lat perftest
    local operation
    for operation in send write read atomic; do
        softhca_pair '^ [28] +20 +[0-9.]+ ' "ib_${operation}_lat" -F -n 20
    done
}
test_case quick softhca/perftest softhca_perftest

# softhca_sum COUNTER: over the processes in the file `stats`.
softhca_sum() {
    grep '"scope":"process"' stats | grep -Po "\"$1\":\K\d+" | awk '{ n += $1 } END { print n }'
}

# softhca_peer_transport MPIRUN-ARGS...: plain mpirun, with checked data in both directions.
softhca_peer_transport() {
    need_softhca
    need_no_memlock_limit
    allow_oversubscription
    expect_output '^ *1048576 ' with_deadline 60 as-softhca-root mpirun -n 2 "$@" \
        -x "SOFTHCA_STATS=$PWD/stats" -x "LD_LIBRARY_PATH=$COMPONENTS" -x LD_PRELOAD=libsofthca.so \
        "$PREFIX/bin/openib_perftest" --tests latency --sizes 8,16k,1M --seconds 0.002
    (($(softhca_sum bytes) > 4 << 20)) || fail "the data did not cross softhca"
}

softhca_stock_openib() {
    need_series 4.1
    softhca_peer_transport --mca pml ob1 --mca btl openib,self --mca btl_openib_allow_ib 1
}
test_case quick softhca/stock-openib softhca_stock_openib

test_case quick softhca/ucx softhca_peer_transport --mca pml ucx --mca btl self \
    --mca pml_ucx_tls any --mca pml_ucx_devices any -x UCX_TLS=rc_verbs,ud_verbs,self

# softhca_segments_of PID
softhca_segments_of() {
    awk -v pid="$1" '$5 == pid { n++ } END { print n + 0 }' /proc/sysvipc/shm
}

softhca_has_no_segment() {
    (($(softhca_segments_of "$1") == 0))
}

# Other programs use /dev/shm meanwhile, so what counts is what these two have mapped or open.
softhca_killed_job() {
    need_softhca
    need_command ibv_rc_pingpong ibverbs-utils
    local port pids=() pid
    port=$(softhca_free_port)
    local program=(env "LD_LIBRARY_PATH=$COMPONENTS" LD_PRELOAD=libsofthca.so
        stdbuf -oL ibv_rc_pingpong --events --iters 1000000000 -p "$port")
    "${program[@]}" &
    pids+=($!)
    softhca_await softhca_is_listening "$port"
    "${program[@]}" 127.0.0.1 >client &
    pids+=($!)
    softhca_await grep -qs 'remote address' client
    expect_equal 1 "$(softhca_segments_of "${pids[0]}")"
    for pid in "${pids[@]}"; do
        expect_success cat "/proc/$pid/maps" <(readlink "/proc/$pid"/fd/*)
        expect_count 0 /dev/shm
    done
    kill -KILL "${pids[@]}"
    softhca_await softhca_has_no_segment "${pids[0]}"
}
test_case quick softhca/killed-job --timeout 30 softhca_killed_job

softhca_unprivileged() {
    need_softhca
    cp "$COMPONENTS/libsofthca.so" .
    chmod a+rx . libsofthca.so
    local user=()
    ((EUID != 0)) || user=(setpriv --reuid nobody --regid nogroup --clear-groups)
    COMPONENTS=. softhca_pair '^50 iters in' "${user[@]}" ibv_rc_pingpong --chk --iters 50
}
test_case quick softhca/unprivileged softhca_unprivileged

softhca_counters() {
    need_softhca
    SOFTHCA_STATS=$PWD/stats softhca_pair '^50 iters in' ibv_rc_pingpong --iters 50 --size 1000
    local expected
    for expected in doorbells:100 requests:100 sends:100 writes:0 bytes:100000 completions:200 \
        registrations:2 live_mrs:0; do
        expect_equal "$expected" "${expected%:*}:$(softhca_sum "${expected%:*}")"
    done
    expect_equal 2 "$(grep -c '"commands":5,.*"device":"soft0".*"scope":"device"' stats)"
}
test_case quick softhca/counters softhca_counters

# softhca_verbs_in NM-OPTION FILE...
softhca_verbs_in() {
    nm -D "$@" | grep -Po ' \K_?(ibv|rdma)_\w+' | sort -u
}

# A verb that softhca leaves out reaches the real library, which crashes on softhca's objects.
softhca_covers_our_verbs() {
    softhca_verbs_in --undefined-only "$COMPONENTS"/*.so "$PREFIX/bin/openib_info" >used
    softhca_verbs_in --defined-only "$COMPONENTS/libsofthca.so" >defined
    expect_success grep -x ibv_open_device used
    expect_equal '' "$(comm -23 used defined | grep -Ev '_str$|_to_(mult|mbps|rate)$' || true)"
}
test_case quick softhca/covers-our-verbs softhca_covers_our_verbs

softhca_bad_settings() {
    need_softhca
    printf '%s\n' 'version = 1' '[device soft0]' 'max_sge = many' >bad.ini
    printf '%s\n' 'version = 2' >newer.ini
    SOFTHCA_PROFILE=bad.ini expect_failure_once 'bad.ini:3: max_sge: "many"' on_device ibv_devices
    SOFTHCA_PROFILE=newer.ini expect_failure_once 'newer.ini:1: version' on_device ibv_devices
    SOFTHCA_PROFILE=none.ini expect_failure_once 'none.ini.*No such file' on_device ibv_devices
    SOFTHCA_PROFILE=/dev/zero expect_failure_once 'zero: .*at most 4 MiB' on_device ibv_devices
    SOFTHCA_FAULTS='drop soon=1' expect_failure_once 'SOFTHCA_FAULTS.*"soon"' on_device ibv_devices
    SOFTHCA_HOSTILE=yes expect_failure_once 'SOFTHCA_HOSTILE.*number' on_device ibv_devices
}
test_case quick softhca/bad-settings softhca_bad_settings
