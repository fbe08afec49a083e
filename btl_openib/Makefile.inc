noinst_LTLIBRARIES += libengine.la
libengine_la_CPPFLAGS = $(AM_CPPFLAGS) $(HWLOC_CFLAGS) $(INIH_CFLAGS)
libengine_la_CXXFLAGS = $(AM_CXXFLAGS) $(PLUGIN_CXXFLAGS)
libengine_la_LIBADD = $(IBVERBS_LIBS) $(RDMACM_LIBS) $(HWLOC_LIBS) $(INIH_LIBS)
libengine_la_SOURCES = \
	btl_openib/base/config.h \
	btl_openib/base/error.h \
	btl_openib/base/host.h \
	btl_openib/base/limits.h

# For all code that ends up inside the plug-in.
PLUGIN_CXXFLAGS = -fvisibility=hidden -fvisibility-inlines-hidden -fno-plt

include btl_openib/fabric/Makefile.inc
