# OPENIB_REQUIRE_MODULE(PREFIX, PKG-CONFIG-NAME, DEBIAN-PACKAGE)
AC_DEFUN([OPENIB_REQUIRE_MODULE], [
    PKG_CHECK_MODULES([$1], [$2], [],
        [AC_MSG_ERROR([$2 is missing; install the Debian package $3])])
])

# OPENIB_REQUIRE_HEADER(HEADER, DEBIAN-PACKAGE)
AC_DEFUN([OPENIB_REQUIRE_HEADER], [
    AC_CHECK_HEADER([$1], [], [AC_MSG_ERROR([$1 is missing; install the Debian package $2])], [ ])
])

# Sets MPI_CPPFLAGS and MPI_LIBS for MPI programs, OMPI_CPPFLAGS and OMPI_LIBS for code that uses
# Open MPI's internal headers, and OMPI_SERIES.
AC_DEFUN([OPENIB_FIND_OPEN_MPI], [
    AC_ARG_VAR([MPICC], [the mpicc of the Open MPI to build for])
    AC_ARG_VAR([MPIFC], [the mpifort of the same Open MPI])
    AC_ARG_WITH([ompi-source], [AS_HELP_STRING([--with-ompi-source=DIR],
        [a configured source tree of the same Open MPI version, for an installation
         without internal headers])])
    AC_PATH_PROGS([MPICC], [mpicc.openmpi mpicc])
    AC_PATH_PROGS([MPIFC], [mpifort.openmpi mpifort])
    ompi_version=$("$MPICC" --showme:version 2>&1 | sed -n 's/.*Open MPI \(@<:@0-9.@:>@*\).*/\1/p')
    AS_CASE([$ompi_version],
        [4.1.*], [OMPI_SERIES=4.1],
        [5.0.*], [OMPI_SERIES=5.0],
        [""], [AC_MSG_ERROR([Open MPI is missing; install the Debian package libopenmpi-dev, or set MPICC])],
        [AC_MSG_ERROR([Open MPI $ompi_version is not supported; openib builds for 4.1 and 5.0])])
    AC_MSG_NOTICE([building for Open MPI $ompi_version])

    for dir in $("$MPICC" --showme:incdirs); do
        MPI_CPPFLAGS="$MPI_CPPFLAGS -isystem $dir"
        AS_IF([test -d "$dir/openmpi"], [OMPI_CPPFLAGS="$OMPI_CPPFLAGS -isystem $dir/openmpi"])
    done
    MPI_CPPFLAGS="$MPI_CPPFLAGS -DOMPI_SKIP_MPICXX"
    MPI_LIBS=$("$MPICC" --showme:link)

    AS_IF([test -n "$with_ompi_source"], [
        source=$(cd "$with_ompi_source" && pwd)
        AS_IF([test ! -f "$source/opal/include/opal_config.h"],
            [AC_MSG_ERROR([$with_ompi_source is not a configured Open MPI tree: run ./configure in it, with the options of the installation (ompi_info --config)])])
        source_version=$(sed -n -E 's/^(major|minor|release)=//p' "$source/VERSION" | paste -s -d .)
        AS_IF([test "$source_version" != "$ompi_version"],
            [AC_MSG_ERROR([$with_ompi_source holds Open MPI $source_version, but $MPICC belongs to $ompi_version])])
        OMPI_CPPFLAGS="-isystem $source"
        for layer in opal orte ompi; do
            OMPI_CPPFLAGS="$OMPI_CPPFLAGS -isystem $source/$layer/include"
        done
    ])
    OMPI_CPPFLAGS="$OMPI_CPPFLAGS $MPI_CPPFLAGS $PMIX_CFLAGS $HWLOC_CFLAGS"
    OMPI_LIBS="$MPI_LIBS -lopen-pal"

    OPENIB_REQUIRE_HEADER([event2/event.h], [libevent-dev])
    saved_cppflags=$CPPFLAGS
    CPPFLAGS="$CPPFLAGS $OMPI_CPPFLAGS"
    AC_MSG_CHECKING([for Open MPI's internal headers])
    AC_PREPROC_IFELSE([AC_LANG_SOURCE([[#include "opal_config.h"
#if !__has_include("opal/mca/btl/btl.h")
#error
#endif]])],
        [AC_MSG_RESULT([yes])],
        [AC_MSG_ERROR([this Open MPI was installed without its internal headers (--with-devel-headers).
Unpack the source of Open MPI $ompi_version, run ./configure in it with the options of the
installation (ompi_info --config), and pass that folder as --with-ompi-source=DIR])])
    CPPFLAGS=$saved_cppflags

    AC_SUBST([OMPI_SERIES])
    AC_SUBST([MPI_CPPFLAGS])
    AC_SUBST([MPI_LIBS])
    AC_SUBST([OMPI_CPPFLAGS])
    AC_SUBST([OMPI_LIBS])
])
