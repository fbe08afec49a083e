if HAVE_TEST_LIBRARIES
check_PROGRAMS += tests/common/settings_test
tests_common_settings_test_SOURCES = tests/common/choice_test.cc tests/common/settings_test.cc
tests_common_settings_test_LDADD = libsettings.la libengine.la $(GTEST_LIBS)

check_PROGRAMS += tests/common/completion_test
tests_common_completion_test_SOURCES = tests/common/completion_test.cc
tests_common_completion_test_CPPFLAGS = $(plugin_cppflags)
tests_common_completion_test_LDADD = $(OMPI_LIBS) $(GTEST_LIBS)

check_PROGRAMS += tests/common/memory_hooks_test
tests_common_memory_hooks_test_SOURCES = \
	btl_openib/memory/mappings.cc \
	opal/mca/common/openib/memory_hooks.cc \
	opal/mca/common/openib/patches/c_library.cc \
	tests/common/memory_hooks_test.cc
tests_common_memory_hooks_test_CPPFLAGS = $(plugin_cppflags)
tests_common_memory_hooks_test_LDADD = $(OMPI_LIBS) $(GTEST_LIBS)
endif

# For the guard. -rpath makes libtool build them as shared libraries.
other_build_ldflags = $(plugin_ldflags) -rpath $(componentdir)
check_LTLIBRARIES += tests/common/other_debug.la
tests_common_other_debug_la_SOURCES = tests/common/other_build.cc
tests_common_other_debug_la_CPPFLAGS = $(plugin_cppflags) -DOTHER_DEBUG
tests_common_other_debug_la_CXXFLAGS = $(plugin_cxxflags)
tests_common_other_debug_la_LDFLAGS = $(other_build_ldflags)
check_LTLIBRARIES += tests/common/other_cuda.la
tests_common_other_cuda_la_SOURCES = tests/common/other_build.cc
tests_common_other_cuda_la_CPPFLAGS = $(plugin_cppflags) -DOTHER_CUDA
tests_common_other_cuda_la_CXXFLAGS = $(plugin_cxxflags)
tests_common_other_cuda_la_LDFLAGS = $(other_build_ldflags)
check_LTLIBRARIES += tests/common/other_field.la
tests_common_other_field_la_SOURCES = tests/common/other_build.cc
tests_common_other_field_la_CPPFLAGS = $(plugin_cppflags) -DOTHER_FIELD
tests_common_other_field_la_CXXFLAGS = $(plugin_cxxflags)
tests_common_other_field_la_LDFLAGS = $(other_build_ldflags)
check_LTLIBRARIES += tests/common/other_series.la
tests_common_other_series_la_SOURCES = tests/common/other_build.cc
tests_common_other_series_la_CPPFLAGS = $(plugin_cppflags) -DOTHER_SERIES
tests_common_other_series_la_CXXFLAGS = $(plugin_cxxflags)
tests_common_other_series_la_LDFLAGS = $(other_build_ldflags)
check_LTLIBRARIES += tests/common/other_release.la
tests_common_other_release_la_SOURCES = tests/common/other_build.cc
tests_common_other_release_la_CPPFLAGS = $(plugin_cppflags) -DOTHER_RELEASE
tests_common_other_release_la_CXXFLAGS = $(plugin_cxxflags)
tests_common_other_release_la_LDFLAGS = $(other_build_ldflags)
