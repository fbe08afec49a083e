bin_PROGRAMS += contrib/tools/openib_info
contrib_tools_openib_info_SOURCES = \
	contrib/tools/openib_info.cc \
	contrib/tools/openib_info.h \
	contrib/tools/openib_info_survey.cc \
	contrib/tools/openib_info_text.cc
contrib_tools_openib_info_LDADD = libsettings.la libengine.la
dist_man_MANS += contrib/tools/openib_info.1
