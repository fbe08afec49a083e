mpi_test_cppflags = -I$(top_srcdir) -D_GNU_SOURCE $(MPI_CPPFLAGS)
mpi_test_libs = tests/mpi/libharness.la $(MPI_LIBS) -lpthread

check_LTLIBRARIES += tests/mpi/libharness.la
tests_mpi_libharness_la_SOURCES = \
    tests/mpi/counters.c \
    tests/mpi/cuda.c \
    tests/mpi/gpu_calls.h \
    tests/mpi/gpu_memory.c \
    tests/mpi/harness.c \
    tests/mpi/harness.h \
    tests/mpi/payload.c
tests_mpi_libharness_la_CPPFLAGS = $(mpi_test_cppflags)

check_PROGRAMS += tests/mpi/mpi_tests
tests_mpi_mpi_tests_SOURCES = \
    tests/mpi/accounting.c \
    tests/mpi/atomics.c \
    tests/mpi/background.c \
    tests/mpi/buffers.c \
    tests/mpi/cache.c \
    tests/mpi/collectives.c \
    tests/mpi/crowd.c \
    tests/mpi/datatypes.c \
    tests/mpi/failure.c \
    tests/mpi/flow.c \
    tests/mpi/fork.c \
    tests/mpi/gpu.c \
    tests/mpi/held.c \
    tests/mpi/held.h \
    tests/mpi/held_at_random.c \
    tests/mpi/matching.c \
    tests/mpi/modes.c \
    tests/mpi/mtl.c \
    tests/mpi/mpi_tests.c \
    tests/mpi/pages.c \
    tests/mpi/signals.c \
    tests/mpi/sizes.c \
    tests/mpi/tests.h \
    tests/mpi/threads.c \
    tests/mpi/traffic.c \
    tests/mpi/window_edges.c \
    tests/mpi/window_locks.c \
    tests/mpi/window_model.c \
    tests/mpi/window_types.c \
    tests/mpi/window_types.h \
    tests/mpi/windows.c
tests_mpi_mpi_tests_CPPFLAGS = $(mpi_test_cppflags)
tests_mpi_mpi_tests_LDADD = $(mpi_test_libs)

check_PROGRAMS += tests/mpi/mpi_dynamic
tests_mpi_mpi_dynamic_CPPFLAGS = $(mpi_test_cppflags)
tests_mpi_mpi_dynamic_LDADD = $(mpi_test_libs)

check_PROGRAMS += tests/mpi/mpi_watched
tests_mpi_mpi_watched_CPPFLAGS = $(mpi_test_cppflags)
tests_mpi_mpi_watched_LDADD = $(MPI_LIBS)

check_PROGRAMS += tests/mpi/mpi_profiled
tests_mpi_mpi_profiled_CPPFLAGS = $(mpi_test_cppflags)
tests_mpi_mpi_profiled_LDFLAGS = -export-dynamic
tests_mpi_mpi_profiled_LDADD = $(mpi_test_libs)

check_PROGRAMS += tests/mpi/without_userfaultfd

EXTRA_DIST += tests/mpi/slices.go
if HAVE_GO
check_SCRIPTS += tests/mpi/slices
CLEANFILES += tests/mpi/slices
tests/mpi/slices: tests/mpi/slices.go
	@$(MKDIR_P) $(@D)
	$(AM_V_GEN)cache=$$(mktemp -d) && GOCACHE=$$cache GOPATH=$$cache CC='$(CC)' \
	    CGO_CFLAGS='$(MPI_CPPFLAGS)' CGO_LDFLAGS='$(MPI_LIBS)' $(GO) build -o $@ $<; \
	    status=$$?; rm -rf $$cache; exit $$status
endif

if HAVE_SESSIONS
check_PROGRAMS += tests/mpi/mpi_sessions
tests_mpi_mpi_sessions_CPPFLAGS = $(mpi_test_cppflags)
tests_mpi_mpi_sessions_LDADD = $(mpi_test_libs)

check_PROGRAMS += tests/mpi/mpi_partitioned
tests_mpi_mpi_partitioned_CPPFLAGS = $(mpi_test_cppflags)
tests_mpi_mpi_partitioned_LDADD = $(mpi_test_libs)
endif

if HAVE_OPENCL
check_PROGRAMS += tests/mpi/mpi_opencl
tests_mpi_mpi_opencl_CPPFLAGS = $(mpi_test_cppflags) $(OPENCL_CFLAGS)
tests_mpi_mpi_opencl_LDADD = $(mpi_test_libs) $(OPENCL_LIBS)
endif

EXTRA_DIST += tests/mpi/armci_order.c

# The cases compile the Fortran programs as a user would, against the installed library.
EXTRA_DIST += tests/mpi/gpu_arrays.py tests/mpi/melt.lammps tests/mpi/names.f tests/mpi/ring.F90 \
	tests/mpi/ring.py tests/mpi/water.nw
