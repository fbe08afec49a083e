libengine_la_SOURCES += \
	btl_openib/gpu/accelerator.h \
	btl_openib/gpu/block_copies.cc \
	btl_openib/gpu/block_copies.h \
	btl_openib/gpu/config.h \
	btl_openib/gpu/direct_memory.cc \
	btl_openib/gpu/direct_memory.h \
	btl_openib/gpu/direct_paths.cc \
	btl_openib/gpu/direct_paths.h \
	btl_openib/gpu/gpu_memory.cc \
	btl_openib/gpu/gpu_memory.h \
	btl_openib/gpu/kernel_support.cc \
	btl_openib/gpu/kernel_support.h \
	btl_openib/gpu/lender.cc \
	btl_openib/gpu/lender.h \
	btl_openib/gpu/loopback_reader.cc \
	btl_openib/gpu/loopback_reader.h \
	btl_openib/gpu/pipeline.cc \
	btl_openib/gpu/pipeline.h \
	btl_openib/gpu/staging_pool.cc \
	btl_openib/gpu/staging_pool.h \
	btl_openib/gpu/wire.h
