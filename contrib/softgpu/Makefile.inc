noinst_LTLIBRARIES += contrib/softgpu/libsoftgpu.la
contrib_softgpu_libsoftgpu_la_SOURCES = \
    contrib/softgpu/copies.cc \
    contrib/softgpu/copies.h \
    contrib/softgpu/gpu.cc \
    contrib/softgpu/gpu.h \
    contrib/softgpu/memory.cc \
    contrib/softgpu/memory.h \
    contrib/softgpu/softgpu.cc \
    contrib/softgpu/softgpu.h

# The pretend GPU. It has a folder of its own, because Open MPI selects any accelerator it finds.
if HAVE_ACCELERATORS
softgpudir = $(componentdir)/softgpu
softgpu_LTLIBRARIES = contrib/softgpu/mca_accelerator_soft.la
contrib_softgpu_mca_accelerator_soft_la_SOURCES = contrib/softgpu/component.cc
contrib_softgpu_mca_accelerator_soft_la_CPPFLAGS = $(plugin_cppflags)
contrib_softgpu_mca_accelerator_soft_la_LIBADD = contrib/softgpu/libsoftgpu.la $(OMPI_LIBS)
contrib_softgpu_mca_accelerator_soft_la_LDFLAGS = $(plugin_ldflags) \
    -Wl,--version-script=$(srcdir)/contrib/softgpu/mca_accelerator_soft.map
EXTRA_contrib_softgpu_mca_accelerator_soft_la_DEPENDENCIES = contrib/softgpu/mca_accelerator_soft.map
endif
EXTRA_DIST += contrib/softgpu/mca_accelerator_soft.map

# Never installed. Without -rpath, libtool would make no shared library.
check_LTLIBRARIES += contrib/softgpu/libcuda.la
contrib_softgpu_libcuda_la_SOURCES = contrib/softgpu/cuda_driver.cc
contrib_softgpu_libcuda_la_LIBADD = contrib/softgpu/libsoftgpu.la
contrib_softgpu_libcuda_la_LDFLAGS = -rpath /nowhere -version-info 1 -Wl,-z,nodelete
