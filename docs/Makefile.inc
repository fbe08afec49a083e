EXTRA_DIST += $(wildcard $(srcdir)/README.md $(srcdir)/docs/*.md $(srcdir)/docs/*.svg)

check_PROGRAMS += docs/parameter_tables
docs_parameter_tables_LDADD = libsettings.la libengine.la
docs_parameter_tables_SOURCES = docs/parameter_tables.cc

.PHONY: parameters-page
parameters-page: docs/parameter_tables
	$(AM_V_GEN)docs/parameter_tables <$(srcdir)/docs/parameters.md >parameters.new
	@mv parameters.new $(srcdir)/docs/parameters.md
