libengine_la_SOURCES += \
	btl_openib/link/adapter.cc \
	btl_openib/link/adapter.h \
	btl_openib/link/address_book.cc \
	btl_openib/link/address_book.h \
	btl_openib/link/credits.h \
	btl_openib/link/datagram_port.cc \
	btl_openib/link/datagram_port.h \
	btl_openib/link/domain.h \
	btl_openib/link/failure.cc \
	btl_openib/link/failure.h \
	btl_openib/link/link.cc \
	btl_openib/link/link.h \
	btl_openib/link/process.cc \
	btl_openib/link/process.h \
	btl_openib/link/queue_pair.cc \
	btl_openib/link/queue_pair.h \
	btl_openib/link/rails.cc \
	btl_openib/link/rails.h \
	btl_openib/link/shared_receives.cc \
	btl_openib/link/shared_receives.h
