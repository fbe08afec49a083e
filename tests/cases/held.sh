# shellcheck shell=bash
# Order and data while threads are held in the middle of a call.
source "$SRC/tests/lib/mpi_tests.sh"

held_apart=(--nodes 'na:1,nb:1' -n 2)

test_case quick held/lap-btl mpi_tests --btl "${held_apart[@]}" -- held.in_delivery held.in_send
test_case full held/lap-requests-btl mpi_tests --btl -n 2 -- held.in_isend held.in_start
test_case full held/lap mpi_tests -n 2 -- held.in_send held.in_isend held.in_start
test_case full held/lap-shared-memory mpi_tests --shared-memory -n 2 -- \
    held.in_delivery held.in_send

held_in_later_session() {
    need_series 5.0 6.0
    mpi_tests -n 2 -- held.in_later_session
}
mpi_case full held/lap-in-later-session held_in_later_session

held_in_completion() {
    need_series 4.1
    [[ $(uname -m) == x86_64 ]] || skip "steps through instructions only on x86-64"
    mpi_tests -n 2 -- held.in_completion
}
test_case full held/in-completion held_in_completion

mpi_case both held/at-random mpi_tests "${held_apart[@]}" -- held.at_random
for seed in 2 3 4; do
    mpi_case full held/at-random-$seed mpi_tests "${held_apart[@]}" -- --seed $seed --seconds 15 \
        held.at_random
done
mpi_case full held/at-random-hostile mpi_tests --hostile 5 "${held_apart[@]}" -- --seed 5 \
    --seconds 15 held.at_random
mpi_case full held/at-random-shared-memory mpi_tests --shared-memory -n 2 -- --seed 6 \
    --seconds 15 held.at_random
test_case full held/at-random-without-shortcuts mpi_tests --mca mtl_openib_shortcuts no \
    "${held_apart[@]}" -- --seed 7 --seconds 15 held.at_random
mpi_case full held/at-random-rxe --guest '' mpi_tests -n 2 -- --seed 8 --seconds 20 held.at_random
