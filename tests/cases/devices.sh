# shellcheck shell=bash
# Jobs with no transport parameter, on whatever the devices are and grant.
source "$SRC/tests/lib/connectx.sh"
source "$SRC/tests/lib/mpi_tests.sh"
source "$SRC/tests/lib/profiles.sh"

devices_traffic=(--expect 'send_messages,get_bytes' contact sizes.ping_pong sizes.unexpected
    rma.fence atomics.compare_swap_64 flow.flood_both_ways)

# devices_work FILE... [-- MPI_RUN-ARGS...]: a silent job, with one rank for each profile.
devices_work() {
    [[ " $* " == *' -- '* ]] || set -- "$@" --
    expect_output '^ok flow' with_profiles "$@" -- "${devices_traffic[@]}"
}

devices_shipped() {
    mpi_tests --profile "$SRC/contrib/softhca/profiles/$1.ini" --nodes na:1,nb:1 "${@:2}" -n 2 -- \
        --effort light "${devices_traffic[@]}"
}
for name in rc-only tiny mlx4-port2 roce iwarp mana; do
    mpi_case quick devices/$name devices_shipped $name
    mpi_case full devices/$name-hostile devices_shipped $name --hostile 3
done
for name in mlx4 mlx5 irdma bnxt_re cxgb4 two-rail; do
    mpi_case full devices/$name devices_shipped $name
done

mpi_case quick devices/mana-failover links_seeded mana 1
mpi_case full devices/mana-failovers --timeout 300 links_seeded mana 2 3 4

# Start-up.

devices_unknown_part_is_silent() {
    profile odd '[device novel_7]' 'vendor = 0xabcdef' 'part = 31337'
    devices_work odd odd
}
mpi_case both devices/unknown-part devices_unknown_part_is_silent

devices_none() {
    need_softhca
    local program=$BUILD/examples/pingpong
    export_component_path
    allow_oversubscription
    ! compgen -G '/sys/class/infiniband/*' >/dev/null || skip "this machine has an adapter"
    OMPI_MCA_btl=^tcp expect_output intact with_deadline 60 mpirun -n 2 "$program"
    expect_failure_once "^openib: $(hostname -s).*no verbs device.*ibverbs-providers" \
        with_deadline 60 mpirun --mca pml ob1 --mca btl openib,self -n 2 "$program"
}
test_case quick devices/none devices_none

devices_unusable() {
    profile shut '[device soft0]' 'open_error = EACCES'
    OMPI_MCA_btl=^tcp expect_success mpi_run --btl --profile "$SCRATCH/shut" -n 2 "$BUILD/examples/pingpong"
    expect_count 1 '^openib: .*soft0.*Permission denied.*other transports'
    need_large_registrations
    profile gap '[device soft0]' '[device soft1]' '[port 1]' 'state = down' '[device soft2]'
    export SOFTHCA_STATS=$SCRATCH/stats
    devices_work gap gap -- --mca btl_openib_stripe_threshold 16384
    (($(device_count reads soft0) > 0 && $(device_count reads soft2) > 0)) || fail "a good device was idle"
}
test_case quick devices/unusable devices_unusable

devices_filters() {
    profile two '[device soft0]' '[device soft1]'
    export SOFTHCA_STATS=$SCRATCH/stats
    devices_work two two -- --mca btl_openib_if_exclude soft0
    expect_equal 0 "$(device_count requests soft0)"
    expect_failure_once 'no usable port.*soft0.*if_exclude' with_profiles two two -- \
        --mca btl_openib_if_exclude soft0,soft1 -- contact
    expect_success with_profiles two two -- --mca btl_openib_if_include sfot0,soft1 \
        --mca btl_base_verbose 1 -- contact
    expect_count 1 '^openib: [^:]*: [^r].*sfot0'
    # The rank that accepts may not have looked up the other's card yet.
    expect_count 2 '^openib: .*connected rank . on [^ ]* \(soft1:1\) and rank .*MTU 4096.*udcm'
    grep -Eq '^openib: .*connected rank . on .*soft1:1.*soft1:1.*MTU 4096.*udcm' stderr ||
        fail "neither rank names both ports"
}
mpi_case quick devices/filters devices_filters

devices_forced_carrier() {
    devices_shipped roce --mca btl_openib_cpc_include "$1" \
        --mca btl_openib_receive_queues S,128,256:S,65536,64
}
for carrier in udcm rdmacm pmix; do
    mpi_case quick devices/carrier-$carrier devices_forced_carrier $carrier
done

devices_impossible_carrier() {
    profile ib '[device soft0]'
    expect_failure_once '^openib: .*btl_openib_cpc_include' with_profiles ib ib -- \
        --mca btl_openib_cpc_include rdmacm -- contact
}
mpi_case quick devices/impossible-carrier devices_impossible_carrier

# What the device grants.

devices_without_shared_receives() {
    profile none '[device soft0]' 'srq = no'
    profile refused '[device soft0]' 'srq = fails' 'ud = fails'
    profile full '[device soft0]'
    devices_work none refused full
}
mpi_case quick devices/no-srq devices_without_shared_receives

devices_rc_alone_on_ethernet() {
    profile no-ud '[device soft0]' 'transport = roce' 'ud = no'
    profile no-cm '[device soft0]' 'transport = roce' 'cm = no'
    devices_work no-ud no-ud no-cm
}
mpi_case full devices/carriers-differ devices_rc_alone_on_ethernet

devices_speed_codes() {
    profile hdr '[device soft0]' '[port 1]' 'speed = 64' 'width = 1'
    profile ndr '[device soft0]' '[port 1]' 'speed = 128' 'width = 16'
    profile odd '[device soft0]' '[port 1]' 'speed = 77' 'width = 5'
    devices_work hdr ndr odd
}
test_case full devices/speed-codes devices_speed_codes

devices_unlike_ends() {
    cp "$SRC/contrib/softhca/profiles/tiny.ini" tiny
    profile full '[device soft0]'
    expect_output '^ok flow' mpi_run -n 2 "$SRC/tests/lib/by-rank" 'SOFTHCA_PROFILE=tiny full' \
        'OMPI_MCA_btl_openib_receive_queues=P,1024,8 S,65536,32' \
        "$BUILD/tests/mpi/mpi_tests" --effort light "${devices_traffic[@]}"
}
mpi_case quick devices/unlike-ends devices_unlike_ends

devices_message_limit() {
    profile short '[device soft0]' 'max_msg_sz = 64k'
    mpi_tests --profile "$SCRATCH/short" --nodes na:1,nb:1 -n 2 -- sizes.ping_pong rma.fence
}
mpi_case quick devices/message-limit devices_message_limit

# devices_datagrams MPI_RUN-ARGS...: no peer gets a link.
devices_datagrams() {
    mpi_tests "$@" --mca btl_openib_use_datagrams 1 --mca btl_openib_promotion_threshold 1000000000 \
        -- --effort light --expect datagram_messages contact sizes.ping_pong collectives
}
for backend in classic extended; do
    mpi_case full devices/rxe-datagrams-$backend --guest '' with_backend $backend devices_datagrams -n 3
done

# Each host has two address handles, and four hosts to reach.
devices_few_address_handles() {
    profile few '[device soft0]' 'max_ah = 2' 'adapter_ahs = 2'
    devices_datagrams --profile "$SCRATCH/few" --nodes na:2,nb:2,nc:1,nd:1 -n 6
}
mpi_case full devices/few-address-handles devices_few_address_handles

devices_adaptive_routing() {
    profile adaptive '[device soft0]' 'vendor = 0x02c9' 'part = 4123' 'adaptive_routing = yes' \
        '[port 1]' 'active_mtu = 1024'
    export SOFTHCA_STATS=$SCRATCH/stats
    mpi_tests --profile "$SCRATCH/adaptive" --hostile 5 --nodes na:1,nb:1 -n 2 -- --effort light \
        "${devices_traffic[@]}" windows.model
    (($(device_count late_packets) > 0)) || fail "no packet was late"
}
mpi_case quick devices/adaptive-routing devices_adaptive_routing
mpi_case full devices/adaptive-routing-connectx on_connectx devices_adaptive_routing

# Flow control.

devices_flood() {
    export SOFTHCA_STATS=$SCRATCH/stats
    mpi_tests -n 8 --mca btl_openib_receive_queues "$1" --mca btl_openib_ib_rnr_retry "$2" -- \
        --seconds "$3" --expect credit_stalls flow.flood
    [[ $1 == S* ]] || expect_equal 0 "$(device_count rnrs)"
}
mpi_case quick devices/flood-per-peer devices_flood P,2048,16 0 0.3
mpi_case full devices/long-flood-per-peer devices_flood P,2048,16 0 10
mpi_case full devices/long-flood-shared devices_flood S,2048,16 7 10

devices_idle_beside_shared_memory() {
    export SOFTHCA_STATS=$SCRATCH/stats
    mpi_tests --shared-memory -n 2 -- --expect-zero connections sizes.ping_pong
    (($(device_count polls) < 40)) || fail "$(device_count polls) polls with no peer to serve"
    expect_equal 0 "$(device_count requests)"
}
mpi_case quick devices/idle-beside-shared-memory devices_idle_beside_shared_memory

# The connection manager chooses its ports without regard to TCP's, and soft iWARP needs both.
devices_tcp_ports_taken() {
    local range=/proc/sys/net/ipv4/ip_local_port_range
    # shellcheck disable=SC2064 # the range as it is now
    trap "echo $(tr '\t' ' ' <"$range") >$range" EXIT
    echo 40000 40599 >"$range"
    mkfifo taken
    python3 -c 'import signal, socket
held = [socket.create_server(("", port)) for port in range(40000, 40600, 2)]
print(flush=True)
signal.pause()' >taken &
    read -r <taken
    mpi_tests -n 8 -- contact.everyone
}
test_case full devices/siw-tcp-ports-taken --guest '--device siw' devices_tcp_ports_taken
