ACLOCAL_AMFLAGS = -I m4

AM_CPPFLAGS = -I$(top_srcdir) -DFMT_HEADER_ONLY -DXXH_INLINE_ALL $(IBVERBS_CFLAGS) $(RDMACM_CFLAGS)
AM_CFLAGS = $(WARNINGS)
AM_CXXFLAGS = $(WARNINGS) -pthread

componentdir = $(libdir)/openib

# Each folder's Makefile.inc adds to these.
bin_PROGRAMS =
bin_SCRIPTS =
check_PROGRAMS =
check_SCRIPTS =
check_LTLIBRARIES =
noinst_PROGRAMS =
noinst_LTLIBRARIES =
lib_LTLIBRARIES =
component_LTLIBRARIES =
dist_man_MANS =
CLEANFILES =
TESTS =
EXTRA_DIST = autogen.sh AUTHORS CONTRIBUTING.md LICENSE NEWS.md contrib/ompi-headers debian \
	openib.spec
DISTCLEANFILES = ompi-info.txt

distclean-local:
	rm -rf ompi-headers

# Builds the test programs without running them.
.PHONY: test-programs
test-programs: all $(check_LTLIBRARIES) $(check_PROGRAMS) $(check_SCRIPTS)

include btl_openib/Makefile.inc
include opal/Makefile.inc
include ompi/mca/mtl/openib/Makefile.inc
include ompi/mca/osc/openib/Makefile.inc
include ompi/mpi/f77/Makefile.inc
include contrib/softgpu/Makefile.inc
include contrib/tools/openib_run.inc
if BUILD_SOFTHCA
include contrib/softhca/Makefile.inc
endif
if BUILD_TOOLS
include contrib/tools/Makefile.inc
include contrib/bench/Makefile.inc
endif
include contrib/guest/Makefile.inc
include docs/Makefile.inc
include examples/Makefile.inc
include tests/Makefile.inc
include tests/unit/Makefile.inc
include tests/sim/Makefile.inc
include tests/common/Makefile.inc
include tests/verbs/Makefile.inc
include tests/fuzz/Makefile.inc
include contrib/bench/scale/Makefile.inc
include tests/mpi/Makefile.inc
