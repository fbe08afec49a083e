bin_PROGRAMS += contrib/tools/openib_info
contrib_tools_openib_info_SOURCES = \
	contrib/tools/mca_settings.cc \
	contrib/tools/mca_settings.h \
	contrib/tools/openib_info.cc \
	contrib/tools/openib_info.h \
	contrib/tools/openib_info_survey.cc \
	contrib/tools/openib_info_text.cc
# Open MPI's headers define PACKAGE_STRING anew.
contrib_tools_openib_info_CPPFLAGS = $(plugin_cppflags) -DOPENIB_RELEASE='"$(PACKAGE_STRING)"' \
	-DCOMPONENTS_FROM_BIN="\"$$(realpath -ms --relative-to='$(bindir)' '$(componentdir)')\""
contrib_tools_openib_info_LDADD = libsettings.la libengine.la $(OMPI_LIBS)
dist_man_MANS += contrib/tools/openib_info.1
