# Finds the Open MPI to build for, its internal headers, and the libraries that it uses.

# Sets ompi_version, OMPI_SERIES, MPI_BIN, and MPI_CPPFLAGS and MPI_LIBS for MPI programs.
AC_DEFUN([OPENIB_FIND_OPEN_MPI], [
    AC_ARG_VAR([MPICC], [the mpicc of the Open MPI to build for])
    AC_ARG_VAR([MPIFC], [ignored: the mpifort beside MPICC is used])
    AC_MSG_CHECKING([for Open MPI])
    AS_IF([test "$cross_compiling" = yes && test -z "$MPICC"], [
        ompi_version=$($PKG_CONFIG --modversion ompi-c 2>&AS_MESSAGE_LOG_FD)
        mpi_includes=$($PKG_CONFIG --cflags-only-I ompi-c 2>&AS_MESSAGE_LOG_FD | sed 's/\(^\| \)-I/ /g')
        MPI_LIBS=$($PKG_CONFIG --libs ompi-c 2>&AS_MESSAGE_LOG_FD)
        MPI_BIN=$(PKG_CONFIG_SYSROOT_DIR= $PKG_CONFIG --variable=exec_prefix ompi-c)/bin
    ], [
        # Debian's plain mpicc may belong to another MPI. RHEL keeps its own off the PATH.
        for candidate in "${MPICC:-mpicc}" mpicc.openmpi /usr/lib64/openmpi/bin/mpicc; do
            ompi_version=$("$candidate" --showme:version 2>&1 | sed -n 's/.*Open MPI \(@<:@0-9@:>@\)/\1/p')
            AS_IF([test -n "$ompi_version$MPICC"], [break])
        done
        AS_IF([test -n "$ompi_version"], [
            MPI_BIN=$(cd "$(dirname "$(command -v "$candidate")")" && pwd)
            mpi_includes=$("$candidate" --showme:incdirs)
            mpi_library_path=$("$candidate" --showme:libdirs | tr ' ' :)
            MPI_LIBS=$("$candidate" --showme:link)
        ], [test -n "$MPICC"], [AC_MSG_ERROR([MPICC=$MPICC is not the mpicc of an Open MPI, or does not run])])
    ])
    ompi_version=$(echo "$ompi_version" | sed 's/@<:@^0-9.@:>@.*//')
    AC_MSG_RESULT([${ompi_version:-no}${MPI_BIN:+ in $MPI_BIN}])
    OMPI_SERIES=${ompi_version%.*}
    AS_CASE([$OMPI_SERIES],
        [4.1 | 5.0], [OMPI_LIBS="$MPI_LIBS -lopen-pal"],
        [6.0], [OMPI_LIBS="$MPI_LIBS -lopen_mpi -lopen-pal"],
        [""], [OPENIB_LACKS([plugin], [Open MPI 4.1, 5.0 or 6.0], [libopenmpi-dev], [openmpi-devel])],
        [AC_MSG_ERROR([Open MPI $ompi_version is not supported; set MPICC to that of a 4.1, 5.0 or 6.0])])
    for dir in $mpi_includes; do
        # -isystem would move the compiler's own folder ahead of its C++ headers.
        AS_IF([test "$dir" != /usr/include], [MPI_CPPFLAGS="$MPI_CPPFLAGS -isystem $dir"])
        AS_IF([test -f "$dir/mpi.h"], [: "${mpi_h=$dir/mpi.h}"])
        AS_IF([test -f "$dir/openmpi/opal/mca/btl/btl.h"], [OMPI_CPPFLAGS="-isystem $dir/openmpi"])
    done
    MPI_CPPFLAGS="$MPI_CPPFLAGS -DOMPI_SKIP_MPICXX"
    : >ompi-info.txt
    AS_IF([test -n "$mpi_library_path"], [OPENIB_ASK_OPEN_MPI])
    AC_SUBST([OMPI_SERIES])
    AC_SUBST([MPI_BIN])
    AC_SUBST([MPI_CPPFLAGS])
    AC_SUBST([MPI_LIBS])
    AC_SUBST([OMPI_LIBS])
])

# Writes ompi-info.txt, and sets ompi_dependencies to what ldd says of Open MPI.
AC_DEFUN([OPENIB_ASK_OPEN_MPI], [
    env -u OMPI_MCA_btl -u OMPI_MCA_mca_base_component_path "$MPI_BIN/ompi_info" --parsable --all \
        >ompi-info.txt 2>&AS_MESSAGE_LOG_FD
    AS_IF([! grep -q '^option:dlopen:' ompi-info.txt],
        [AC_MSG_ERROR([$MPI_BIN/ompi_info does not run (see config.log); load this Open MPI's module first])])
    AS_IF([grep -q '^option:dlopen:no' ompi-info.txt], [AC_MSG_ERROR([this Open MPI cannot load plug-ins.
Build it again without --disable-dlopen (which --enable-static implies in 4.1), or set MPICC to another.])])
    ompi_libdir=$(sed -n 's/^path:libdir://p' ompi-info.txt)
    ompi_components=$(sed -n 's/^path:pkglibdir://p' ompi-info.txt | sed -n 1p)
    AS_IF([grep -qs mca_btl_openib_component "$ompi_libdir/libopen-pal.so"],
        [AC_MSG_ERROR([this Open MPI has the stock openib built in, and would ignore ours.
Build it again with --without-verbs or --enable-mca-dso, or set MPICC to another.])])
    ompi_dependencies=$(ldd "$ompi_libdir/libopen-pal.so" "$ompi_components"/mca_pmix_ext*.so 2>/dev/null)
])

# OPENIB_MODULE_OF_OPEN_MPI(PREFIX, PKG-CONFIG-NAME, LIBRARY, HEADER, DEBIAN-PACKAGE, RHEL-PACKAGE):
# the copy that Open MPI loads, if that has headers of its own; otherwise the system's.
AC_DEFUN([OPENIB_MODULE_OF_OPEN_MPI], [
    dir=$(echo "$ompi_dependencies" | sed -n 's|.*lib$3@<:@-.@:>@.* => \(/.*\)/@<:@^/@:>@* (.*|\1|p' | sed -n 1p)
    dir=$(test -z "$dir" || { cd "$dir" && pwd; })
    AS_IF([test -z "$$1_CFLAGS$$1_LIBS" && test -f "${dir%/*}/include/$4" &&
           test "${dir%/*}" != /usr && test -n "${dir%/*}"], [
        $1_CFLAGS="-isystem ${dir%/*}/include"
        $1_LIBS="-L$dir -Wl,-rpath,$dir -l$3"])
    OPENIB_MODULE([plugin], [$1], [$2], [$5], [$6])
])

AC_DEFUN([OPENIB_FIND_LIBRARIES_OF_OPEN_MPI], [
    OPENIB_MODULE_OF_OPEN_MPI([HWLOC], [hwloc >= 2.1], [hwloc], [hwloc.h], [libhwloc-dev], [hwloc-devel])
    OPENIB_MODULE_OF_OPEN_MPI([LIBEVENT], [libevent], [event_core], [event2/event.h],
        [libevent-dev], [libevent-devel])
    embedded_pmix=no
    AS_IF([grep -q '^mca:pmix:pmix3x:' ompi-info.txt], [embedded_pmix=yes])
    AS_IF([test $embedded_pmix = no || test -z "$with_ompi_source"], [
        OPENIB_MODULE_OF_OPEN_MPI([PMIX], [pmix], [pmix], [pmix.h], [libpmix-dev], [pmix-devel])
        TOOL_PMIX_CFLAGS=$PMIX_CFLAGS TOOL_PMIX_LIBS=$PMIX_LIBS
    ], [
        PMIX_CFLAGS="-isystem $(pwd)/ompi-headers/embedded-pmix"
        # openib_top does not load Open MPI, so it cannot call that copy.
        OPENIB_MODULE([tools], [TOOL_PMIX], [pmix], [libpmix-dev], [pmix-devel])
    ])
    AM_CONDITIONAL([EMBEDDED_PMIX], [test $embedded_pmix = yes])
])

# Sets OMPI_CPPFLAGS, for code that includes the internal headers.
AC_DEFUN([OPENIB_FIND_INTERNAL_HEADERS], [
    AC_ARG_WITH([ompi-source], [AS_HELP_STRING([--with-ompi-source=TARBALL-OR-FOLDER],
        [the source of the same Open MPI release, for an installation without internal headers])])
    others="$MPI_CPPFLAGS $PMIX_CFLAGS $HWLOC_CFLAGS $LIBEVENT_CFLAGS"
    run_path=$mpi_library_path${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
    AC_MSG_CHECKING([for Open MPI's internal headers])
    AS_IF([test "${with_ompi_source:-no}" != no], [
        AS_IF([test -z "$mpi_library_path"], [AC_MSG_ERROR([--with-ompi-source needs an Open MPI that runs here])])
        # The shell leaves a ~ after --option= alone.
        AS_CASE([$with_ompi_source], ["~/"*], [with_ompi_source=$HOME/${with_ompi_source@%:@??}])
        LIBS="$OMPI_LIBS $PMIX_LIBS" LD_LIBRARY_PATH=$run_path bash "$srcdir/contrib/ompi-headers/make-headers" \
            "$with_ompi_source" ompi-info.txt "$mpi_h" ompi-headers $CXX $CPPFLAGS $others 2>conftest.why ||
            { cat conftest.why >&AS_MESSAGE_LOG_FD; AC_MSG_ERROR([$(tail -n 1 conftest.why)]); }
        OMPI_CPPFLAGS=
        for dir in . opal/include orte/include ompi/include; do
            OMPI_CPPFLAGS="$OMPI_CPPFLAGS -isystem $(pwd)/ompi-headers/$dir"
        done
        AC_MSG_RESULT([made from $with_ompi_source])
    ], [test -n "$OMPI_CPPFLAGS"], [AC_MSG_RESULT([installed])],
        [AC_MSG_ERROR([the Open MPI in $MPI_BIN was installed without them.
Download the source of Open MPI $ompi_version, and add --with-ompi-source=openmpi-$ompi_version.tar.bz2])])
    AC_SUBST([OMPI_CPPFLAGS], ["$OMPI_CPPFLAGS $others"])
    AS_IF([test -n "$mpi_library_path"], [OPENIB_PROVE_INTERNAL_HEADERS])
])

AC_DEFUN([OPENIB_PROVE_INTERNAL_HEADERS], [
    AC_MSG_CHECKING([that the headers match the installed libraries])
    AS_IF([! { $CXX -I"$srcdir" $CPPFLAGS $OMPI_CPPFLAGS -c -o conftest.o "$srcdir/contrib/ompi-headers/prove.cc" &&
        $CXX -o conftest conftest.o $OMPI_LIBS $PMIX_LIBS -ldl; } >&AS_MESSAGE_LOG_FD 2>&1],
        [AC_MSG_ERROR([they do not compile or link; config.log has the errors])])
    AS_IF([why=$(LD_LIBRARY_PATH=$run_path ./conftest 2>&1)], [AC_MSG_RESULT([yes])],
        [AC_MSG_ERROR([they do not. $why
Give --with-ompi-source the source that this Open MPI was built from, with its packager's patches.
If that fails too, run ./configure in that source first, with the options of 'ompi_info --config'.])])
])
