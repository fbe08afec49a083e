# shellcheck shell=bash disable=SC2016,SC2317 # jq's variables; functions called by name
# openib_top.
source "$SRC/tests/lib/watched.sh"

top_wrong_tag() {
    watched_start 2 "$@" -- wrong-tag
    eventually watched_shows '.waits[0].kind == "mismatch"'
    expect_equal 'rank 1 waits for tag 24 from rank 0 in halo "x"\x1b[2J, but rank 0 has sent tag 42' \
        "$(jq -r '.waits[0].text' top.json)"
    expect_success watched_shows '.hosts[0].ranks[1] | .posted[0].source == 1 and
        .posted[0].communicator == "halo \"x\"\\x1b[2J" and .unexpected[0].bytes == 4'
    expect_output '^rank 0 waits for rank 1 to receive 4 bytes$' watched_top --once
    expect_count 1 '^rank 1 waits for tag 24 from rank 0 '
    expect_count 0 $'\033|.{81}'
}
test_case quick top/wrong-tag top_wrong_tag
test_case quick top/wrong-tag-shared-memory top_wrong_tag --shared-memory

top_sender_has_left() {
    watched_start 3 -- wrong-tag-and-leave
    eventually watched_shows '[.waits[0, 1] | .kind, .text] == ["mismatch",
        "rank 1 waits for tag 24 from rank 0 (in MPI_Finalize) in MPI_COMM_WORLD, but rank 0 has sent tag 42",
        "finalized", "rank 2 waits for tag 24 from rank 0 (in MPI_Finalize) in MPI_COMM_WORLD"]'
}
test_case quick top/sender-has-left top_sender_has_left

top_wrong_collective() {
    watched_start 2 -- wrong-collective
    eventually watched_shows '.waits[0] | .kind == "mismatch" and .text ==
        "rank 0 waits for rank 1 in MPI_Allreduce, on MPI_COMM_WORLD, but rank 1 has sent a part of MPI_Barrier"'
}
test_case quick top/wrong-collective top_wrong_collective

# top_sees JQ-FILTER: as watched_shows, of a correct program, which no look may accuse.
top_sees() {
    watched_shows true || return
    jq -e 'all(.waits[]; (.kind | IN("mismatch", "finalized", "cycle") | not) and
        (.text | test("tag -") | not))' top.json >/dev/null || fail "accused: $(jq .waits top.json)"
    jq -e "$1" top.json >/dev/null
}

top_late_sender() {
    watched_start 3 "$@" -- late-sender
    eventually top_sees '(.hosts[0].ranks[0].unexpected | length == 2) and
        .waits[0].text == "rank 1 is waited for by rank 0" and any(.waits[]; .text ==
        "rank 0 waits for tag 7 from rank 1 in MPI_COMM_WORLD, and has yet to receive tag 8 from it")'
    watched_succeeds
}
test_case quick top/late-sender top_late_sender
test_case full top/late-sender-shared-memory top_late_sender --shared-memory

top_stragglers() {
    local name
    watched_start 4 -- stragglers
    for name in Allreduce Barrier; do
        eventually top_sees '.waits[0].text == "rank 1 is waited for by ranks 0, 2, 3" and
            any(.waits[]; .text | test("waits for rank . in MPI_'$name', on MPI_COMM_WORLD$"))'
        touch "go.${name,}"
    done
    eventually top_sees 'any(.waits[]; .text | test("waits for rank 1 in a nonblocking collective"))'
    watched_succeeds
}
test_case quick top/stragglers top_stragglers

top_busy_ranks() {
    local look
    watched_start 2 "$@" -- ping-pong
    for ((look = 0; look < 20; look++)); do top_sees '.hosts[0].ranks | length == 2'; done
    watched_succeeds
}
test_case full top/busy-ranks top_busy_ranks
test_case full top/busy-ranks-shared-memory top_busy_ranks --shared-memory

top_locks() {
    watched_start 3 "$@" -- lock
    eventually watched_shows '.waits[0] | .kind == "lock" and .rank == 1 and .peer == 0'
    expect_output '^rank 1 waits for the lock on target 2 of window [0-9]+, held by' watched_top --once
    expect_count 1 '^rank 0 holds the lock on target 2 '
}
test_case quick top/locks top_locks

top_whole_job() {
    ((EUID == 0)) || skip "without root, two pretend clusters cannot see into each other"
    watched_start 3 --nodes na:1,nb:1,nc:1 -- ring
    eventually watched_shows '.waits[0].text ==
        "rank 0 waits for rank 1, which waits for rank 2, which waits for rank 0"'
    # Pretend nodes share /proc, so each is told which rank is its own.
    expect_silent mpi_run --nodes na:2,nb:1,nc:1 -n 4 "$SRC/tests/lib/by-rank" \
        "OWN=$(<pid.0) $(<pid.0) $(<pid.1) $(<pid.2)" sh -c 'openib_top --once --json --pid "$OWN"'
    expect_equal 'na 0 nb 1 nc 2 cycle' \
        "$(jq -r '(.hosts[] | .host, .ranks[].rank), .waits[0].kind' stdout | xargs)"
}
test_case quick top/whole-job top_whole_job

# top_peers STATE MPI_RUN-ARGS...
top_peers() {
    watched_start 2 --nodes na:1,nb:1 "${@:2}" -- chat 64
    eventually watched_shows ".hosts[0].ranks[0].peers | length == 1 and
        (.[0] | .rank == 1 and .host == \"nb\" and .state == \"$1\" and .sent > 3 and .received > 3)"
}

top_linked_peers() {
    top_peers ring
    expect_output '^ +0 +1 nb +ring .* [^ ]+:1$' watched_top --once
    expect_count 0 '.{81}'
    kill -STOP "$(<pid.1)"
    expect_success watched_shows '.hosts[0].ranks[0] | .ports[0] as $port | $port.bytes > 0 and
        .peers[0].links[0].port == $port.name'
    kill -CONT "$(<pid.1)"
    watched_succeeds
    top_peers linked --mca btl_openib_use_eager_rdma 0
    watched_succeeds
}
test_case quick top/linked-peers top_linked_peers

top_datagram_peers() {
    need_softhca
    SOFTHCA_FAULTS='datagram_loss rate=10%' top_peers datagrams --mca btl_openib_use_datagrams 1 \
        --mca btl_openib_promotion_threshold 1000000
    eventually watched_shows '.hosts[0].ranks[0].peers[0].retransmissions > 0'
    watched_succeeds
}
test_case quick top/datagram-peers top_datagram_peers

top_parked_peers() {
    watched_start 2 --mca btl_openib_idle_link_timeout 0.2 -- wrong-tag
    eventually watched_shows '.hosts[0].ranks[0].peers[0] | .state == "known" and .parkings == 1'
}
test_case quick top/parked-peers top_parked_peers

top_unsent_to_a_stopped_rank() {
    watched_start 2 -- stream
    kill -STOP "$(<pid.1)"
    eventually watched_shows '.waits[1].text |
        test("^rank 0 has [0-9]+ unsent messages? and [0-9]+ unacknowledged messages for rank 1 .stopped.$")'
    kill -CONT "$(<pid.1)"
    watched_succeeds
}
test_case quick top/unsent-to-a-stopped-rank top_unsent_to_a_stopped_rank

top_flapping_port() {
    watched_start 2 -- chat 262144
    local flap
    for flap in 1 2; do
        guest link 0 down
        eventually watched_shows ".hosts[0].ports[0].state == \"down\" and
            .hosts[0].ranks[0].health.port_down == $flap"
        guest link 0 up
        eventually watched_shows ".hosts[0].ranks | .[0].health.port_up == $flap and
            all(.[]; .counters.failovers >= $flap)"
    done
    expect_output '^rxe0:1 +active .* [2-9]$' watched_top --once
    expect_count 4 '^[0-9:]{8} port rxe0:1 on .* is down'
    watched_succeeds
}
test_case full top/flapping-port --guest '--memory 2048' top_flapping_port

top_computing_and_stopped() {
    watched_start 2 -- compute
    top_sees '.hosts[0].ranks | length == 2'
    kill -STOP "$(<pid.1)"
    eventually watched_shows '.waits[0].text == "rank 1 is stopped"'
    expect_success watched_shows '[.hosts[0].ranks[] | (.posted | length), .posted_omitted] ==
        [256, 744, 256, 744]'
    watched_top --json --rows 1000 >top.json
    expect_success jq -e 'all(.hosts[0].ranks[]; [.posted[].tag] == [range(1000; 0; -1)])' top.json
    expect_output '^rank 0 waits for tag 1000 from rank 1 \(stopped\)' watched_top --once --rows 1000
    kill -CONT "$(<pid.1)"
    watched_succeeds
    expect_equal '' "$(<stderr)"
}
test_case quick top/computing-and-stopped top_computing_and_stopped

# top_pretend_port DEVICE: a port in a sysfs of our own.
top_pretend_port() {
    export SYSFS_PATH=$SCRATCH/sys
    top_port=$SYSFS_PATH/class/infiniband/$1/ports/1
    mkdir -p "$top_port"/{counters,hw_counters}
    echo '4: ACTIVE' >"$top_port/state"
    echo '200 Gb/sec (4X HDR)' >"$top_port/rate"
    echo 250 >"$top_port/counters/port_xmit_data"
    echo 17 >"$top_port/counters/symbol_error"
    echo 'N/A (no PMA)' >"$top_port/counters/link_downed"
    echo 3 >"$top_port/hw_counters/local_ack_timeout_err"
    echo 9 >"$top_port/hw_counters/rx_write_requests"
}

top_names_stay_text() {
    local name=$'a"b\\c\n\033[2J\xff{}%s'
    need_command promtool prometheus
    unshare --map-root-user --uts true || skip "needs root or user namespaces"
    watched_start 2 -- chat 4096
    top_pretend_port "$name"
    top_as_host() {
        unshare --map-root-user --uts python3 -c 'import os, socket, sys
socket.sethostname(os.fsencode(sys.argv[1]))
os.execvp("openib_top", ["openib_top", *sys.argv[2:]])' "$name" "$@"
    }
    expect_silent top_as_host --json --pid $BASHPID
    mv stdout top.json
    expect_success jq -e '"a\"b\\c\\n\\x1b[2J\\xff{}%s" as $name | .hosts[0] | .host == $name and
        .ports == [{name: ($name + ":1"), state: "active", gigabits: 200, sent_bytes: 1000,
            received_bytes: null, errors: {symbol_error: 17, local_ack_timeout_err: 3}}]' top.json
    expect_output '^  errors: symbol_error=17 local_ack_timeout_err=3$' top_as_host --once --pid $BASHPID
    expect_count 0 $'\033'
    expect_silent top_as_host --prometheus --pid $BASHPID
    expect_count 0 $'\033'
    mv stdout host.prom
    expect_output '^openib_port_errors_total\{.*counter="symbol_error"\} 17$' cat host.prom
    expect_silent promtool check metrics <host.prom
    expect_output '^openib_pinned_bytes\{.*rank="1"\} [1-9]' watched_top --prometheus
    mv stdout job.prom
    expect_silent promtool check metrics <job.prom
    watched_succeeds
}
test_case full top/names-stay-text top_names_stay_text

# ./rename COMMAND... gives the host an odd name first.
top_write_rename() {
    need_command python3 python3
    printf '%s\n' '#!/usr/bin/env python3' 'import os, socket, sys' \
        'socket.sethostname(b"a\"b\\c\n\033[2J\xff\xc2\x9b")' \
        'os.execvp(sys.argv[1], sys.argv[1:])' >rename
    chmod +x rename
}

top_stub_names_stay_text() {
    use_pretend_nodes
    top_write_rename
    mkdir alone
    cp "$COMPONENTS/mca_btl_openib.so" alone
    COMPONENTS=$PWD/alone export_component_path
    OMPI_MCA_btl=openib capture unshare --map-root-user --uts ./rename ompi_info
    expect_equal 1 "$(grep -cF 'openib: a"b\c\n\x1b[2J\xff\x9b: cannot load the transport' stderr)"
}
test_case quick top/stub-names-stay-text top_stub_names_stay_text

# The ranks' own host has the name, and so have their device and each other's cards.
top_job_names_stay_text() {
    need_softhca
    printf '%s\n' 'version = 1' $'[device so\033ft]' '[port 1]' >odd.ini
    top_write_rename
    # shellcheck disable=SC2034 # for watched_start
    WATCHED_WRAPPER=(unshare --uts ./rename)
    SOFTHCA_FAULTS='qp_error after=40 rank=0' watched_start 2 --nodes na:1,nb:1 --profile odd.ini \
        --mca btl_openib_summary 1 --mca btl_openib_verbose 1 --mca btl_openib_health_file events \
        -- chat 64
    eventually watched_shows '.hosts[0].ranks[0].health.recovery == 1'
    { watched_top --once && watched_top --prometheus; } >shown
    watched_succeeds
    SOFTHCA_PROFILE=odd.ini on_device openib_info >>shown
    jq -r '.. | strings' top.json events >decoded
    expect_equal '' "$(LC_ALL=C grep -a '[^[:print:]]' job.err shown decoded)"
    expect_equal '' "$(grep -v '^openib: ' job.err | grep -F '[2J')"
    expect_equal 3 "$(grep -lF 'a"b\c\n\x1b[2J\xff\x9b' job.err shown decoded | wc -l)"
    expect_equal 3 "$(grep -lF 'so\x1bft:1' job.err shown decoded | wc -l)"
}
test_case quick top/job-names-stay-text top_job_names_stay_text

# Without root, the job is another user's only in a guest.
top_only_for_the_owner() {
    watched_start 2 --user unlimited -- ring
    top_ranks_seen_by() {
        setpriv --reuid "$1" --regid "$1" --clear-groups openib_top --json | jq '.hosts[0].ranks | length'
    }
    expect_equal '2 2 0' "$(for user in 0 "$(id -u nobody)" 4242; do top_ranks_seen_by "$user"; done | xargs)"
}
test_case full top/only-for-the-owner --guest '' top_only_for_the_owner

top_killed_job_leaves_nothing() {
    export TMPDIR=$SCRATCH/tmp
    mkdir tmp
    watched_start 2 -- ring
    expect_success watched_shows '.hosts[0].ranks | length == 2'
    # What openib_top reads has no name in any file system.
    expect_equal 0 "$(find -L "/proc/$(<pid.0)/fd" -maxdepth 1 -type f -links +0 -printf '%p\n' |
        xargs -r readlink | grep -v "^$SCRATCH/" | grep -c openib- || true)"
    watched_kill
    expect_equal '' "$(find tmp -name 'openib*')"
    # Not $$, which is the runner's: other cases' jobs descend from it too.
    expect_output '^No process in view' openib_top --once --pid $BASHPID
}
test_case quick top/killed-job-leaves-nothing top_killed_job_leaves_nothing

top_terminal() {
    need_command tmux tmux
    watched_start 2 -- wrong-tag
    top_tmux() { TMUX_TMPDIR=$SCRATCH tmux -f /dev/null -S socket "$@"; }
    top_screen_has() { top_tmux capture-pane -p >screen && grep -Eq -- "$1" screen; }
    trap 'top_tmux kill-server; watched_kill' EXIT
    top_tmux new-session -d -x 80 -y 24 \
        "stty -g >before; openib_top -d 0.2 -p $WATCHED_JOB; echo status \$?; stty -g >after; sleep 60"
    eventually top_screen_has '^rank 1 waits for tag 24 from rank 0'
    eventually top_screen_has '^ +RANK +PID .* MSGS/s .* PINNED$'
    cat screen >&9
    top_tmux send-keys p
    eventually top_screen_has '^ +RANK +PEER '
    top_tmux resize-window -x 20 -y 3
    top_tmux send-keys Down NPage C-c
    eventually top_screen_has '^status 0$'
    eventually test -s after
    expect_success cmp before after
}
test_case full top/terminal top_terminal

top_bad_requests() {
    expect_failure_once 'no process 2147483647' openib_top --once --pid 2147483647
    expect_failure_once 'interval' openib_top --interval soon
    expect_failure_once 'excludes' openib_top --json --prometheus
    expect_failure_once 'No space left' sh -c 'openib_top --json --pid $$ >/dev/full'
}
test_case quick top/bad-requests top_bad_requests
