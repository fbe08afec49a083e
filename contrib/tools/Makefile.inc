bin_PROGRAMS += contrib/tools/openib_info
contrib_tools_openib_info_SOURCES = \
	contrib/tools/mca_settings.cc \
	contrib/tools/mca_settings.h \
	contrib/tools/openib_info.cc \
	contrib/tools/openib_info.h \
	contrib/tools/openib_info_survey.cc \
	contrib/tools/openib_info_text.cc \
	opal/mca/common/openib/variables.cc
# Open MPI's headers define PACKAGE_STRING anew.
contrib_tools_openib_info_CPPFLAGS = $(plugin_cppflags) -DOPENIB_RELEASE='"$(PACKAGE_STRING)"' \
	-DCOMPONENTS_FROM_BIN="\"$$(realpath -ms --relative-to='$(bindir)' '$(componentdir)')\""
contrib_tools_openib_info_LDADD = libsettings.la libengine.la $(OMPI_LIBS)
dist_man_MANS += contrib/tools/openib_info.1

bin_PROGRAMS += contrib/tools/openib_top
contrib_tools_openib_top_SOURCES = \
	btl_openib/base/text.cc \
	contrib/tools/top/board_reader.cc \
	contrib/tools/top/board_reader.h \
	contrib/tools/top/files.h \
	contrib/tools/top/format.h \
	contrib/tools/top/gather.cc \
	contrib/tools/top/gather.h \
	contrib/tools/top/json.h \
	contrib/tools/top/live.cc \
	contrib/tools/top/live.h \
	contrib/tools/top/main.cc \
	contrib/tools/top/ports.cc \
	contrib/tools/top/ports.h \
	contrib/tools/top/prometheus.cc \
	contrib/tools/top/prometheus.h \
	contrib/tools/top/ranks.cc \
	contrib/tools/top/ranks.h \
	contrib/tools/top/remote_memory.cc \
	contrib/tools/top/remote_memory.h \
	contrib/tools/top/screen.cc \
	contrib/tools/top/screen.h \
	contrib/tools/top/wait_graph.cc \
	contrib/tools/top/wait_graph.h \
	contrib/tools/top/waits.cc \
	contrib/tools/top/waits.h
contrib_tools_openib_top_CPPFLAGS = $(AM_CPPFLAGS) $(TOOL_PMIX_CFLAGS)
contrib_tools_openib_top_LDADD = $(TOOL_PMIX_LIBS)
dist_man_MANS += contrib/tools/openib_top.1
