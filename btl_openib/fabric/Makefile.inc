libengine_la_SOURCES += \
	btl_openib/base/text.cc \
	btl_openib/base/text.h \
	btl_openib/fabric/card.h \
	btl_openib/fabric/fabric.h \
	btl_openib/fabric/paths.h \
	btl_openib/fabric/port.h \
	btl_openib/fabric/receive_queues.cc \
	btl_openib/fabric/receive_queues.h \
	btl_openib/verbs/device.h \
	btl_openib/verbs/handles.h
