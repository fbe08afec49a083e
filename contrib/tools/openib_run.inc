bin_SCRIPTS += contrib/tools/openib_run
CLEANFILES += contrib/tools/openib_run
EXTRA_DIST += contrib/tools/openib_run.in
dist_man_MANS += contrib/tools/openib_run.1

contrib/tools/openib_run: contrib/tools/openib_run.in Makefile
	$(AM_V_GEN)$(MKDIR_P) $(@D) && sed \
	    -e 's|[@]OMPI_SERIES@|$(OMPI_SERIES)|' \
	    -e "s|[@]MPI_BIN@|$$(dirname '$(MPICC)')|" \
	    -e "s|[@]COMPONENTS_FROM_BIN@|$$(realpath -ms --relative-to='$(bindir)' '$(componentdir)')|" \
	    $(srcdir)/contrib/tools/openib_run.in >$@ && chmod +x $@
