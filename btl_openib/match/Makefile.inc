libengine_la_SOURCES += \
	btl_openib/match/chains.h \
	btl_openib/match/engine_route.cc \
	btl_openib/match/engine_route.h \
	btl_openib/match/inflow.h \
	btl_openib/match/posted.h \
	btl_openib/match/protocol.cc \
	btl_openib/match/protocol.h \
	btl_openib/match/receiving.cc \
	btl_openib/match/requests.h \
	btl_openib/match/route.h \
	btl_openib/match/sending.cc \
	btl_openib/match/unexpected.cc \
	btl_openib/match/unexpected.h \
	btl_openib/match/wire.h
