libengine_la_SOURCES += \
	btl_openib/memory/budget.cc \
	btl_openib/memory/budget.h \
	btl_openib/memory/buffer_pool.cc \
	btl_openib/memory/buffer_pool.h \
	btl_openib/memory/cache_mode.cc \
	btl_openib/memory/cache_mode.h \
	btl_openib/memory/extents.h \
	btl_openib/memory/fork_notice.cc \
	btl_openib/memory/fork_notice.h \
	btl_openib/memory/kernel_watch.cc \
	btl_openib/memory/kernel_watch.h \
	btl_openib/memory/mappings.cc \
	btl_openib/memory/mappings.h \
	btl_openib/memory/memory_events.h \
	btl_openib/memory/pages.cc \
	btl_openib/memory/pages.h \
	btl_openib/memory/provisioner.cc \
	btl_openib/memory/provisioner.h \
	btl_openib/memory/registration.cc \
	btl_openib/memory/registration.h \
	btl_openib/memory/registration_cache.cc \
	btl_openib/memory/registration_cache.h \
	btl_openib/memory/release_log.h \
	btl_openib/memory/slab.cc \
	btl_openib/memory/slab.h \
	btl_openib/memory/userfault.cc \
	btl_openib/memory/userfault.h
