libengine_la_SOURCES += \
	btl_openib/match/awaited.h \
	btl_openib/match/background.h \
	btl_openib/match/budget.cc \
	btl_openib/match/budget.h \
	btl_openib/match/endpoint.h \
	btl_openib/match/engine_endpoint.cc \
	btl_openib/match/engine_endpoint.h \
	btl_openib/match/hash_table.h \
	btl_openib/match/limits.h \
	btl_openib/match/loans.cc \
	btl_openib/match/loans.h \
	btl_openib/match/matching_lock.h \
	btl_openib/match/message.h \
	btl_openib/match/named_contexts.cc \
	btl_openib/match/named_contexts.h \
	btl_openib/match/posted.h \
	btl_openib/match/protocol.cc \
	btl_openib/match/protocol.h \
	btl_openib/match/rendezvous_receiver.cc \
	btl_openib/match/rendezvous_receiver.h \
	btl_openib/match/rendezvous_sender.cc \
	btl_openib/match/rendezvous_sender.h \
	btl_openib/match/requests.h \
	btl_openib/match/unexpected.cc \
	btl_openib/match/unexpected.h \
	btl_openib/match/wire.h
