noinst_LTLIBRARIES += libengine.la
libengine_la_CPPFLAGS = $(AM_CPPFLAGS) $(HWLOC_CFLAGS)
libengine_la_CXXFLAGS = $(AM_CXXFLAGS) $(PLUGIN_CXXFLAGS)
libengine_la_LIBADD = $(IBVERBS_LIBS) $(RDMACM_LIBS) $(HWLOC_LIBS)
libengine_la_SOURCES =

# For all code that ends up inside the plug-in.
PLUGIN_CXXFLAGS = -fvisibility=hidden -fvisibility-inlines-hidden -fno-plt

include btl_openib/api/Makefile.inc
include btl_openib/base/Makefile.inc
include btl_openib/connect/Makefile.inc
include btl_openib/fabric/Makefile.inc
include btl_openib/gpu/Makefile.inc
include btl_openib/health/Makefile.inc
include btl_openib/link/Makefile.inc
include btl_openib/match/Makefile.inc
include btl_openib/memory/Makefile.inc
include btl_openib/path/Makefile.inc
include btl_openib/peers/Makefile.inc
include btl_openib/status/Makefile.inc
include btl_openib/verbs/Makefile.inc
include btl_openib/window/Makefile.inc
