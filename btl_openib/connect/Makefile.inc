libengine_la_SOURCES += \
	btl_openib/connect/connector.cc \
	btl_openib/connect/connector.h \
	btl_openib/connect/courier.cc \
	btl_openib/connect/courier.h \
	btl_openib/connect/exchange_table.h \
	btl_openib/connect/handshake.cc \
	btl_openib/connect/handshake.h \
	btl_openib/connect/link_owner.h \
	btl_openib/connect/name_service_carrier.cc \
	btl_openib/connect/name_service_carrier.h \
	btl_openib/connect/rdmacm_carrier.cc \
	btl_openib/connect/rdmacm_carrier.h
