# The software adapter. Tests link libsofthca_core.la after the code that calls verbs, and before
# libibverbs and librdmacm; everything else preloads libsofthca.so.
noinst_LTLIBRARIES += contrib/softhca/libsofthca_core.la
contrib_softhca_libsofthca_core_la_CPPFLAGS = $(AM_CPPFLAGS) $(INIH_CFLAGS)
contrib_softhca_libsofthca_core_la_LIBADD = $(INIH_LIBS)
contrib_softhca_libsofthca_core_la_SOURCES = \
    contrib/softhca/bell.cc \
    contrib/softhca/bell.h \
    contrib/softhca/cm_address.cc \
    contrib/softhca/cm_channel.cc \
    contrib/softhca/cm_connection.cc \
    contrib/softhca/cm_id.h \
    contrib/softhca/cm_network.cc \
    contrib/softhca/cm_network.h \
    contrib/softhca/cm_queue_pair.cc \
    contrib/softhca/context.cc \
    contrib/softhca/context.h \
    contrib/softhca/control.cc \
    contrib/softhca/counters.h \
    contrib/softhca/fabric.cc \
    contrib/softhca/fabric.h \
    contrib/softhca/faults.cc \
    contrib/softhca/faults.h \
    contrib/softhca/heap.h \
    contrib/softhca/late_packet.cc \
    contrib/softhca/late_packet.h \
    contrib/softhca/layout.h \
    contrib/softhca/mailbox.h \
    contrib/softhca/objects.cc \
    contrib/softhca/objects.h \
    contrib/softhca/pinning.cc \
    contrib/softhca/pinning.h \
    contrib/softhca/port.cc \
    contrib/softhca/port.h \
    contrib/softhca/process.cc \
    contrib/softhca/process.h \
    contrib/softhca/profile.cc \
    contrib/softhca/profile.h \
    contrib/softhca/profile_file.cc \
    contrib/softhca/profile_file.h \
    contrib/softhca/queue_memory.cc \
    contrib/softhca/queue_memory.h \
    contrib/softhca/queue_pair.cc \
    contrib/softhca/queue_pair.h \
    contrib/softhca/queues.cc \
    contrib/softhca/queues.h \
    contrib/softhca/rdma_cm.cc \
    contrib/softhca/request.cc \
    contrib/softhca/responder.cc \
    contrib/softhca/responder.h \
    contrib/softhca/send_queue.cc \
    contrib/softhca/send_queue.h \
    contrib/softhca/shared.h \
    contrib/softhca/softhca.h \
    contrib/softhca/stats.cc \
    contrib/softhca/support.cc \
    contrib/softhca/support.h \
    contrib/softhca/text.cc \
    contrib/softhca/text.h \
    contrib/softhca/verbs_address.cc \
    contrib/softhca/verbs_cq.cc \
    contrib/softhca/verbs_device.cc \
    contrib/softhca/verbs_memory.cc \
    contrib/softhca/verbs_qp.cc \
    contrib/softhca/verbs_unsupported.cc \
    contrib/softhca/waits.cc \
    contrib/softhca/waits.h

component_LTLIBRARIES += contrib/softhca/libsofthca.la
contrib_softhca_libsofthca_la_SOURCES = contrib/softhca/device_files.cc
contrib_softhca_libsofthca_la_LIBADD = contrib/softhca/libsofthca_core.la
contrib_softhca_libsofthca_la_LDFLAGS = -module -avoid-version -shared \
    -Wl,--version-script=$(srcdir)/contrib/softhca/libsofthca.map
EXTRA_contrib_softhca_libsofthca_la_DEPENDENCIES = contrib/softhca/libsofthca.map
EXTRA_DIST += contrib/softhca/libsofthca.map

# The ConnectX model. Its map hides the core's verbs, so that only the model calls them.
component_LTLIBRARIES += contrib/softhca/libsofthca_connectx.la
contrib_softhca_libsofthca_connectx_la_SOURCES = \
    contrib/softhca/connectx/adapter.cc \
    contrib/softhca/connectx/adapter.h \
    contrib/softhca/connectx/command.h \
    contrib/softhca/connectx/completion_ring.cc \
    contrib/softhca/connectx/completion_ring.h \
    contrib/softhca/connectx/event_file.cc \
    contrib/softhca/connectx/event_file.h \
    contrib/softhca/connectx/ioctl_methods.cc \
    contrib/softhca/connectx/qp_commands.cc \
    contrib/softhca/connectx/queue_commands.cc \
    contrib/softhca/connectx/receive_ring.cc \
    contrib/softhca/connectx/receive_ring.h \
    contrib/softhca/connectx/send_ring.cc \
    contrib/softhca/connectx/send_ring.h \
    contrib/softhca/connectx/session.cc \
    contrib/softhca/connectx/session.h \
    contrib/softhca/connectx/sysfs.cc \
    contrib/softhca/connectx/sysfs.h \
    contrib/softhca/connectx/system_calls.cc \
    contrib/softhca/connectx/uverbs.h \
    contrib/softhca/connectx/write_commands.cc
contrib_softhca_libsofthca_connectx_la_LIBADD = contrib/softhca/libsofthca_core.la
contrib_softhca_libsofthca_connectx_la_LDFLAGS = -module -avoid-version -shared \
    -Wl,--version-script=$(srcdir)/contrib/softhca/connectx/libsofthca_connectx.map
EXTRA_contrib_softhca_libsofthca_connectx_la_DEPENDENCIES = contrib/softhca/connectx/libsofthca_connectx.map
EXTRA_DIST += contrib/softhca/connectx/libsofthca_connectx.map

softhca_profiledir = $(pkgdatadir)/profiles
dist_softhca_profile_DATA = \
    contrib/softhca/profiles/bnxt_re.ini \
    contrib/softhca/profiles/cxgb4.ini \
    contrib/softhca/profiles/default.ini \
    contrib/softhca/profiles/irdma.ini \
    contrib/softhca/profiles/iwarp.ini \
    contrib/softhca/profiles/mana.ini \
    contrib/softhca/profiles/mlx4-port2.ini \
    contrib/softhca/profiles/mlx4.ini \
    contrib/softhca/profiles/mlx5.ini \
    contrib/softhca/profiles/rc-only.ini \
    contrib/softhca/profiles/roce.ini \
    contrib/softhca/profiles/tiny.ini \
    contrib/softhca/profiles/two-rail.ini
