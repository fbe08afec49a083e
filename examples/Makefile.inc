noinst_PROGRAMS += examples/pingpong
examples_pingpong_CPPFLAGS = $(MPI_CPPFLAGS)
examples_pingpong_LDADD = $(MPI_LIBS)
