libengine_la_SOURCES += \
	btl_openib/status/board.cc \
	btl_openib/status/board.h \
	btl_openib/status/containers.h \
	btl_openib/status/place.h
