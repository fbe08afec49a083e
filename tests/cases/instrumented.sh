# shellcheck shell=bash
# Builds of their own, under the sanitizers and libFuzzer.

instrumented_optimised() {
    need_softhca
    need_no_memlock_limit
    expect_success "$SRC/contrib/sanitize" --optimised "$1"
}
for sanitizer in address thread; do
    test_case full sanitize/$sanitizer-optimised --alone --timeout 5400 instrumented_optimised $sanitizer
done

instrumented_fuzzer() {
    need_softhca
    need_command clang++ clang
    expect_success "$SRC/contrib/fuzz" 20 "$1"
    expect_count 1 '^Done [1-9][0-9]* runs'
}
# Alone, because they share a build folder.
while read -r fuzzer; do
    fuzzer=$(basename "$fuzzer" .cc)
    test_case full "fuzz/$fuzzer" --alone --timeout 1200 instrumented_fuzzer "$fuzzer"
done < <(grep -l LLVMFuzzerTestOneInput "$SRC"/tests/fuzz/*.cc)
