noinst_LTLIBRARIES += libengine.la
libengine_la_CPPFLAGS = $(AM_CPPFLAGS) $(HWLOC_CFLAGS)
libengine_la_CXXFLAGS = $(AM_CXXFLAGS) $(PLUGIN_CXXFLAGS)
libengine_la_LIBADD = $(IBVERBS_LIBS) $(RDMACM_LIBS) $(HWLOC_LIBS)
libengine_la_SOURCES = \
	btl_openib/base/agenda.h \
	btl_openib/base/bytes.h \
	btl_openib/base/clock.h \
	btl_openib/base/completion.h \
	btl_openib/base/config.h \
	btl_openib/base/counters.h \
	btl_openib/base/descriptor.h \
	btl_openib/base/error.h \
	btl_openib/base/host.h \
	btl_openib/base/limits.h \
	btl_openib/base/pace.h \
	btl_openib/base/queue.h \
	btl_openib/base/report_list.h \
	btl_openib/base/spin_lock.h \
	btl_openib/channel/control.cc \
	btl_openib/channel/control.h \
	btl_openib/channel/mailbox.h \
	btl_openib/channel/receiver.cc \
	btl_openib/channel/receiver.h \
	btl_openib/channel/resources.h \
	btl_openib/channel/sender.cc \
	btl_openib/channel/sender.h \
	btl_openib/channel/wire.h \
	btl_openib/connect/connection.cc \
	btl_openib/connect/connection.h \
	btl_openib/connect/connector.cc \
	btl_openib/connect/connector.h \
	btl_openib/connect/connector_accept.cc \
	btl_openib/connect/connector_initiate.cc \
	btl_openib/connect/datagram_carrier.cc \
	btl_openib/connect/datagram_carrier.h \
	btl_openib/connect/device_queues.cc \
	btl_openib/connect/device_queues.h \
	btl_openib/connect/handshake.cc \
	btl_openib/connect/handshake.h \
	btl_openib/connect/handshake_sink.h \
	btl_openib/connect/link.cc \
	btl_openib/connect/link.h \
	btl_openib/connect/link_lifecycle.cc \
	btl_openib/connect/name_service_carrier.cc \
	btl_openib/connect/name_service_carrier.h \
	btl_openib/connect/rdmacm_carrier.cc \
	btl_openib/connect/rdmacm_carrier.h \
	btl_openib/connect/reaper.cc \
	btl_openib/connect/reaper.h \
	btl_openib/engine/adapter_events.cc \
	btl_openib/engine/adapter_events.h \
	btl_openib/engine/core.cc \
	btl_openib/engine/core.h \
	btl_openib/engine/engine.cc \
	btl_openib/engine/engine.h \
	btl_openib/engine/handlers.h \
	btl_openib/engine/inbound.cc \
	btl_openib/engine/inbound.h \
	btl_openib/engine/inbound_fragments.cc \
	btl_openib/engine/peer.h \
	btl_openib/engine/recovery.cc \
	btl_openib/engine/service.cc \
	btl_openib/engine/service.h \
	btl_openib/engine/supervisor.cc \
	btl_openib/engine/supervisor.h \
	btl_openib/memory/budget.cc \
	btl_openib/memory/budget.h \
	btl_openib/memory/buffer_pool.cc \
	btl_openib/memory/buffer_pool.h \
	btl_openib/memory/registration.cc \
	btl_openib/memory/registration.h \
	btl_openib/memory/registration_cache.cc \
	btl_openib/memory/registration_cache.h \
	btl_openib/memory/release_log.h \
	btl_openib/memory/slab.cc \
	btl_openib/memory/slab.h \
	btl_openib/rma/software_atomics.cc \
	btl_openib/rma/software_atomics.h \
	btl_openib/rma/transfer.h \
	btl_openib/rma/transfer_lanes.cc \
	btl_openib/rma/transfer_queue.cc \
	btl_openib/rma/transfer_queue.h

# For all code that ends up inside the plug-in.
PLUGIN_CXXFLAGS = -fvisibility=hidden -fvisibility-inlines-hidden -fno-plt

include btl_openib/fabric/Makefile.inc
include btl_openib/match/Makefile.inc
include btl_openib/window/Makefile.inc
include btl_openib/status/Makefile.inc
