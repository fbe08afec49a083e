AC_INIT([openib], [1.4.0])
AC_CONFIG_AUX_DIR([build-aux])
AC_CONFIG_MACRO_DIRS([m4])
AM_INIT_AUTOMAKE([foreign subdir-objects tar-ustar -Wall -Wno-portability])
AM_SILENT_RULES([yes])

# Line tables alone serve backtraces and profiles, and save a third of the compiler's time.
: "${CFLAGS=-O2 -g1}" "${CXXFLAGS=-O2 -g1}"
AC_PROG_CC
AC_PROG_CXX
PKG_PROG_PKG_CONFIG
AS_IF([test -z "$PKG_CONFIG"], [OPENIB_LACKS([plugin], [pkg-config], [pkgconf], [pkgconf-pkg-config])])

AC_LANG_PUSH([C++])
CXX="$CXX -std=c++20"
AC_MSG_CHECKING([for a C++20 compiler])
AC_COMPILE_IFELSE([AC_LANG_PROGRAM([[#include <bit>]], [[return std::bit_cast<int>(0U);]])],
    [AC_MSG_RESULT([yes])],
    [AC_MSG_RESULT([no]); OPENIB_LACKS([plugin], [GCC 11 or Clang 14], [g++], [gcc-c++ (8: gcc-toolset-12)])])

AC_ARG_ENABLE([werror], [AS_HELP_STRING([--enable-werror], [treat warnings as errors])])
WARNINGS="-Wall -Wextra"
AS_IF([test "$enable_werror" = yes], [WARNINGS="$WARNINGS -Werror"])
AC_SUBST([WARNINGS])

OPENIB_FIND_OPEN_MPI
OPENIB_FIND_LIBRARIES_OF_OPEN_MPI
# ECE came with rdma-core 31, in both libraries, and ibv_query_qp_data_in_order with 36.
OPENIB_MODULE([plugin], [IBVERBS], [libibverbs >= 1.14], [libibverbs-dev], [rdma-core-devel])
OPENIB_MODULE([plugin], [RDMACM], [librdmacm >= 1.3], [librdmacm-dev], [rdma-core-devel])
OPENIB_HEADER([plugin], [fmt/core.h], [fmt], [libfmt-dev], [fmt-devel (EPEL)])
OPENIB_HEADER([plugin], [nlohmann/json_fwd.hpp], [nlohmann/json], [nlohmann-json3-dev], [json-devel (EPEL)])
OPENIB_HEADER([plugin], [boost/intrusive/list.hpp], [Boost], [libboost-dev], [boost-devel])
OPENIB_HEADER([plugin], [xxhash.h], [xxHash], [libxxhash-dev], [xxhash-devel])

OPENIB_HEADER([tools], [CLI/Version.hpp], [CLI11], [libcli11-dev], [cli11-devel (EPEL)])
OPENIB_OPTIONAL([tools], [BUILD_TOOLS], [[openib_info, openib_top and openib_perftest]])

OPENIB_MODULE([softhca], [INIH], [inih], [libinih-dev], [inih-devel])
OPENIB_OPTIONAL([softhca], [BUILD_SOFTHCA], [softhca (openib_run --soft)])

OPENIB_MODULE([unit_tests], [GTEST], [gtest_main], [libgtest-dev], [gtest-devel (EPEL)])
OPENIB_HEADER([unit_tests], [rapidcheck/Seq.h], [RapidCheck], [librapidcheck-dev], [none])
AC_CHECK_LIB([boost_context], [make_fcontext], [:],
    [OPENIB_LACKS([unit_tests], [Boost.Context], [libboost-context-dev], [boost-devel])])
AS_IF([test "$enable_softhca" = no], [enable_unit_tests=no])
OPENIB_OPTIONAL([unit_tests], [HAVE_TEST_LIBRARIES], [the unit tests])

PKG_CHECK_MODULES([OPENCL], [OpenCL], [have_opencl=yes], [have_opencl=no])
AM_CONDITIONAL([HAVE_ACCELERATORS], [test "$OMPI_SERIES" != 4.1])
AM_CONDITIONAL([HAVE_OPENCL], [test $have_opencl = yes])
AC_CHECK_PROG([GO], [go], [go])
AM_CONDITIONAL([HAVE_GO], [test -n "$GO"])
AM_CONDITIONAL([HAVE_SESSIONS], [test "$OMPI_SERIES" != 4.1])

# Two parts may lack the same library.
lacks_plugin=$(echo "$lacks_plugin" | sort -u) lacks_optional=$(echo "$lacks_optional" | sort -u)
AS_IF([test -n "$lacks_optional"], [optional="
Left out unless these are installed too:$left_out
OPENIB_TABLE([$lacks_optional])"])
AS_IF([test -n "$lacks_plugin"], [AC_MSG_ERROR([install what is missing:
OPENIB_TABLE([$lacks_plugin])$optional])])
OPENIB_FIND_INTERNAL_HEADERS
AC_LANG_POP([C++])

# Last, so that a refusal does not wait for these slow checks.
AM_PROG_AR
LT_INIT([disable-static pic-only])

# Libtool 2.5 passes -Werror to the link, where Clang finds its -pthread unused. Only libtool knows
# -Wc, so this follows all checks.
AS_IF([test "$enable_werror" = yes], [LDFLAGS="$LDFLAGS -Wc,-Wno-error"])

AC_CONFIG_FILES([Makefile])
AC_CONFIG_LINKS([GNUmakefile:contrib/lib/batches.mk])
AC_OUTPUT
AC_MSG_NOTICE([openib will be built for Open MPI $ompi_version in $MPI_BIN.$optional])
