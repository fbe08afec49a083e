bin_PROGRAMS += openib_perftest
openib_perftest_SOURCES = \
    btl_openib/base/text.cc \
    contrib/bench/perftest/counted.cc \
    contrib/bench/perftest/counted.h \
    contrib/bench/perftest/counted_window.cc \
    contrib/bench/perftest/counted_window.h \
    contrib/bench/perftest/exchange.cc \
    contrib/bench/perftest/exchange.h \
    contrib/bench/perftest/exposed.h \
    contrib/bench/perftest/job.cc \
    contrib/bench/perftest/job.h \
    contrib/bench/perftest/json.cc \
    contrib/bench/perftest/json.h \
    contrib/bench/perftest/large.cc \
    contrib/bench/perftest/large.h \
    contrib/bench/perftest/lockstep.cc \
    contrib/bench/perftest/lockstep.h \
    contrib/bench/perftest/main.cc \
    contrib/bench/perftest/memory.cc \
    contrib/bench/perftest/memory.h \
    contrib/bench/perftest/one_sided.cc \
    contrib/bench/perftest/one_sided.h \
    contrib/bench/perftest/options.cc \
    contrib/bench/perftest/options.h \
    contrib/bench/perftest/pairs.cc \
    contrib/bench/perftest/pairs.h \
    contrib/bench/perftest/payload.cc \
    contrib/bench/perftest/payload.h \
    contrib/bench/perftest/rails.cc \
    contrib/bench/perftest/rails.h \
    contrib/bench/perftest/results.h \
    contrib/bench/perftest/retest.cc \
    contrib/bench/perftest/retest.h \
    contrib/bench/perftest/slow_links.h \
    contrib/bench/perftest/terminal.cc \
    contrib/bench/perftest/terminal.h \
    contrib/bench/perftest/timing.h \
    contrib/bench/perftest/transport.cc \
    contrib/bench/perftest/transport.h \
    contrib/bench/perftest/turn.cc \
    contrib/bench/perftest/turn.h \
    contrib/bench/perftest/two_sided.cc \
    contrib/bench/perftest/two_sided.h \
    contrib/tools/top/board_reader.cc \
    contrib/tools/top/ranks.cc \
    contrib/tools/top/remote_memory.cc
openib_perftest_CPPFLAGS = $(AM_CPPFLAGS) $(MPI_CPPFLAGS) $(TOOL_PMIX_CFLAGS)
openib_perftest_LDADD = $(MPI_LIBS)

dist_man_MANS += contrib/bench/openib_perftest.1

EXTRA_DIST += \
    contrib/bench/benchmark/__init__.py \
    contrib/bench/benchmark/__main__.py \
    contrib/bench/benchmark/callgrind.py \
    contrib/bench/benchmark/instructions.py \
    contrib/bench/benchmark/jobs.py \
    contrib/bench/benchmark/large.py \
    contrib/bench/benchmark/launch.py \
    contrib/bench/benchmark/lockstep.py \
    contrib/bench/benchmark/options.py \
    contrib/bench/benchmark/parity.py \
    contrib/bench/benchmark/plots.py \
    contrib/bench/benchmark/raw_write.py \
    contrib/bench/benchmark/registration.py \
    contrib/bench/benchmark/results.py \
    contrib/bench/benchmark/tables.py \
    contrib/bench/benchmark/targets.py \
    contrib/bench/benchmark/transports.py \
    contrib/bench/benchmark/windows.py \
    contrib/bench/layouts.c \
    contrib/bench/prepare \
    contrib/bench/run
