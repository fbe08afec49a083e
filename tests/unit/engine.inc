tests_unit_unit_tests_SOURCES += \
	tests/unit/control_plane.cc \
	tests/unit/device_queues.cc \
	tests/unit/engine_background.cc \
	tests/unit/engine_closing.cc \
	tests/unit/engine_cluster.cc \
	tests/unit/engine_costs.cc \
	tests/unit/engine_devices.cc \
	tests/unit/engine_ece.cc \
	tests/unit/engine_gpu.cc \
	tests/unit/engine_large.cc \
	tests/unit/engine_node.cc \
	tests/unit/engine_placement.cc \
	tests/unit/engine_rig.h \
	tests/unit/engine_slots.cc \
	tests/unit/engine_soak.cc \
	tests/unit/engine_traffic.cc \
	tests/unit/engine_ways.cc \
	tests/unit/gpu_blocks.cc \
	tests/unit/health_tally.cc \
	tests/unit/host_gpu.h \
	tests/unit/registration_cache.cc \
	tests/unit/workers.cc
