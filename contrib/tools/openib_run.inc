bin_SCRIPTS += contrib/tools/openib_run
CLEANFILES += contrib/tools/openib_run
EXTRA_DIST += contrib/tools/openib_run.in
dist_man_MANS += contrib/tools/openib_run.1

contrib/tools/openib_run: contrib/tools/openib_run.in Makefile
	$(AM_V_GEN)$(MKDIR_P) $(@D) && sed \
	    -e 's|[@]OMPI_SERIES@|$(OMPI_SERIES)|' -e 's|[@]PACKAGE_STRING@|$(PACKAGE_STRING)|' \
	    -e 's|[@]MPI_BIN@|$(MPI_BIN)|' \
	    -e "s|[@]COMPONENTS_FROM_BIN@|$$(realpath -ms --relative-to='$(bindir)' '$(componentdir)')|" \
	    $(srcdir)/contrib/tools/openib_run.in >$@ && chmod +x $@

modulefiledir = $(pkgdatadir)/modulefiles
modulefile_DATA = contrib/tools/modulefiles/openib
CLEANFILES += $(modulefile_DATA)
EXTRA_DIST += contrib/tools/modulefile.in

contrib/tools/modulefiles/openib: contrib/tools/modulefile.in Makefile
	$(AM_V_GEN)$(MKDIR_P) $(@D) && sed \
	    -e 's|[@]OMPI_SERIES@|$(OMPI_SERIES)|' \
	    $(foreach dir,bindir componentdir libdir,\
	        -e "s|[@]$(dir)@|$$(realpath -ms --relative-to='$(modulefiledir)' '$($(dir))')|") \
	    $(srcdir)/contrib/tools/modulefile.in >$@
