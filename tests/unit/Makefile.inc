# The engine without MPI, on softhca. Each area's .inc adds its sources.
if HAVE_TEST_LIBRARIES
check_PROGRAMS += tests/unit/unit_tests
endif
tests_unit_unit_tests_CPPFLAGS = $(AM_CPPFLAGS) $(GTEST_CFLAGS)
tests_unit_unit_tests_LDADD = libsettings.la libengine.la contrib/softhca/libsofthca_core.la \
	$(IBVERBS_LIBS) $(RDMACM_LIBS) $(GTEST_LIBS) -lrapidcheck
tests_unit_unit_tests_SOURCES =

include tests/unit/engine.inc
include tests/unit/fabric.inc
include tests/unit/match.inc
include tests/unit/window.inc
