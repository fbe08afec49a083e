# shellcheck shell=bash
# Finding the way to each peer, and connecting over it.
source "$SRC/tests/lib/mpi_tests.sh"
source "$SRC/tests/lib/profiles.sh"

paths_traffic=(--expect 'send_messages,get_bytes' contact sizes.ping_pong)

# paths_work FILE...: a silent job, with one rank for each profile.
paths_work() {
    expect_output '^ok sizes' with_profiles "$@" -- -- "${paths_traffic[@]}"
}

paths_roce=('[device soft0]' 'transport = roce' '[port 1]' 'drop_link_local = yes')

paths_gid_layouts() {
    profile irdma "${paths_roce[@]}" 'gid.0 = link-local v2' 'gid.1 = 10.0.0.1 v2'
    profile mlx5 "${paths_roce[@]}" 'gid.0 = link-local v1' 'gid.1 = link-local v2' \
        'gid.2 = 10.0.0.2 v1' 'gid.3 = 10.0.0.2 v2'
    profile holes "${paths_roce[@]}" 'gid.0 = empty' 'gid.1 = error' 'gid.7 = 10.0.0.3 v2'
    profile more-holes "${paths_roce[@]}" 'gid.0 = error' 'gid.11 = 10.0.0.4 v2'
    paths_work irdma mlx5 holes more-holes
    OMPI_MCA_btl_openib_gid_index=10.0.0.0/24 paths_work holes more-holes
}
test_case quick paths/gid-layouts paths_gid_layouts

paths_routed() {
    profile here "${paths_roce[@]}" 'segment = a' 'gid.0 = 10.0.1.1 v1' 'gid.1 = 10.0.1.1 v2'
    profile there "${paths_roce[@]}" 'segment = b' 'gid.0 = 10.9.2.1 v1' 'gid.1 = 10.9.2.1 v2'
    paths_work here there
}
test_case quick paths/routed paths_routed

# Each straight pair of ports leads to the other fabric, where a third process has the same LID.
paths_twin_fabrics() {
    profile straight '[device soft0]' '[port 1]' 'wire = a' 'lid = 1' '[port 2]' 'wire = b' 'lid = 2'
    profile swapped '[device soft0]' '[port 1]' 'wire = b' 'lid = 1' '[port 2]' 'wire = a' 'lid = 2'
    paths_work straight swapped
}
test_case quick paths/twin-fabrics paths_twin_fabrics

paths_triangle() {
    local corner
    for corner in 1:ab:ca 2:ab:bc 3:bc:ca; do
        IFS=: read -r host first second <<<"$corner"
        profile "$host" '[device soft0]' 'transport = roce' \
            '[port 1]' "wire = $first" "gid.0 = fd00:$first::$host v2" \
            '[port 2]' "wire = $second" "gid.0 = fd00:$second::$host v2"
    done
    expect_output '^ok collectives' with_profiles 1 2 3 -- -- contact.everyone collectives.all_to_all
}
test_case quick paths/triangle paths_triangle

paths_unequal_mtu() {
    profile small '[device soft0]' '[port 1]' 'active_mtu = 1024'
    profile large '[device soft0]'
    paths_work small large
}
test_case quick paths/unequal-mtu paths_unequal_mtu

paths_partitions() {
    profile second '[device soft0]' '[port 1]' 'pkeys = 0x7fff, 0x8042'
    profile third '[device soft0]' '[port 1]' 'pkeys = 0x7fff, 0x8007, 0x8042'
    profile apart '[device soft0]' '[port 1]' 'pkeys = 0x7fff, 0x8009'
    paths_work second third
    expect_failure_once '^openib: .*no path.*partition' with_profiles second apart -- -- contact
}
mpi_case quick paths/partitions paths_partitions

paths_adapters_before_second_ports() {
    profile four '[device soft0]' '[port 1]' '[port 2]' '[device soft1]' '[port 1]' '[port 2]'
    export SOFTHCA_STATS=$SCRATCH/stats
    expect_output '^ok sizes' with_profiles four four -- --mca btl_openib_max_rails 2 -- \
        --expect rail0_bytes,rail1_bytes --expect-zero rail2_bytes,rail3_bytes sizes.ping_pong
    (($(device_count reads soft0) > 0 && $(device_count reads soft1) > 0)) || fail "an adapter was idle"
}
mpi_case quick paths/adapters-before-second-ports paths_adapters_before_second_ports

paths_dead_end() {
    profile mute '[device soft0]' '[port 1]' 'silent = yes'
    expect_failure_once '^openib: .*rank . on .*soft0:1.*no answer.*reconnect_timeout' \
        with_profiles mute mute -- --mca btl_openib_reconnect_timeout 1 -- contact
}
mpi_case quick paths/dead-end paths_dead_end

paths_lossy_handshakes() {
    SOFTHCA_FAULTS='seed=5; datagram_loss rate=30%; datagram_repeat rate=30%; datagram_reorder rate=30%' \
        mpi_tests --hostile 5 -n 6 -- --effort light contact.everyone
}
test_case quick paths/lossy-handshakes paths_lossy_handshakes

paths_disconnect_events() {
    local when
    for when in early late never; do
        profile $when '[device soft0]' 'transport = iwarp' "cm_disconnect_event = $when"
        mpi_tests --profile "$SCRATCH/$when" --timeout 30 -n 3 -- contact.everyone exit.staggered
    done
}
mpi_case quick paths/disconnect-events paths_disconnect_events

paths_slow_manager() {
    profile slow '[device soft0]' 'transport = iwarp' 'cm_lookup_failures = 10%' 'cm_accept_delay_ms = 5000'
    mpi_tests --profile "$SCRATCH/slow" --timeout 380 -n 65 -- contact.rank_0
    profile hopeless '[device soft0]' 'transport = iwarp' 'cm_lookup_failures = 100%'
    expect_failure_once '^openib: .*rank . on .*ADDR_ERROR.*reconnect_timeout' \
        with_profiles hopeless hopeless -- --mca btl_openib_reconnect_timeout 2 -- contact
}
test_case full paths/slow-connection-manager --timeout 400 paths_slow_manager

# paths_staggered_exits RUNS [MPI_RUN-OPTION...]
paths_staggered_exits() {
    local run
    for ((run = 0; run < $1; run++)); do
        mpi_tests "${@:2}" --timeout 60 -n 3 --mca btl_openib_cpc_include rdmacm -- --seed $run \
            contact.everyone exit.staggered
    done
}
test_case full paths/staggered-exits --timeout 1800 \
    paths_staggered_exits 500 --profile "$SRC/contrib/softhca/profiles/iwarp.ini"

paths_in_guest() {
    mpi_tests -n 2 -- "${paths_traffic[@]}"
}
for device in rxe siw; do
    one=''
    [[ $device == siw ]] && one='--device siw '
    test_case full paths/$device-staggered-exits --timeout 900 --guest "${one% }" paths_staggered_exits 20
    for network in ipv6 routed; do
        test_case full paths/$device-$network --guest "$one--hosts 2 --network $network" paths_in_guest
    done
done
test_case full paths/rxe-one-subnet --guest '--hosts 2 --rails 2 --network one-subnet' paths_in_guest
test_case full paths/rxe-unequal-mtu --guest '--hosts 2 --mtu 1500,9000' paths_in_guest
