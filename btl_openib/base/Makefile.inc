libengine_la_SOURCES += \
	btl_openib/base/backend.h \
	btl_openib/base/bytes.h \
	btl_openib/base/clock.h \
	btl_openib/base/completion.h \
	btl_openib/base/config.h \
	btl_openib/base/control_plane.cc \
	btl_openib/base/control_plane.h \
	btl_openib/base/counters.h \
	btl_openib/base/data_lock.h \
	btl_openib/base/descriptor.h \
	btl_openib/base/error.h \
	btl_openib/base/host.h \
	btl_openib/base/host_name.h \
	btl_openib/base/limits.h \
	btl_openib/base/peer_summary.h \
	btl_openib/base/queue.h \
	btl_openib/base/report_list.h \
	btl_openib/base/signals.cc \
	btl_openib/base/signals.h \
	btl_openib/base/spin_lock.h \
	btl_openib/base/text.cc \
	btl_openib/base/text.h \
	btl_openib/base/thread.cc \
	btl_openib/base/thread.h \
	btl_openib/base/timeouts.h \
	btl_openib/base/turn.h \
	btl_openib/base/work_list.h
