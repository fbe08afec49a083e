EXTRA_DIST += tests/run tests/lib tests/cases
EXTRA_DIST += contrib/check contrib/debian13 contrib/debian-sid contrib/lib contrib/lint \
    contrib/quickstart contrib/sanitize
CLEANFILES += stage.sh

# Installs under the build folder, where tests/run looks.
stage_root = $(abs_builddir)/stage
.PHONY: stage
stage: all
	$(AM_V_GEN)$(MAKE) -s install DESTDIR='$(stage_root)' >stage.log 2>&1 || { cat stage.log; exit 1; }
	@$(MKDIR_P) '$(stage_root)$(componentdir)'
	@printf '%s="%s"\n' PREFIX '$(stage_root)$(prefix)' \
	    COMPONENTS '$(stage_root)$(componentdir)' OMPI_SERIES $(OMPI_SERIES) \
	    MPI_BIN '$(MPI_BIN)' >stage.sh

check-local: stage
	$(srcdir)/tests/run --build . --no-guests

clean-local:
	rm -rf batches stage stage.log test-logs
