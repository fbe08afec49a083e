if HAVE_TEST_LIBRARIES
check_LTLIBRARIES += tests/verbs/librig.la
tests_verbs_librig_la_SOURCES = \
    tests/verbs/cm_rig.cc \
    tests/verbs/cm_rig.h \
    tests/verbs/rig.cc \
    tests/verbs/rig.h

# For any device; softhca is preloaded.
check_PROGRAMS += tests/verbs/verbs_test
tests_verbs_verbs_test_SOURCES = \
    tests/verbs/cm_test.cc \
    tests/verbs/error_test.cc \
    tests/verbs/transfer_test.cc
tests_verbs_verbs_test_LDADD = tests/verbs/librig.la $(GTEST_LIBS) $(RDMACM_LIBS) $(IBVERBS_LIBS)

# The ConnectX model is preloaded.
check_PROGRAMS += tests/verbs/connectx_test
tests_verbs_connectx_test_SOURCES = \
    tests/verbs/connectx_direct_test.cc \
    tests/verbs/connectx_rig.h \
    tests/verbs/connectx_test.cc
tests_verbs_connectx_test_LDADD = tests/verbs/librig.la $(GTEST_LIBS) $(RDMACM_LIBS) \
    $(IBVERBS_LIBS) -lmlx5

check_PROGRAMS += tests/verbs/softhca_test
tests_verbs_softhca_test_SOURCES = \
    tests/verbs/softhca_child.h \
    tests/verbs/softhca_cost_test.cc \
    tests/verbs/softhca_fault_test.cc \
    tests/verbs/softhca_large_test.cc \
    tests/verbs/softhca_order_test.cc \
    tests/verbs/softhca_process_test.cc \
    tests/verbs/softhca_profile_test.cc \
    tests/verbs/softhca_rig.h \
    tests/verbs/softhca_strict_test.cc
tests_verbs_softhca_test_LDADD = tests/verbs/librig.la contrib/softhca/libsofthca_core.la \
    $(GTEST_LIBS) $(RDMACM_LIBS) $(IBVERBS_LIBS)
endif
