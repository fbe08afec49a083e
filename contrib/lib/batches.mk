# Wraps the generated Makefile so that each target's C++ files in one folder compile as one unit.
# Headers are most of a file's cost, so this is several times faster. In return, file-local names
# must differ within a folder. configure links it into the build folder as GNUmakefile;
# `make -f Makefile` compiles file by file.

batch_targets := $(shell sed -n 's/^am_\([a-z0-9_]*\)_OBJECTS = .*/\1/p' Makefile)

batch_sources = $(filter %.cc,$($1_SOURCES))
batch_folders = $(sort $(dir $(call batch_sources,$1)))
batch_is_possible = $(if $(filter %.c,$($1_SOURCES)),,$(call batch_sources,$1))
batch_names = $(if $(call batch_is_possible,$1),$(patsubst %/,batches/$1/%,$(call batch_folders,$1)))
batch_objects = $(or $(addsuffix .lo,$(call batch_names,$1)),$(am_$1_OBJECTS))
$(foreach t,$(batch_targets),$(eval override $t_OBJECTS = $$(call batch_objects,$t)))

include Makefile

batches := $(foreach t,$(batch_targets),$(call batch_names,$t))

# In a recipe, the stem is TARGET/FOLDER.
batch_target = $(firstword $(subst /, ,$*))
batch_folder = $(patsubst $(batch_target)/%,%/,$*)
batch_members = $(foreach file,$(call batch_sources,$(batch_target)),\
    $(if $(filter $(batch_folder),$(dir $(file))),$(file)))
batch_flags = $(or $($(batch_target)_$1),$(AM_$1)) $($1)

$(batches:=.cc): batches/%.cc: Makefile
	@$(MKDIR_P) $(@D)
	@printf '#include "%s"\n' $(batch_members) >$@

# GCC takes an included file for a header, and would warn of its file-local types.
$(batches:=.lo): batches/%.lo: batches/%.cc
	$(AM_V_CXX)$(LIBTOOL) $(AM_V_lt) --tag=CXX --mode=compile $(CXX) $(DEFS) -iquote $(srcdir) \
	    $(call batch_flags,CPPFLAGS) $(call batch_flags,CXXFLAGS) $(batch_level) \
	    -Wno-subobject-linkage -MD -MP -MT $@ -MF batches/$*.d -c -o $@ $<

# Optimising these takes longer than running them ever does.
$(filter batches/tests_% batches/contrib_tools_openib_info/%,$(batches:=.lo)): batch_level = -O0

.PHONY: batch-sources
batch-sources: $(batches:=.cc)
	@printf '%s\n' $^

-include $(batches:=.d)
