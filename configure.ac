AC_INIT([openib], [1.0.0])
AC_CONFIG_AUX_DIR([build-aux])
AC_CONFIG_MACRO_DIRS([m4])
AM_INIT_AUTOMAKE([foreign subdir-objects tar-ustar -Wall -Wno-portability])
AM_SILENT_RULES([yes])

AC_PROG_CC
AC_PROG_CXX
AC_PROG_FC
AM_PROG_AR
LT_INIT([disable-static pic-only])
PKG_PROG_PKG_CONFIG

AC_LANG([C++])
CXX="$CXX -std=c++20"
AC_MSG_CHECKING([for a C++20 compiler])
AC_COMPILE_IFELSE([AC_LANG_PROGRAM([[#include <span>]], [[std::span<int> empty;]])],
    [AC_MSG_RESULT([yes])],
    [AC_MSG_ERROR([no C++20 compiler; install the Debian package g++])])

AC_ARG_ENABLE([werror], [AS_HELP_STRING([--enable-werror], [treat warnings as errors])])
WARNINGS="-Wall -Wextra"
AS_IF([test "$enable_werror" = yes], [WARNINGS="$WARNINGS -Werror"])
AC_SUBST([WARNINGS])

OPENIB_REQUIRE_MODULE([IBVERBS], [libibverbs], [libibverbs-dev])
OPENIB_REQUIRE_MODULE([RDMACM], [librdmacm], [librdmacm-dev])
OPENIB_REQUIRE_MODULE([HWLOC], [hwloc], [libhwloc-dev])
OPENIB_REQUIRE_MODULE([PMIX], [pmix], [libpmix-dev])
OPENIB_REQUIRE_MODULE([INIH], [inih], [libinih-dev])
OPENIB_REQUIRE_HEADER([fmt/core.h], [libfmt-dev])
OPENIB_REQUIRE_HEADER([xxhash.h], [libxxhash-dev])
OPENIB_REQUIRE_HEADER([CLI/Version.hpp], [libcli11-dev])
OPENIB_REQUIRE_HEADER([nlohmann/json_fwd.hpp], [nlohmann-json3-dev])
OPENIB_FIND_OPEN_MPI

# Only the tests and the examples need these.
have_test_libraries=yes
PKG_CHECK_MODULES([GTEST], [gtest_main], [], [have_test_libraries=no])
AC_CHECK_HEADER([rapidcheck/Seq.h], [], [have_test_libraries=no], [ ])
AS_IF([test $have_test_libraries = no],
    [AC_MSG_NOTICE([the unit tests need the Debian packages libgtest-dev and librapidcheck-dev])])
AM_CONDITIONAL([HAVE_TEST_LIBRARIES], [test $have_test_libraries = yes])
AS_IF([test -z "$FC"], [AC_MSG_NOTICE([the Fortran tests need the Debian package gfortran])])
AM_CONDITIONAL([HAVE_FORTRAN], [test -n "$FC"])
PKG_CHECK_MODULES([OPENCL], [OpenCL], [have_opencl=yes],
    [AC_MSG_NOTICE([the OpenCL test needs the Debian package ocl-icd-opencl-dev])])
AM_CONDITIONAL([HAVE_OPENCL], [test "$have_opencl" = yes])
AM_CONDITIONAL([HAVE_SESSIONS], [test $OMPI_SERIES != 4.1])

AC_CONFIG_FILES([Makefile])
AC_OUTPUT
