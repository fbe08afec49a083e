plugin_cppflags = $(AM_CPPFLAGS) $(OMPI_CPPFLAGS)
plugin_cxxflags = $(AM_CXXFLAGS) $(PLUGIN_CXXFLAGS)
# Never unloaded: memory hooks and PMIx callbacks outlive the components.
plugin_ldflags = -module -avoid-version -shared -Wl,-z,now -Wl,-z,nodelete -Wl,-z,defs

# The part that needs no Open MPI, which the unit tests link too.
noinst_LTLIBRARIES += libsettings.la
libsettings_la_CXXFLAGS = $(plugin_cxxflags)
libsettings_la_SOURCES = \
	opal/mca/common/openib/choice.cc \
	opal/mca/common/openib/choice.h \
	opal/mca/common/openib/misspellings.cc \
	opal/mca/common/openib/misspellings.h \
	opal/mca/common/openib/parameter_builder.h \
	opal/mca/common/openib/parameter_table.cc \
	opal/mca/common/openib/parameter_table.h \
	opal/mca/common/openib/parameter_values.cc \
	opal/mca/common/openib/parameter_values.h \
	opal/mca/common/openib/settings.h \
	opal/mca/common/openib/summary.cc \
	opal/mca/common/openib/summary.h \
	opal/mca/common/openib/transport.cc \
	opal/mca/common/openib/transport.h

# The engine and the three components.
component_LTLIBRARIES += libopenib.la
libopenib_la_CPPFLAGS = $(plugin_cppflags)
libopenib_la_CXXFLAGS = $(plugin_cxxflags)
libopenib_la_LDFLAGS = $(plugin_ldflags) \
	-Wl,--version-script=$(srcdir)/opal/mca/common/openib/libopenib.map
libopenib_la_LIBADD = libsettings.la libengine.la $(OMPI_LIBS) $(PMIX_LIBS)
EXTRA_libopenib_la_DEPENDENCIES = opal/mca/common/openib/libopenib.map
libopenib_la_SOURCES = \
	opal/mca/common/openib/accelerator.cc \
	opal/mca/common/openib/accelerator.h \
	opal/mca/common/openib/compat.cc \
	opal/mca/common/openib/compat.h \
	opal/mca/common/openib/connected_jobs.cc \
	opal/mca/common/openib/connected_jobs.h \
	opal/mca/common/openib/completion.h \
	opal/mca/common/openib/convertor.h \
	opal/mca/common/openib/cuda_rows.cc \
	opal/mca/common/openib/cuda_rows.h \
	opal/mca/common/openib/driver_call.h \
	opal/mca/common/openib/entry_points.h \
	opal/mca/common/openib/gpu_vendors.cc \
	opal/mca/common/openib/gpu_vendors.h \
	opal/mca/common/openib/host_log.cc \
	opal/mca/common/openib/host_log.h \
	opal/mca/common/openib/job_choice.cc \
	opal/mca/common/openib/job_choice.h \
	opal/mca/common/openib/job_total.cc \
	opal/mca/common/openib/job_total.h \
	opal/mca/common/openib/memory_hooks.cc \
	opal/mca/common/openib/memory_hooks.h \
	opal/mca/common/openib/monitor.cc \
	opal/mca/common/openib/monitor.h \
	opal/mca/common/openib/parameters.cc \
	opal/mca/common/openib/parameters.h \
	opal/mca/common/openib/performance_variables.cc \
	opal/mca/common/openib/performance_variables.h \
	opal/mca/common/openib/perftest_interface.cc \
	opal/mca/common/openib/perftest_interface.h \
	opal/mca/common/openib/pmix_directory.cc \
	opal/mca/common/openib/pmix_directory.h \
	opal/mca/common/openib/runtime.cc \
	opal/mca/common/openib/runtime.h \
	opal/mca/common/openib/transport_watch.cc \
	opal/mca/common/openib/transport_watch.h \
	opal/mca/common/openib/turn.h \
	opal/mca/common/openib/variables.cc \
	opal/mca/common/openib/variables.h \
	opal/mca/btl/openib/component.cc \
	opal/mca/btl/openib/module.h \
	opal/mca/btl/openib/progress.cc \
	opal/mca/btl/openib/rdma.cc \
	opal/mca/btl/openib/send.cc

include opal/mca/common/openib/patches/Makefile.inc

# The files that Open MPI loads.
noinst_LTLIBRARIES += libstub.la
libstub_la_CPPFLAGS = $(plugin_cppflags)
libstub_la_CXXFLAGS = $(plugin_cxxflags)
libstub_la_SOURCES = \
	btl_openib/base/text.cc \
	opal/mca/common/openib/guard.cc \
	opal/mca/common/openib/guard.h \
	opal/mca/common/openib/stub.cc \
	opal/mca/common/openib/stub.h

component_LTLIBRARIES += mca_btl_openib.la
mca_btl_openib_la_CPPFLAGS = $(plugin_cppflags)
mca_btl_openib_la_CXXFLAGS = $(plugin_cxxflags)
mca_btl_openib_la_LDFLAGS = $(plugin_ldflags) \
	-Wl,--version-script=$(srcdir)/opal/mca/btl/openib/mca_btl_openib.map
mca_btl_openib_la_LIBADD = libstub.la
EXTRA_mca_btl_openib_la_DEPENDENCIES = opal/mca/btl/openib/mca_btl_openib.map
mca_btl_openib_la_SOURCES = opal/mca/btl/openib/stub.cc

EXTRA_DIST += $(EXTRA_libopenib_la_DEPENDENCIES) $(EXTRA_mca_btl_openib_la_DEPENDENCIES)
