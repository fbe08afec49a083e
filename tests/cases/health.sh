# shellcheck shell=bash disable=SC2016,SC2317 # jq's variables; functions called by name
# The account of link health, stopped ranks, and the end-of-job summary.
source "$SRC/tests/lib/mpi_tests.sh"
source "$SRC/tests/lib/profiles.sh"
source "$SRC/tests/lib/watched.sh"

health_time='[0-9]{4}-[0-9-]{5}T[0-9:.]{12}[+-][0-9:]{5}'
health_file=(--mca btl_openib_health_file events-%h.jsonl)

# health_events JQ-FILTER: it is true of the array of all hosts' events.
health_events() {
    cat events-*.jsonl 2>/dev/null | jq -e -s "$1" >/dev/null
}

# health_has KIND [COUNT]
health_has() {
    health_events "map(select(.event == \"$1\")) | length >= ${2-1}"
}

# health_second_port KEY...: two rails, of which the second has these keys for rank 1.
health_second_port() {
    profile odd.ini '[device soft0]' '[port 1]' 'wire = rail0' '[device soft1]' '[port 1]' 'wire = rail1' "$@"
    WATCHED_WRAPPER=("$SRC/tests/lib/by-rank" "SOFTHCA_PROFILE=two-rail.ini odd.ini")
    cp "$SRC/contrib/softhca/profiles/two-rail.ini" .
}

health_every_outage() {
    need_softhca
    cat >syslog.c <<'END'
#include <stdarg.h>
#include <stdio.h>
#define APPEND FILE* file = fopen("syslog", "a"); va_list rest; va_start(rest, format); \
    fprintf(file, "%d ", level); vfprintf(file, format, rest); fputc('\n', file); fclose(file)
void syslog(int level, const char* format, ...) { APPEND; }
void __syslog_chk(int level, int flag, const char* format, ...) { APPEND; }
END
    mpicc -shared -fPIC -o syslog.so syslog.c
    SOFTHCA_FAULTS=$(printf 'qp_error after=%d rank=0; ' {40..440..40}) watched_start 2 --nodes na:1,nb:1 \
        -x LD_PRELOAD="$PWD/syslog.so" "${health_file[@]}" --mca btl_openib_health_syslog 1 -- chat 64
    eventually health_has recovery 11
    expect_success watched_shows '.hosts[0].ranks[0] | .health.outage == 11 and
        .outages == [{port: "soft0:1", count: 11}] and (.events | length) == 22'
    watched_succeeds
    expect_count 1 "^openib: na: $health_time: the link between rank 0 on na \(soft0:1\) and rank 1 on nb \(soft0:1\) failed"
    expect_count 1 "^openib: na: $health_time: recovered the connection"
    expect_count 1 '^openib: na: link health, total .*: 11 outages, 11 recoveries; .* on soft0:1 to nb soft0:1 \(11\)'
    expect_count 3 '^openib: '
    expect_success health_events 'length == 22 and all(.local.host == "na" and .remote.host == "nb" and
        .remote.port == "soft0:1" and .cause != "" and (.time | test("^20")))'
    expect_equal '11 11' "$(grep -c '^12 openib: job .* failed' syslog) $(grep -c '^13 .* recovered' syslog)"
}
mpi_case quick health/every-outage health_every_outage

# The adapter retries for 2 s of the 3, which are part of the pause.
health_whole_pause() {
    need_softhca
    SOFTHCA_FAULTS='port_silent after=40 ms=3000 rank=0' watched_start 2 "${health_file[@]}" \
        --mca btl_openib_ib_timeout 16 -- chat 64
    eventually health_has recovery
    watched_succeeds
    expect_success health_events 'map(select(.event == "recovery").pause_s) | max > 2.2'
}
test_case quick health/whole-pause health_whole_pause

health_dead_rail() {
    health_second_port 'silent = yes'
    watched_start 2 --nodes na:1,nb:1 "${health_file[@]}" -- chat 1048576
    eventually health_has dead_rail 2
    watched_succeeds
    expect_count 1 '^openib: na: .* rail between rank 0 on na \(soft1:1\) and rank 1 on nb \(soft1:1\) is dead'
    expect_count 2 'link health, total .*: 1 dead rail;'
}
mpi_case quick health/dead-rail health_dead_rail

health_port_at_lower_speed() {
    health_second_port 'speed = 8'
    watched_start 2 --nodes na:1,nb:1 "${health_file[@]}" -- chat 1048576
    eventually health_has slow_rail
    watched_succeeds
    expect_count 1 'is degraded: soft1:1 on nb runs at 40 Gb/s, and the other ports at 100'
}
test_case quick health/port-at-lower-speed health_port_at_lower_speed

health_rail_below_its_speed() {
    health_second_port 'bytes_per_second = 200k'
    watched_start 2 --nodes na:1,nb:1 "${health_file[@]}" -- chat 1048576
    eventually health_has slow_rail
    watched_succeeds
    expect_success health_events 'all(.event == "slow_rail" and .local.port == "soft1:1")'
}
test_case full health/rail-below-its-speed health_rail_below_its_speed

health_file_cannot_be_written() {
    expect_success mpi_run --mca btl_openib_health_file no/such/folder -n 2 "$BUILD/examples/pingpong"
    expect_count 1 '^openib: .*cannot write to ".*no/such/folder" \(btl_openib_health_file\)'
}
test_case quick health/file-cannot-be-written health_file_cannot_be_written

# health_stopped MODE MPI_RUN-ARGS...: rank 1 stays stopped for twice the timeout after the notice.
health_stopped() {
    # shellcheck disable=SC2086 # a mode and its argument
    watched_start 2 --nodes na:1,nb:1 --mca btl_openib_reconnect_timeout 1 "${@:2}" -- $1
    kill -STOP "$(<pid.1)"
    [[ $1 != late ]] || touch go
    eventually grep -q '^openib: ' job.err
    sleep 2
    kill -CONT "$(<pid.1)" || fail "the job has ended: $(<job.err)"
    watched_succeeds
    expect_count 1 '^openib: na: .*rank 0 on na goes on waiting for rank 1 on nb, which seems to be stopped'
    expect_count 1 '^openib: '
}
mpi_case quick health/stopped-before-contact health_stopped late
mpi_case quick health/stopped-with-a-link health_stopped 'stream'
test_case full health/stopped-on-datagrams health_stopped late --mca btl_openib_use_datagrams 1
test_case full health/stopped-without-pmix-carrier health_stopped late --mca btl_openib_cpc_include udcm
test_case full health/stopped-on-iwarp health_stopped late --profile "$SRC/contrib/softhca/profiles/iwarp.ini"

health_running_but_unreachable() {
    profile silent.ini '[device soft0]' "$@" '[port 1]' 'silent = yes'
    touch go
    capture mpi_run --nodes na:1,nb:1 --profile "$PWD/silent.ini" --timeout 60 \
        --mca btl_openib_reconnect_timeout 2 -n 2 "$BUILD/tests/mpi/mpi_watched" late
    ((STATUS != 0 && STATUS != 124)) || fail "status $STATUS"
    grep -q 'No path worked for 2 s .* The peer is running' stderr || fail "the peer was not called running"
}
mpi_case quick health/running-but-unreachable health_running_but_unreachable
test_case full health/running-but-unreachable-iwarp health_running_but_unreachable 'transport = iwarp'

# With the default timeouts, so only an immediate answer beats the deadline.
health_forbidden() {
    touch go
    capture mpi_run --timeout 50 "$@"
    ((STATUS != 0 && STATUS != 124)) || fail "status $STATUS"
    expect_count 1 '^openib: .*Permission denied: .* has called setuid, setgid'
    expect_count 1 '^openib: '
}
health_verb_forbidden() {
    need_softhca
    local fault
    # The first three changes of state are those of the UD queue pair, in MPI_Init.
    for fault in 'fail_post op=datagram' 'fail_post op=send' 'fail_modify_qp after=3'; do
        SOFTHCA_FAULTS="$fault errno=EACCES count=always rank=1" \
            health_forbidden -n 2 "$BUILD/tests/mpi/mpi_watched" late
    done
}
mpi_case quick health/verb-forbidden health_verb_forbidden
test_case full health/rxe-setgid --guest '' health_forbidden -n 2 "$BUILD/tests/mpi/mpi_watched" setgid

# 18 ranks make a tree of three levels.
health_summary_json() {
    touch go
    expect_success mpi_run --mca btl_openib_summary JSON -n "$1" "$BUILD/tests/mpi/mpi_watched" chat 64
    mv stderr summary.jsonl
    expect_success jq -e -s --argjson size "$1" 'map(select(.summary == "rank")) as $ranks |
        ($ranks | map(.rank) | sort) == [range($size)] and all($ranks[]; .peers.linked + .peers.ring > 0) and
        (map(select(.summary == "job")) | length == 1 and (.[0] | .ranks_counted == $size and
            .counters.send_bytes == ($ranks | map(.counters.send_bytes) | add) and .counters.send_bytes > 0))' \
        summary.jsonl
}
mpi_case quick health/summary-json health_summary_json 3
mpi_case full health/summary-of-many health_summary_json 18

health_summary_total() {
    expect_success mpi_run --nodes na:1,nb:1 --mca btl_openib_summary total -n 2 "$BUILD/examples/pingpong"
    expect_count 1 '^openib: na: all 2 ranks: peers: 2, of which 2 linked'
    expect_count 0 '^openib: .*: rank [01]'
    expect_success mpi_run --mca btl_openib_close_timeout 0.5 -n 2 "$SRC/tests/lib/by-rank" \
        'OMPI_MCA_btl_openib_summary=1 0' "$BUILD/examples/pingpong"
    expect_count 1 '^openib: .*: rank 0: ports: '
    expect_count 1 '^openib: .*: 1 of 2 ranks: ports: '
}
mpi_case quick health/summary-total health_summary_total

# What the verbose output tells one by one, the summary adds up for each peer.
health_summary_by_peer() {
    need_softhca
    local options=(--mca btl_openib_verbose 1 --mca btl_openib_idle_link_timeout 0.2)
    watched_start 2 "${options[@]}" --mca btl_openib_summary 1 -- late-again
    eventually watched_shows 'all(.hosts[0].ranks[]; .peers[0].parkings == 1)'
    watched_succeeds
    grep -Eq 'rank 0: parked rank 0 on .* and rank 1 on ' stderr || fail "no parking was traced"
    expect_count 1 ': rank 0: parkings by peer: rank 1 \([1-9]\)$'
    SOFTHCA_FAULTS='datagram_loss rate=20%' watched_start 2 "${options[@]}" --mca btl_openib_summary json \
        --mca btl_openib_use_datagrams 1 --mca btl_openib_promotion_threshold 1000000 -- chat 64
    eventually grep -q 'rank 0: no acknowledgement, sending again' job.err
    watched_succeeds
    grep '^{' stderr >summary.jsonl
    expect_success jq -e -s 'map(select(.rank == 0))[0] | .counters.retransmissions as $all | $all > 0 and
        (.peer_list | map(del(.job))) == [{rank: 1, state: "datagrams", parkings: 0, retransmissions: $all}]' \
        summary.jsonl
}
mpi_case quick health/summary-by-peer health_summary_by_peer
