# shellcheck shell=bash disable=SC2016 # commands for inner shells
# Finding devices, choosing paths, and running on whatever an adapter grants.

fabric_profiles=$SRC/contrib/softhca/profiles
fabric_traffic=(--effort light --expect send_messages contact.both_ways sizes.ping_pong)
fabric_workout=("${fabric_traffic[@]}" sizes.unexpected flow.flood_both_ways rma.fence
    atomics.fetch_add_64)

# fabric_profile NAME LINE...: writes the softhca profile NAME.ini.
fabric_profile() {
    need_softhca
    printf '%s\n' 'version = 1' "${@:2}" >"$1.ini"
}

# fabric_job MPI_RUN-ARGS...: checked traffic of all sizes.
fabric_job() {
    mpi_run "$@" "$BUILD/tests/mpi/mpi_tests" "${fabric_traffic[@]}"
}

# fabric_hosts 'NAME...' [MPI_RUN-ARG...]: fabric_job with one rank on each of these pretend hosts,
# which has the profile NAME.ini and the variables in NAME.env.
fabric_hosts() {
    local hosts
    read -ra hosts <<<"$1"
    fabric_job --nodes "$(IFS=, && echo "${hosts[*]/%/:1}")" "${@:2}" -n ${#hosts[@]} \
        bash -c 'set -a; SOFTHCA_PROFILE=$0/$HOSTNAME.ini; [[ ! -f $0/$HOSTNAME.env ]] ||
            source "$0/$HOSTNAME.env"; exec "$@"' "$SCRATCH"
}

# fabric_traced COMMAND...: it succeeds, and its jobs print their paths.
fabric_traced() {
    OMPI_MCA_btl_base_verbose=30 expect_success "$@"
}

# fabric_paths_match REGEX: the last command printed paths, and all of them match.
fabric_paths_match() {
    grep -q 'connected.*carrier' stderr || fail "no path was printed"
    if grep 'connected.*carrier' stderr | grep -Ev -- "$1"; then fail "a path does not match: $1"; fi
}

# fabric_used_ports: those that carried bytes, from the file of SOFTHCA_STATS=stats.
fabric_used_ports() {
    need_command jq jq
    jq -r 'select(.scope == "port" and .bytes > 0) | "\(.device):\(.port)"' stats | sort -u | xargs
}

# openib_info

fabric_info_text() {
    export SOFTHCA_PROFILE=$fabric_profiles/mlx4-port2.ini
    need_softhca
    expect_output '^mlx4_0  vendor 0x02c9, part 25418' on_device openib_info
    expect_count 1 'mlx4_0:1  not used: the link is down'
    expect_count 1 'mlx4_0:2  used'
    expect_count 1 'active, InfiniBand, 100 Gb/s, MTU 2048, LID 28'
    expect_count 1 '^Locked memory: '
}
test_case quick fabric/info-text fabric_info_text

fabric_info_json() {
    need_command jq jq
    fabric_profile a '[device a]' 'max_inline = 96' 'srq = fails' '[device b]' 'transport = roce' \
        '[device c"]' 'open_error = EACCES'
    export SOFTHCA_PROFILE=a.ini OMPI_MCA_btl_openib_if_exclude=a
    expect_silent on_device openib_info --json --gid-index 3
    expect_equal '[false,true,false]' "$(jq -c '[.devices[].used]' stdout)"
    expect_equal '[96,0]' "$(jq -c '.devices[0].limits | [.inline_bytes, .shared_receive_depth]' stdout)"
    expect_equal '[3]' "$(jq -c '[.devices[1].ports[0].gids[] | select(.used).index]' stdout)"
    expect_count 2 'left out by btl_openib_if_exclude'
    expect_count 1 'Permission denied.*/dev/infiniband'
    expect_silent on_device openib_info --json --if-exclude b
    expect_equal '[true,false,false]' "$(jq -c '[.devices[].used]' stdout)"
}
test_case quick fabric/info-json fabric_info_json

fabric_info_refusals() {
    fabric_profile none
    SOFTHCA_PROFILE=none.ini expect_failure_once 'No RDMA device' on_device openib_info
    expect_equal 1 "$STATUS"
    expect_failure_once 'Warning: .*"soft9" matches no' on_device openib_info --if-include soft9
    expect_failure_once 'btl_openib_mtu.*1500' on_device openib_info --mtu 1500
    expect_equal 2 "$STATUS"
}
test_case quick fabric/info-refusals fabric_info_refusals

fabric_info_in_guest() {
    expect_output "${DEVICE}0:1  used" openib_info
    expect_count 1 'GID .*: 10\.1\.0\.1/24, (RoCE v2|iWARP) on rail0$'
}
test_case full fabric/info-rxe --guest '' fabric_info_in_guest
test_case full fabric/info-siw --guest '--device siw' fabric_info_in_guest

fabric_smallest_device() {
    expect_output '^ok ' mpi_run --profile "$fabric_profiles/tiny.ini" -n 2 \
        "$BUILD/tests/mpi/mpi_tests" "${fabric_workout[@]}"
}
test_case quick fabric/smallest-device fabric_smallest_device
