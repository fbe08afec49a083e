libengine_la_SOURCES += \
	btl_openib/fabric/address.cc \
	btl_openib/fabric/address.h \
	btl_openib/fabric/backend_choice.cc \
	btl_openib/fabric/backend_choice.h \
	btl_openib/fabric/card.cc \
	btl_openib/fabric/card.h \
	btl_openib/fabric/device_files.cc \
	btl_openib/fabric/device_files.h \
	btl_openib/fabric/fabric.cc \
	btl_openib/fabric/fabric.h \
	btl_openib/fabric/filters.cc \
	btl_openib/fabric/filters.h \
	btl_openib/fabric/gid_table.cc \
	btl_openib/fabric/gid_table.h \
	btl_openib/fabric/locality.cc \
	btl_openib/fabric/locality.h \
	btl_openib/fabric/paths.cc \
	btl_openib/fabric/paths.h \
	btl_openib/fabric/port.cc \
	btl_openib/fabric/port.h \
	btl_openib/fabric/receive_queues.cc \
	btl_openib/fabric/receive_queues.h \
	btl_openib/fabric/remote_hosts.cc \
	btl_openib/fabric/remote_hosts.h
