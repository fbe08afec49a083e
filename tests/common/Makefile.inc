if HAVE_TEST_LIBRARIES
check_PROGRAMS += tests/common/settings_test
tests_common_settings_test_SOURCES = tests/common/settings_test.cc
tests_common_settings_test_LDADD = libsettings.la libengine.la $(GTEST_LIBS)

check_PROGRAMS += tests/common/memory_hooks_test
tests_common_memory_hooks_test_SOURCES = \
	opal/mca/common/openib/memory_hooks.cc \
	tests/common/memory_hooks_test.cc
tests_common_memory_hooks_test_CPPFLAGS = $(plugin_cppflags)
tests_common_memory_hooks_test_LDADD = $(OMPI_LIBS) $(GTEST_LIBS)
endif
