libopenib_la_SOURCES += \
	ompi/mca/osc/openib/allocation.cc \
	ompi/mca/osc/openib/allocation.h \
	ompi/mca/osc/openib/component.cc \
	ompi/mca/osc/openib/datatypes.cc \
	ompi/mca/osc/openib/datatypes.h \
	ompi/mca/osc/openib/dev_shm.cc \
	ompi/mca/osc/openib/dev_shm.h \
	ompi/mca/osc/openib/hints.cc \
	ompi/mca/osc/openib/hints.h \
	ompi/mca/osc/openib/module.cc \
	ompi/mca/osc/openib/module.h \
	ompi/mca/osc/openib/operations.cc \
	ompi/mca/osc/openib/progress.cc \
	ompi/mca/osc/openib/progress.h \
	ompi/mca/osc/openib/synchronisation.cc

component_LTLIBRARIES += mca_osc_openib.la
mca_osc_openib_la_CPPFLAGS = $(plugin_cppflags)
mca_osc_openib_la_CXXFLAGS = $(plugin_cxxflags)
mca_osc_openib_la_LDFLAGS = $(plugin_ldflags) \
	-Wl,--version-script=$(srcdir)/ompi/mca/osc/openib/mca_osc_openib.map
mca_osc_openib_la_LIBADD = libstub.la
EXTRA_mca_osc_openib_la_DEPENDENCIES = ompi/mca/osc/openib/mca_osc_openib.map
mca_osc_openib_la_SOURCES = ompi/mca/osc/openib/stub.cc

EXTRA_DIST += $(EXTRA_mca_osc_openib_la_DEPENDENCIES)
