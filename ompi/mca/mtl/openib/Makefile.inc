libopenib_la_SOURCES += \
	ompi/mca/mtl/openib/budget_watch.cc \
	ompi/mca/mtl/openib/budget_watch.h \
	ompi/mca/mtl/openib/buffered_sends.cc \
	ompi/mca/mtl/openib/buffered_sends.h \
	ompi/mca/mtl/openib/cancel_watch.cc \
	ompi/mca/mtl/openib/cancel_watch.h \
	ompi/mca/mtl/openib/component.cc \
	ompi/mca/mtl/openib/direct_receive.h \
	ompi/mca/mtl/openib/engine_endpoints.cc \
	ompi/mca/mtl/openib/engine_endpoints.h \
	ompi/mca/mtl/openib/mtl.cc \
	ompi/mca/mtl/openib/mtl.h \
	ompi/mca/mtl/openib/operation.cc \
	ompi/mca/mtl/openib/operation.h \
	ompi/mca/mtl/openib/persistent_requests.cc \
	ompi/mca/mtl/openib/persistent_requests.h \
	ompi/mca/mtl/openib/pml_patches.cc \
	ompi/mca/mtl/openib/pml_patches.h \
	ompi/mca/mtl/openib/receives.cc \
	ompi/mca/mtl/openib/request_pool.cc \
	ompi/mca/mtl/openib/request_pool.h \
	ompi/mca/mtl/openib/scalars.h \
	ompi/mca/mtl/openib/sends.cc \
	ompi/mca/mtl/openib/sends.h \
	ompi/mca/mtl/openib/shared_memory.cc \
	ompi/mca/mtl/openib/shared_memory.h \
	ompi/mca/mtl/openib/shortcuts.cc \
	ompi/mca/mtl/openib/shortcuts.h \
	ompi/mca/mtl/openib/status_tables.cc \
	ompi/mca/mtl/openib/status_tables.h

component_LTLIBRARIES += mca_mtl_openib.la
mca_mtl_openib_la_CPPFLAGS = $(plugin_cppflags)
mca_mtl_openib_la_CXXFLAGS = $(plugin_cxxflags)
mca_mtl_openib_la_LDFLAGS = $(plugin_ldflags) \
	-Wl,--version-script=$(srcdir)/ompi/mca/mtl/openib/mca_mtl_openib.map
mca_mtl_openib_la_LIBADD = libstub.la
EXTRA_mca_mtl_openib_la_DEPENDENCIES = ompi/mca/mtl/openib/mca_mtl_openib.map
mca_mtl_openib_la_SOURCES = ompi/mca/mtl/openib/stub.cc

EXTRA_DIST += $(EXTRA_mca_mtl_openib_la_DEPENDENCIES)
