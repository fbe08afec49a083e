libopenib_la_SOURCES += \
	opal/mca/common/openib/patches/buffer_place.cc \
	opal/mca/common/openib/patches/buffer_place.h \
	opal/mca/common/openib/patches/alloc_mem.cc \
	opal/mca/common/openib/patches/alloc_mem.h \
	opal/mca/common/openib/patches/c_library.cc \
	opal/mca/common/openib/patches/c_library.h \
	opal/mca/common/openib/patches/cm_sends.cc \
	opal/mca/common/openib/patches/cm_sends.h \
	opal/mca/common/openib/patches/communicators.cc \
	opal/mca/common/openib/patches/communicators.h \
	opal/mca/common/openib/patches/cuda_context.cc \
	opal/mca/common/openib/patches/cuda_context.h \
	opal/mca/common/openib/patches/imports.cc \
	opal/mca/common/openib/patches/imports.h \
	opal/mca/common/openib/patches/launcher_events.cc \
	opal/mca/common/openib/patches/launcher_events.h \
	opal/mca/common/openib/patches/ob1_priority.cc \
	opal/mca/common/openib/patches/ob1_priority.h \
	opal/mca/common/openib/patches/monitoring.cc \
	opal/mca/common/openib/patches/monitoring.h \
	opal/mca/common/openib/patches/ob1_threads.cc \
	opal/mca/common/openib/patches/ob1_threads.h \
	opal/mca/common/openib/patches/ompi_headers.h \
	opal/mca/common/openib/patches/osc_rdma.cc \
	opal/mca/common/openib/patches/osc_rdma.h \
	opal/mca/common/openib/patches/persistent_send.cc \
	opal/mca/common/openib/patches/persistent_send.h \
	opal/mca/common/openib/patches/pml_table.cc \
	opal/mca/common/openib/patches/pml_table.h \
	opal/mca/common/openib/patches/shared_memory_btl.cc \
	opal/mca/common/openib/patches/shared_memory_btl.h \
	opal/mca/common/openib/patches/thread_layer.h
if EMBEDDED_PMIX
libopenib_la_SOURCES += opal/mca/common/openib/patches/embedded_pmix.cc
endif
