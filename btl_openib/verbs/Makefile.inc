libengine_la_SOURCES += \
	btl_openib/verbs/backend.h \
	btl_openib/verbs/classic_sends.h \
	btl_openib/verbs/completion_queue.cc \
	btl_openib/verbs/completion_queue.h \
	btl_openib/verbs/device.cc \
	btl_openib/verbs/device.h \
	btl_openib/verbs/driver.cc \
	btl_openib/verbs/driver.h \
	btl_openib/verbs/extended_sends.h \
	btl_openib/verbs/handles.h \
	btl_openib/verbs/loopback.cc \
	btl_openib/verbs/loopback.h \
	btl_openib/verbs/mlx5/completion_ring.cc \
	btl_openib/verbs/mlx5/completion_ring.h \
	btl_openib/verbs/mlx5/doorbell.h \
	btl_openib/verbs/mlx5/receive_ring.h \
	btl_openib/verbs/mlx5/send_ring.h \
	btl_openib/verbs/qpn_table.h \
	btl_openib/verbs/receive_queue.cc \
	btl_openib/verbs/receive_queue.h \
	btl_openib/verbs/requests.h \
	btl_openib/verbs/self_test.cc \
	btl_openib/verbs/self_test.h \
	btl_openib/verbs/send_queue.cc \
	btl_openib/verbs/send_queue.h \
	btl_openib/verbs/work_queues.cc \
	btl_openib/verbs/work_queues.h
