libengine_la_SOURCES += \
	btl_openib/path/backlog.h \
	btl_openib/path/channel_context.h \
	btl_openib/path/datagram_stream.cc \
	btl_openib/path/datagram_stream.h \
	btl_openib/path/lane.cc \
	btl_openib/path/lane.h \
	btl_openib/path/mailbox.h \
	btl_openib/path/notices.cc \
	btl_openib/path/notices.h \
	btl_openib/path/receiver.cc \
	btl_openib/path/receiver.h \
	btl_openib/path/retransmit_timer.h \
	btl_openib/path/ring_slot.cc \
	btl_openib/path/ring_slot.h \
	btl_openib/path/send_pools.h \
	btl_openib/path/sender.cc \
	btl_openib/path/sender.h \
	btl_openib/path/software_atomics.cc \
	btl_openib/path/software_atomics.h \
	btl_openib/path/transfer.h \
	btl_openib/path/transfer_context.h \
	btl_openib/path/transfer_queue.cc \
	btl_openib/path/transfer_queue.h \
	btl_openib/path/wire.h
