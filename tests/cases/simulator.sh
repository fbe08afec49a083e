# shellcheck shell=bash
# The engine on a simulated clock and network. See docs/simulator.md.

sim_need() {
    [[ -x $BUILD/tests/sim/job_tests ]] ||
        skip "needs the Debian packages libgtest-dev, librapidcheck-dev and libboost-context-dev"
}

# sim_run PROGRAM GTEST-FILTER [VARIABLE=VALUE...]
sim_run() {
    sim_need
    expect_success env "${@:3}" "$BUILD/tests/sim/$1" --gtest_brief=1 --gtest_filter="$2"
    expect_count 1 'PASSED.* [1-9][0-9]* test'
}
test_case quick sim/policy sim_run policy_tests '*'
test_case quick sim/seeds sim_run job_tests 'Seeds.*'
test_case quick sim/256-ranks sim_run job_tests 'LargeJob.*'
test_case full sim/1024-ranks --timeout 600 sim_run job_tests 'LargeJob.*' OPENIB_SIM_RANKS=1024
test_case full sim/handshakes sim_run policy_tests '*AnyOrderOfEvents*' OPENIB_HANDSHAKE_SEEDS=1-250

# Each start of the program has its code and stacks at other addresses.
sim_replay() {
    sim_run job_tests 'Seeds.All*' OPENIB_SIM_SEEDS=11-20
    local first
    first=$(grep -o 'digest .*' "$SCRATCH/stdout")
    sim_run job_tests 'Seeds.All*' OPENIB_SIM_SEEDS=11-20 PADDING="$(printf '%9999s' '')"
    expect_count 1 "$first"
}
test_case quick sim/replay sim_replay

sim_many_seeds() {
    sim_need
    printf 'OPENIB_SIM_SEEDS=%s\n' 1-2500 2501-5000 5001-7500 7501-10000 |
        expect_success xargs -P "$(nproc)" -I SEEDS env SEEDS "$BUILD/tests/sim/job_tests" \
            --gtest_brief=1 --gtest_filter='Seeds.All*'
    expect_count 4 '^simulator: 2500 seeds'
}
test_case full sim/10000-seeds --alone --timeout 1800 sim_many_seeds

# sim_planted FILE OLD NEW REGEX: with that text replaced in a copy of the engine's file, the seeds
# of the quick tier fail, and say so with a line that matches.
sim_planted() {
    sim_need
    local file=btl_openib/$1 text
    text=$(<"$SRC/$file")
    [[ $text == *"$2"* && $text != *"$2"*"$2"* ]] || fail "$file must hold this exactly once: $2"
    mkdir -p "${file%/*}"
    printf '%s\n' "${text/"$2"/"$3"}" >"$file"
    (cd "$SRC" && printf '#include "%s"\n' "${file%/*}"/*.cc) >changed.cc
    expect_success make -s -C "$BUILD" sim-mutant MUTANT="$PWD"
    capture ./job_tests --gtest_filter='Seeds.All*'
    ((STATUS != 0)) || fail "the simulator has missed the fault"
    grep -Eq "$4" "$SCRATCH/stdout" "$SCRATCH/stderr" || fail "no failure matches: $4"
}
test_case full sim/planted-repeat --timeout 900 sim_planted path/receiver.cc \
    'if (ahead < 0) return' 'if (ahead < -1) return' 'a message too many|got [0-9]+ bytes with tag'
test_case full sim/planted-cap --timeout 900 sim_planted peers/link_slots.h \
    'may_accept() const { return free() != 0 &&' 'may_accept() const { return' 'exceeded the cap'
test_case full sim/planted-loss --timeout 900 sim_planted peers/roll_call.cc \
    'if (round.echoes == 0) return true;' 'if (round.answers == 0) return true;' 'a peer was given up'
