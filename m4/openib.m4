# OPENIB_LACKS(PART, LIBRARY, DEBIAN-PACKAGE, RHEL-PACKAGE): adds a row to the table lacks_PART.
AC_DEFUN([OPENIB_LACKS], [
    lacks_$1="$lacks_$1
$(printf '    %-26s %-24s %s' '$2' '$3' '$4')"
])

# OPENIB_TABLE(ROWS)
AC_DEFUN([OPENIB_TABLE], [$(printf '    %-26s %-24s %s' Library 'Debian package' 'RHEL package')$1])

# OPENIB_MODULE(PART, PREFIX, PKG-CONFIG-NAME, DEBIAN-PACKAGE, RHEL-PACKAGE)
AC_DEFUN([OPENIB_MODULE], [
    PKG_CHECK_MODULES([$2], [$3], [], [OPENIB_LACKS([$1], [$3], [$4], [$5])])
])

# OPENIB_HEADER(PART, HEADER, LIBRARY, DEBIAN-PACKAGE, RHEL-PACKAGE)
AC_DEFUN([OPENIB_HEADER], [
    AC_MSG_CHECKING([for $2])
    AC_PREPROC_IFELSE([AC_LANG_SOURCE([[#if !__has_include(<$2>)
#error
#endif]])], [AC_MSG_RESULT([yes])], [AC_MSG_RESULT([no]); OPENIB_LACKS([$1], [$3], [$4], [$5])])
])

# OPENIB_OPTIONAL(PART, CONDITIONAL, WHAT): --enable-PART insists on it, and --disable-PART leaves
# it out. Otherwise it is built if nothing in lacks_PART is missing.
AC_DEFUN([OPENIB_OPTIONAL], [
    AC_ARG_ENABLE(m4_translit([$1], [_], [-]),
        [AS_HELP_STRING([--disable-]m4_translit([$1], [_], [-]), [leave out $3])])
    AS_IF([test -n "$lacks_$1" && test "$enable_$1" = yes], [lacks_plugin=$lacks_plugin$lacks_$1],
        [test -n "$lacks_$1" && test "$enable_$1" != no], [
            enable_$1=no
            left_out="$left_out
  $3"
            lacks_optional=$lacks_optional$lacks_$1])
    AM_CONDITIONAL([$2], [test "$enable_$1" != no])
])
