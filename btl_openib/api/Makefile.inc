libengine_la_SOURCES += \
	btl_openib/api/background_thread.cc \
	btl_openib/api/background_thread.h \
	btl_openib/api/engine.cc \
	btl_openib/api/engine.h \
	btl_openib/api/presence.h \
	btl_openib/api/progress_thread.cc \
	btl_openib/api/progress_thread.h \
	btl_openib/api/transfer_in_extents.cc \
	btl_openib/api/transfer_in_extents.h
