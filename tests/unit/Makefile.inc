# The engine without MPI, on softhca. Each area's .inc adds its sources.
if HAVE_TEST_LIBRARIES
check_PROGRAMS += tests/unit/unit_tests tests/unit/connectx_tests
endif
tests_unit_unit_tests_CPPFLAGS = $(AM_CPPFLAGS) $(GTEST_CFLAGS)
tests_unit_unit_tests_LDFLAGS = -Wl,--wrap=getrlimit
tests_unit_unit_tests_LDADD = libsettings.la libengine.la contrib/softhca/libsofthca_core.la \
	$(IBVERBS_LIBS) $(RDMACM_LIBS) $(GTEST_LIBS) -lrapidcheck
tests_unit_unit_tests_SOURCES =

include tests/unit/engine.inc
include tests/unit/fabric.inc
include tests/unit/match.inc
include tests/unit/status.inc
include tests/unit/window.inc

# The same rig on the real libibverbs and libmlx5. The ConnectX model is linked in.
tests_unit_connectx_tests_CPPFLAGS = $(tests_unit_unit_tests_CPPFLAGS)
tests_unit_connectx_tests_LDFLAGS = $(tests_unit_unit_tests_LDFLAGS)
tests_unit_connectx_tests_LDADD = libsettings.la libengine.la contrib/softhca/libsofthca_connectx.la \
	$(IBVERBS_LIBS) $(RDMACM_LIBS) $(GTEST_LIBS) -lmlx5
tests_unit_connectx_tests_SOURCES = \
	tests/unit/connectx_backends.cc \
	tests/unit/engine_cluster.cc \
	tests/unit/engine_ece.cc \
	tests/unit/engine_node.cc \
	tests/unit/engine_placement.cc \
	tests/unit/engine_soak.cc \
	tests/unit/window_short.cc
