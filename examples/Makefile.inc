noinst_PROGRAMS += examples/pingpong
examples_pingpong_CPPFLAGS = $(MPI_CPPFLAGS)
examples_pingpong_LDADD = $(MPI_LIBS)

noinst_PROGRAMS += examples/name_server
examples_name_server_CPPFLAGS = $(MPI_CPPFLAGS)
examples_name_server_LDADD = $(MPI_LIBS)

examplesdir = $(docdir)/examples
dist_examples_DATA = examples/name_client.f examples/name_server.c examples/pingpong.c
