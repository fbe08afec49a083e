# shellcheck shell=bash
# openib_perftest, and the benchmark that drives it. No case depends on how fast the machine is.

source "$SRC/tests/lib/mpi_tests.sh"

# perftest_check_json FILE PYTHON-EXPRESSION, about `report`
perftest_check_json() {
    need_command python3 python3
    python3 -c "import json, sys; report = json.load(open(sys.argv[1])); sys.exit(not ($2))" "$1" ||
        fail "not true of $1: $2"
}

perftest_tables() {
    expect_output '^Latency' mpi_run -n 3 openib_perftest --sizes 64KiB,13,8,1m --seconds 0.002
    expect_count 1 'rank 0 on .*, rank 2 on'
    expect_count 1 '^Transport: openib MTL$'
    expect_count 1 '^Hint: ranks on one host talk through the adapter, .*; add (vader|sm) to btl\.$'
    expect_equal '8 13 65536 1048576 8 13 65536 1048576 8' \
        "$(awk '$1 ~ /^[0-9]+$/ { print $1 }' stdout | xargs)"
}
test_case quick perftest/tables perftest_tables

perftest_json() {
    expect_silent mpi_run -n 2 openib_perftest --json --sizes 8 --depths 200 --seconds 0.002 \
        --tests memory,latency,bandwidth,rate,thread-rate,matching,one-sided,locked-put,windows
    perftest_check_json stdout '[f["name"] for f in report["figures"] if f["value"] > 0] ==
        """memory latency bandwidth rate thread-rate matching put get fetch-and-op locked-put
        strided-accumulate put-bandwidth get-bandwidth computing-target computing-adapter""".split()'
}
test_case quick perftest/json perftest_json

perftest_wrong_data() {
    cat >corrupt.c <<'END'
#include <mpi.h>
#include <stdlib.h>
int MPI_Recv(void* data, int count, MPI_Datatype type, int from, int tag, MPI_Comm comm,
             MPI_Status* status) {
    int result = PMPI_Recv(data, count, type, from, tag, comm, status), rank;
    PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (rank == 1 && count > 0) ((char*)data)[atoi(getenv("WRONG_BYTE"))] ^= 1;
    return result;
}
END
    mpicc -shared -fPIC -o corrupt.so corrupt.c
    local place
    for place in '3:0 to 7' '50:48 to 55' '99:96 to 99'; do
        expect_failure_once "rank 1 on .*: wrong data from rank 0 in bytes ${place#*:} of .* 100" \
            mpi_run -n 2 -x LD_PRELOAD=./corrupt.so -x "WRONG_BYTE=${place%:*}" \
            openib_perftest --tests latency --sizes 100 --seconds 0.002
    done
}
test_case quick perftest/wrong-data perftest_wrong_data

perftest_bad_requests() {
    export OMPI_MCA_odls_base_sigkill_timeout=0
    expect_failure_once 'latncy not in' mpi_run -n 2 openib_perftest --tests latncy
    expect_failure_once 'sizes.*not in range \[?8' mpi_run -n 2 openib_perftest --sizes 4
    expect_failure_once 'needs two ranks' mpi_run -n 1 openib_perftest
    expect_failure_once 'needs two hosts' mpi_run -n 2 openib_perftest --pairs
}
test_case quick perftest/bad-requests perftest_bad_requests

# The port of the last node is so slow that no load makes another look like it.
perftest_pairs() {
    need_softhca
    printf '%s\n' 'version = 1' '[device soft0]' '[port 1]' 'latency_us = 20000' >slow.ini
    # shellcheck disable=SC2016 # for each rank's shell
    mpi_run --nodes na:2,nb:1,nc:1 -n 4 sh -c \
        '[ "$(uname -n)" != nc ] || export SOFTHCA_PROFILE="$0"; exec "$@"' "$PWD/slow.ini" \
        openib_perftest --pairs --seconds 0.002 "$@"
}

perftest_slow_link() {
    expect_success perftest_pairs
    expect_count 1 '^Tested 3 of 3 links'
    expect_count 2 '^Slow link: '
    expect_count 2 '^Slow link: n[ab] - nc: '
    expect_count 1 '^Every link of nc is slow'
    expect_count 1 '^nc +2 # # +$'
}
test_case quick perftest/slow-link perftest_slow_link

perftest_slow_link_json() {
    expect_success perftest_pairs --json
    perftest_check_json stdout 'len(report["links"]) == 3 and
        all(link["slow"] == ("nc" in link["hosts"]) for link in report["links"])'
}
test_case full perftest/slow-link-json perftest_slow_link_json

# perftest_rails 'KEY...' NODES ARGS...: two rails, of which the second has these keys on nb.
perftest_rails() {
    need_softhca
    need_large_registrations
    cp "$SRC/contrib/softhca/profiles/two-rail.ini" usual.ini
    printf '%s\n' "$1" | cat usual.ini - >nb.ini
    local nodes=$2
    mpi_run --nodes "${nodes// /:1,}:1" -n "$(wc -w <<<"$nodes")" "$SRC/tests/lib/by-rank" \
        'SOFTHCA_PROFILE=usual.ini nb.ini usual.ini' openib_perftest --pairs --seconds 0.002 "${@:3}"
}

perftest_sound_rails() {
    expect_success perftest_rails '' 'na nb' --check
    expect_count 1 '^Transport: openib BTL, on 1 of 1 links'
    expect_count 1 '^Sound rails: 2 of 2'
}
test_case quick perftest/sound-rails perftest_sound_rails

# A user who names the MTL gets it.
perftest_rails_under_mtl() {
    OMPI_MCA_pml=cm expect_success perftest_rails 'bytes_per_second = 8M' 'na nb'
    expect_count 1 '^Transport: openib MTL, on 1 of 1 links'
    expect_count 1 '^Slow rail: na soft1:1 .* - nb soft1:1 '
    expect_count 1 '^Sound rails: 1 of 2'
}
test_case full perftest/rails-under-mtl perftest_rails_under_mtl

# Every figure is compared with the usual factor, again and again, beside twice as many busy
# processes as there are processors.
perftest_sound_under_load() {
    local busy=() run
    for ((run = 0; run < 2 * $(nproc); run++)); do
        timeout 280 sh -c 'while :; do :; done' &
        busy+=($!)
    done
    # shellcheck disable=SC2064 # the array is local
    trap "kill ${busy[*]}" EXIT
    for ((run = 0; run < 3; run++)); do
        expect_success perftest_rails '' 'na nb nc' --check
        expect_count 1 '^Sound rails: 6 of 6'
    done
}
test_case full perftest/sound-under-load --timeout 300 --alone perftest_sound_under_load

# An ordinary user's memlock limit can leave this cap, and the rail that is not tried is not dead.
perftest_rail_beyond_cap() {
    OMPI_MCA_btl_openib_max_links=2 expect_success perftest_rails '' 'na nb' --check
    expect_count 0 '^Dead rail'
}
test_case quick perftest/rail-beyond-cap perftest_rail_beyond_cap

perftest_bad_port() {
    capture perftest_rails 'silent = yes' 'na nb nc' --check --slow-factor 1000
    expect_equal 3 "$STATUS"
    expect_count 1 '^Bad port: nb soft1:1 '
    expect_count 1 '^(Bad port|Dead rail)'
}
test_case quick perftest/bad-port perftest_bad_port

perftest_dead_rail() {
    expect_success perftest_rails 'silent = yes' 'na nb'
    expect_count 1 '^Dead rail: na soft1:1 .* - nb soft1:1 '
    expect_success perftest_rails 'silent = yes' 'na nb' --json
    perftest_check_json stdout 'not report["healthy"] and
        [rail["state"] for rail in report["links"][0]["rails"]] == ["sound", "dead"]'
}
test_case full perftest/dead-rail perftest_dead_rail

perftest_slow_rail() {
    capture perftest_rails 'bytes_per_second = 8M' 'na nb' --check --json
    expect_equal 3 "$STATUS"
    expect_count 1 '^Retested 1 of 1 links'
    perftest_check_json stdout '[(rail["state"], rail["bandwidth_mb_s"] < 12)
        for rail in report["links"][0]["rails"]] == [("sound", False), ("slow", True)]'
}
test_case full perftest/slow-rail perftest_slow_rail

perftest_missing_port() {
    capture perftest_rails 'state = down' 'na nb' --check
    expect_equal 3 "$STATUS"
    expect_count 1 '^Missing port: nb uses 1, and others use 2'
}
test_case quick perftest/missing-port perftest_missing_port

# perftest_one_odd_host INDEX 'KEY...' COMMAND...: three hosts of two ranks with one port each, which
# has these keys, or this whole profile, on the host with that index. The command starts the job.
perftest_one_odd_host() {
    need_softhca
    local profiles=(usual.ini usual.ini usual.ini usual.ini usual.ini usual.ini)
    profiles[2 * $1]=odd.ini profiles[2 * $1 + 1]=odd.ini
    printf '%s\n' 'version = 1' '[device soft0]' '[port 1]' >usual.ini
    if [[ $2 == *version* ]]; then echo "$2"; else cat usual.ini && echo "$2"; fi >odd.ini
    capture "${@:3}" -n 6 "$SRC/tests/lib/by-rank" "SOFTHCA_PROFILE=${profiles[*]}" \
        openib_perftest --pairs --check --seconds 0.002 ${PERFTEST_JSON+--json}
    expect_equal 3 "$STATUS"
}

perftest_three_hosts() { mpi_run --shared-memory --nodes na:2,nb:2,nc:2 "$@"; }

perftest_plain_mpirun() {
    local shared_memory=sm
    [[ $OMPI_SERIES != 4.1 ]] || shared_memory=vader
    use_pretend_nodes
    allow_oversubscription
    export_component_path
    on_device with_deadline 100 pretend-cluster mpirun --stdin none -H na:2,nb:2,nc:2 \
        --mca btl "openib,self,$shared_memory" "$@"
}

# perftest_dead_host INDEX COMMAND...
perftest_dead_host() {
    local hosts=(na nb nc)
    perftest_one_odd_host "$1" 'state = down' "${@:2}"
    expect_count 1 "^No usable port: ${hosts[$1]}\\. "
    expect_count 1 '^Transport: openib BTL, on 1 of 3 links'
    unset "hosts[$1]"
    hosts=("${hosts[@]}")
    expect_count 1 "^${hosts[0]} - ${hosts[1]} is the only link"
    expect_count 1 '^(No usable port|No path|Unreachable|Missing port)'
}
test_case quick perftest/dead-first-host perftest_dead_host 0 perftest_three_hosts
test_case full perftest/dead-host-plain-mpirun perftest_dead_host 1 perftest_plain_mpirun

# The cards promise a path, and nothing answers on it.
perftest_silent_host() {
    OMPI_MCA_btl_openib_reconnect_timeout=3 perftest_one_odd_host 0 'silent = yes' perftest_three_hosts
    expect_count 1 '^Unreachable: na has no working path'
    expect_count 1 '^nb - nc is the only link'
}
test_case full perftest/silent-host perftest_silent_host

perftest_host_of_another_kind() {
    PERFTEST_JSON=1 perftest_one_odd_host 2 "$(<"$SRC/contrib/softhca/profiles/roce.ini")" \
        perftest_three_hosts
    perftest_check_json stdout '[(link["path"], link["transport"], link["latency_us"] is None)
        for link in report["links"]] == [("works", "openib BTL", False)] + 2 * [("none", "none", True)]'
}
test_case full perftest/host-of-another-kind perftest_host_of_another_kind

# nb has a port on na's network and one on nc's.
perftest_pair_without_a_path() {
    need_softhca
    local wire
    for wire in 0 1; do
        printf '%s\n' 'version = 1' '[device soft0]' '[port 1]' "wire = rail$wire" >"$wire.ini"
    done
    OMPI_MCA_btl_openib_reconnect_timeout=5 capture mpi_run --nodes na:1,nb:1,nc:1 -n 3 \
        "$SRC/tests/lib/by-rank" "SOFTHCA_PROFILE=0.ini $SRC/contrib/softhca/profiles/two-rail.ini 1.ini" \
        openib_perftest --pairs --check --seconds 0.002
    expect_equal 3 "$STATUS"
    expect_count 1 '^No path: na - nc: '
    expect_count 1 '^Transport: openib BTL, on 2 of 3 links'
}
test_case full perftest/pair-without-a-path perftest_pair_without_a_path

# As under a launcher that has only PMI.
perftest_pairs_without_pmix() {
    cat >no_pmix.c <<'END'
#include <mpi.h>
#include <stdlib.h>
int MPI_Init_thread(int* argc, char*** argv, int wanted, int* provided) {
    int result = PMPI_Init_thread(argc, argv, wanted, provided);
    unsetenv("PMIX_NAMESPACE");
    return result;
}
END
    mpicc -shared -fPIC -o no_pmix.so no_pmix.c
    expect_success mpi_run --nodes na:2,nb:1,nc:1 -n 4 -x LD_PRELOAD=./no_pmix.so \
        openib_perftest --pairs --seconds 0.002
    expect_count 1 '^Transport: openib BTL, on 3 of 3 links'
}
test_case full perftest/pairs-without-pmix perftest_pairs_without_pmix

perftest_other_transport() {
    capture over_tcp mpi_run -n 2 openib_perftest --pairs --per-rank --check --seconds 0.002
    expect_equal 3 "$STATUS"
    expect_count 1 '^Transport: pml ob1, btl tcp \(NOT openib\), on 1 of 1 links'
}
test_case quick perftest/other-transport perftest_other_transport

perftest_benchmark() {
    need_softhca
    need_series 4.1
    need_command python3 python3
    need_command gnuplot gnuplot-nox
    need_command ib_write_lat perftest
    need_command valgrind valgrind
    "$SRC/contrib/bench/run" --device softhca --prefix "$PREFIX" --out 'my results' "$@"
}

perftest_benchmark_figures() {
    expect_success perftest_benchmark -t btl,stock -m instructions,latency,bandwidth \
        --sizes 8,64k --rounds 2 --seconds 0.002
    expect_count 1 '^\| BTL: instructions per send and receive .* (met|MISSED) \|$'
    expect_count 1 '^\| 8-byte latency over raw RDMA write'
    perftest_check_json 'my results/results.json' 'not report["failures"] and
        {len(f["samples"]) for f in report["figures"] if f["name"] == "latency"} == {2}'
    expect_success grep -q 'stock openib' 'my results/latency.svg'
}
test_case full perftest/benchmark --timeout 300 perftest_benchmark_figures

perftest_benchmark_windows() {
    expect_success perftest_benchmark -t btl,osc-pt2pt -m windows,window-instructions \
        --rounds 1 --seconds 0.002
    expect_count 3 '^\| BTL: instructions per (put|get|fetch-and-op) .* (met|MISSED) \|$'
    expect_count 2 '^\| BTL: round trips .* (met|MISSED) \|$'
    perftest_check_json 'my results/results.json' 'not report["failures"]'
}
test_case full perftest/benchmark-windows --timeout 400 perftest_benchmark_windows

perftest_benchmark_registration() {
    expect_success perftest_benchmark -t mtl -m registration --rounds 1
    expect_count 6 '^\| time with no cache .* [0-9.]+ \|$'
    perftest_check_json 'my results/results.json' 'not report["failures"]'
}
test_case full perftest/benchmark-registration --timeout 200 perftest_benchmark_registration

perftest_benchmark_parity() {
    expect_success perftest_benchmark -t btl,mtl -m parity --rounds 1 --seconds 0.001 --sizes 8,20k
    expect_count 3 '^\| 20 KiB +(\| +([0-9]+\.[0-9]+ ){3}){5}\|$'
    expect_count 1 '^In [0-9]+ of 100 cases the MTL takes'
}
test_case full perftest/benchmark-parity --timeout 300 perftest_benchmark_parity

perftest_benchmark_hung_peer() {
    expect_success perftest_benchmark -t stock -m rate --timeout 0.01
    expect_count 1 '^- stock openib, sweep: hung'
}
test_case full perftest/benchmark-hung-peer perftest_benchmark_hung_peer

# MPI_Send spends 100 itself and 10 in memcpy. The device spends 500, and 30 in the same memcpy.
perftest_device_is_subtracted() {
    need_command python3 python3
    printf '%s\n' ob=/bin/openib_perftest fn=counted_calls '0 7' \
        cob=/lib/libmpi.so.40 cfn=PMPI_Send 'calls=1 0' '0 640' \
        ob=/lib/libmpi.so.40 fn=PMPI_Send '0 100' \
        cob=/lib/libc.so.6 cfn=memcpy 'calls=1 0' '0 10' \
        cob=/lib/libsofthca.so cfn=post 'calls=1 0' '0 530' \
        ob=/lib/libsofthca.so fn=post '0 200' cfn=move 'calls=1 0' '0 330' \
        fn=move '0 300' cob=/lib/libc.so.6 cfn=memcpy 'calls=1 0' '0 30' \
        ob=/lib/libc.so.6 fn=memcpy '0 40' >profile
    expect_output "^send: 110 instructions per message, without the device's 530$" \
        env PYTHONPATH="$SRC/contrib/bench" python3 -B -c 'from pathlib import Path
from benchmark.callgrind import Profile
profile = Profile()
profile.read(Path("profile"))
print(profile.describe("send", 1))'
    expect_count 1 '^ +10\.0  memcpy'
}
test_case quick perftest/device-is-subtracted perftest_device_is_subtracted
