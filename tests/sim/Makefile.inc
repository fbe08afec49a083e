# The engine on a simulated clock and network. The library replaces libibverbs, librdmacm and the C
# library's threads and clocks, and borrows softhca's readers of profiles and faults.
if HAVE_TEST_LIBRARIES
check_LTLIBRARIES += libsimulator.la libsimulated_jobs.la
check_PROGRAMS += tests/sim/job_tests tests/sim/policy_tests
endif
libsimulator_la_CPPFLAGS = $(AM_CPPFLAGS) $(INIH_CFLAGS)
libsimulator_la_LIBADD = $(INIH_LIBS) -lboost_context
libsimulator_la_SOURCES = \
	contrib/softhca/faults.cc \
	contrib/softhca/port.cc \
	contrib/softhca/profile.cc \
	contrib/softhca/profile_file.cc \
	contrib/softhca/support.cc \
	contrib/softhca/text.cc \
	tests/sim/adapter.cc \
	tests/sim/adapter.h \
	tests/sim/control.cc \
	tests/sim/files.cc \
	tests/sim/files.h \
	tests/sim/heap.cc \
	tests/sim/heap.h \
	tests/sim/queue_pair.cc \
	tests/sim/queue_pair.h \
	tests/sim/queues.cc \
	tests/sim/queues.h \
	tests/sim/rdma_cm.cc \
	tests/sim/scheduler.cc \
	tests/sim/scheduler.h \
	tests/sim/send_queue.cc \
	tests/sim/send_queue.h \
	tests/sim/system_calls.cc \
	tests/sim/verbs.cc

# A library, because test programs are not optimised, and seeds run twice as fast this way.
libsimulated_jobs_la_CPPFLAGS = $(AM_CPPFLAGS) $(GTEST_CFLAGS) -DOPENIB_SIMULATED
libsimulated_jobs_la_SOURCES = \
	tests/sim/large_job.cc \
	tests/sim/large_job.h \
	tests/sim/main.cc \
	tests/sim/scenario.cc \
	tests/sim/scenario.h \
	tests/unit/engine_cluster.cc \
	tests/unit/engine_node.cc

tests_sim_job_tests_CPPFLAGS = $(libsimulated_jobs_la_CPPFLAGS)
tests_sim_job_tests_LDFLAGS = \
	-Wl,--wrap=close,--wrap=fcntl,--wrap=getrlimit,--wrap=madvise,--wrap=pthread_self,--wrap=sysconf
tests_sim_job_tests_LDADD = libsimulated_jobs.la libsettings.la libengine.la libsimulator.la \
	$(IBVERBS_LIBS) $(RDMACM_LIBS) $(GTEST_LIBS)
tests_sim_job_tests_SOURCES = tests/sim/jobs.cc

tests_sim_policy_tests_CPPFLAGS = $(tests_sim_job_tests_CPPFLAGS)
tests_sim_policy_tests_LDFLAGS = $(tests_sim_job_tests_LDFLAGS)
tests_sim_policy_tests_LDADD = $(tests_sim_job_tests_LDADD) -lrapidcheck
tests_sim_policy_tests_SOURCES = \
	tests/sim/policy/closing.cc \
	tests/sim/policy/datagrams.cc \
	tests/sim/policy/handshake.cc \
	tests/sim/policy/health.cc \
	tests/sim/policy/links.cc \
	tests/sim/policy/other_jobs.cc \
	tests/sim/policy/rails.cc \
	tests/sim/policy/recovery.cc

# job_tests once more, as MUTANT/job_tests, with the engine's code that MUTANT/changed.cc includes.
# That must be a whole folder. Files under MUTANT replace those of the source tree.
.PHONY: sim-mutant
sim-mutant:
	$(CXX) $(DEFS) -iquote $(MUTANT) $(libengine_la_CPPFLAGS) $(CPPFLAGS) $(CXXFLAGS) -O0 -w \
	    -c -o $(MUTANT)/changed.o $(MUTANT)/changed.cc
	$(LIBTOOL) --silent --tag=CXX --mode=link $(CXX) $(CXXFLAGS) $(tests_sim_job_tests_LDFLAGS) \
	    $(LDFLAGS) -o $(MUTANT)/job_tests $(MUTANT)/changed.o $(tests_sim_job_tests_OBJECTS) \
	    $(tests_sim_job_tests_LDADD) $(LIBS)
