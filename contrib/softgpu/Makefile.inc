# The pretend GPU. It has a folder of its own, because Open MPI selects any accelerator it finds.
if HAVE_ACCELERATORS
softgpudir = $(componentdir)/softgpu
softgpu_LTLIBRARIES = contrib/softgpu/mca_accelerator_soft.la
contrib_softgpu_mca_accelerator_soft_la_SOURCES = \
    contrib/softgpu/component.cc \
    contrib/softgpu/copies.cc \
    contrib/softgpu/copies.h \
    contrib/softgpu/memory.cc \
    contrib/softgpu/memory.h \
    contrib/softgpu/softgpu.h
contrib_softgpu_mca_accelerator_soft_la_CPPFLAGS = $(plugin_cppflags)
contrib_softgpu_mca_accelerator_soft_la_LIBADD = $(OMPI_LIBS)
contrib_softgpu_mca_accelerator_soft_la_LDFLAGS = $(plugin_ldflags) \
    -Wl,--version-script=$(srcdir)/contrib/softgpu/mca_accelerator_soft.map
EXTRA_contrib_softgpu_mca_accelerator_soft_la_DEPENDENCIES = contrib/softgpu/mca_accelerator_soft.map
endif
EXTRA_DIST += contrib/softgpu/mca_accelerator_soft.map
