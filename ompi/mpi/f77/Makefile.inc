lib_LTLIBRARIES += libopenib_f77.la
libopenib_f77_la_SOURCES = ompi/mpi/f77/name_service.cc
libopenib_f77_la_CPPFLAGS = $(MPI_CPPFLAGS)
libopenib_f77_la_LIBADD = $(MPI_LIBS)
libopenib_f77_la_LDFLAGS = -version-info 1:0:0 -Wl,-z,defs \
	-Wl,--version-script=$(srcdir)/ompi/mpi/f77/libopenib_f77.map
EXTRA_libopenib_f77_la_DEPENDENCIES = ompi/mpi/f77/libopenib_f77.map
EXTRA_DIST += ompi/mpi/f77/libopenib_f77.map
