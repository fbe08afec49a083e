# Wraps the generated Makefile so that each target's C++ files in one folder compile as one unit.
# Headers are most of a file's cost, so this is several times faster. In return, file-local names
# must differ within a folder. configure links it into the build folder as GNUmakefile;
# `make -f Makefile` compiles file by file.

batch_targets := $(shell sed -n 's/^am_\([a-z0-9_]*\)_OBJECTS = .*/\1/p' Makefile)

# Optimising these takes longer than running them ever does. The files, which parse options and
# write JSON, count as a folder named plain.
plain_targets := tests_% contrib_tools_%
plain_files := $(addprefix contrib/bench/perftest/,json.cc options.cc pairs.cc transport.cc) contrib/tools/top/%

batch_sources = $(filter %.cc,$($1_SOURCES))
batch_folder_of = $(if $(filter $(plain_files),$1),plain/,$(dir $1))
batch_folders = $(sort $(foreach file,$(call batch_sources,$1),$(call batch_folder_of,$(file))))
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
    $(if $(filter $(batch_folder),$(call batch_folder_of,$(file))),$(file)))
batch_flags = $(or $($(batch_target)_$1),$(AM_$1)) $($1)

$(batches:=.cc): batches/%.cc: Makefile GNUmakefile
	@$(MKDIR_P) $(@D)
	@printf '#include "%s"\n' $(batch_members) >$@

is_clang := $(findstring clang,$(shell $(CXX) --version))
# GCC takes an included file for a header, and would warn of its file-local types.
batch_warnings := $(if $(is_clang),,-Wno-subobject-linkage)

$(batches:=.lo): batches/%.lo: batches/%.cc
	$(AM_V_CXX)$(LIBTOOL) $(AM_V_lt) --tag=CXX --mode=compile $(CXX) $(DEFS) -iquote $(srcdir) \
	    $(call batch_flags,CPPFLAGS) $(call batch_flags,CXXFLAGS) $(batch_level) \
	    $(patsubst %.gch,-include %,$(filter %.gch,$|)) \
	    $(batch_warnings) -MD -MP -MT $@ -MF batches/$*.d -c -o $@ $<

ifeq ($(filter -O0,$(CXXFLAGS)),)
plain_batches := $(filter $(addprefix batches/,$(plain_targets)) %/plain,$(batches))
endif
$(plain_batches:=.lo) batches/plain.h.gch: private batch_level = -O0

# The standard headers are half of a small unit's cost. Clang would refuse a precompiled header in
# a target with flags of its own, and the Fortran bindings use none of these.
ifeq ($(is_clang),)
$(plain_batches:=.lo): | batches/plain.h.gch
$(addsuffix .lo,$(filter-out $(plain_batches) batches/libopenib_f77%,$(batches))): | batches/usual.h.gch
endif

# ccache gives up on precompiled headers without the first. The second spares it the preprocessor.
export CCACHE_SLOPPINESS ?= pch_defines,time_macros
export CCACHE_DEPEND ?= 1

batches/usual.h.gch batches/plain.h.gch: %.gch: $(srcdir)/contrib/lib/precompiled.h Makefile
	@$(MKDIR_P) $(@D) && cp $< $*
	$(AM_V_CXX)$(CXX) $(DEFS) $(AM_CPPFLAGS) $(CPPFLAGS) $(AM_CXXFLAGS) $(CXXFLAGS) $(batch_level) \
	    -fPIC -MD -MP -MT $@ -MF $*.d -x c++-header -c -o $@ $*

.PHONY: batch-sources
batch-sources: $(batches:=.cc)
	@printf '%s\n' $^

-include $(batches:=.d) batches/usual.h.d batches/plain.h.d
