# Only contrib/bench/run-scale builds it.
EXTRA_PROGRAMS += contrib/bench/scale/scale
EXTRA_DIST += contrib/bench/run-scale
contrib_bench_scale_scale_SOURCES = \
    contrib/bench/scale/crowd.cc \
    contrib/bench/scale/crowd.h \
    contrib/bench/scale/figures.h \
    contrib/bench/scale/first_contact.cc \
    contrib/bench/scale/many_peers.cc \
    tests/unit/engine_cluster.cc \
    tests/unit/engine_node.cc
contrib_bench_scale_scale_CPPFLAGS = $(tests_unit_unit_tests_CPPFLAGS)
contrib_bench_scale_scale_LDFLAGS = $(tests_unit_unit_tests_LDFLAGS)
contrib_bench_scale_scale_LDADD = libsettings.la libengine.la contrib/softhca/libsofthca_core.la \
    $(GTEST_LIBS)
