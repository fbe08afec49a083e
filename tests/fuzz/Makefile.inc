# They need clang, so only contrib/fuzz builds them.
EXTRA_PROGRAMS = tests/fuzz/card tests/fuzz/handshake tests/fuzz/fragment tests/fuzz/window \
    tests/fuzz/datagram
EXTRA_DIST += contrib/fuzz
fuzz_headers = tests/fuzz/fuzz.h tests/fuzz/victim.h
fuzz_libraries = libengine.la contrib/softhca/libsofthca_core.la
fuzz_ldflags = -Wc,-fsanitize=fuzzer

tests_fuzz_card_SOURCES = tests/fuzz/card.cc $(fuzz_headers)
tests_fuzz_card_LDADD = $(fuzz_libraries)
tests_fuzz_card_LDFLAGS = $(fuzz_ldflags)

tests_fuzz_handshake_SOURCES = tests/fuzz/handshake.cc $(fuzz_headers)
tests_fuzz_handshake_LDADD = $(fuzz_libraries)
tests_fuzz_handshake_LDFLAGS = $(fuzz_ldflags)

tests_fuzz_fragment_SOURCES = tests/fuzz/fragment.cc $(fuzz_headers)
tests_fuzz_fragment_LDADD = $(fuzz_libraries)
tests_fuzz_fragment_LDFLAGS = $(fuzz_ldflags)

tests_fuzz_window_SOURCES = tests/fuzz/window.cc tests/fuzz/fuzz.h
tests_fuzz_window_LDADD = $(fuzz_libraries)
tests_fuzz_window_LDFLAGS = $(fuzz_ldflags)

tests_fuzz_datagram_SOURCES = tests/fuzz/datagram.cc $(fuzz_headers)
tests_fuzz_datagram_LDADD = $(fuzz_libraries)
tests_fuzz_datagram_LDFLAGS = $(fuzz_ldflags)
