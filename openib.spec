# rpmbuild -tb openib-VERSION.tar.gz --define 'ompi_source /path/to/openmpi-RELEASE.tar.bz2'
#
# Add --define 'mpicc PATH' for another Open MPI than the distribution's, and --without tools or
# --without softhca to do without their libraries.
%bcond_without tools
%bcond_without softhca

Name:           openib
Version:        1.4.0
Release:        1%{?dist}
Summary:        InfiniBand, RoCE and iWARP transport for Open MPI
License:        BSD-3-Clause
Source0:        %{name}-%{version}.tar.gz

BuildRequires:  gcc-c++ make pkgconfig
BuildRequires:  boost-devel
BuildRequires:  fmt-devel json-devel hwloc-devel libevent-devel rdma-core-devel xxhash-devel
%if %{undefined mpicc}
BuildRequires:  openmpi-devel pmix-devel
Requires:       openmpi
%endif
%if %{with tools}
BuildRequires:  cli11-devel
%endif
%if %{with softhca}
BuildRequires:  inih-devel
%endif

# Open MPI's libraries are outside the system's folders, where its package names them otherwise.
%global __requires_exclude ^lib(mpi|open[-_]).*$
%global __provides_exclude_from ^%{_libdir}/openib/.*$

%description
Open MPI components that carry MPI traffic over verbs adapters with reliable
connections, use every rail, and keep a job alive when a link fails. Start jobs
with openib_run, or load the module openib and use
"mpirun --mca btl openib,self,vader".

%prep
%setup -q

%build
%configure --disable-unit-tests \
    --%{?with_tools:enable}%{!?with_tools:disable}-tools \
    --%{?with_softhca:enable}%{!?with_softhca:disable}-softhca \
    %{?mpicc:MPICC='%{mpicc}'} %{?ompi_source:--with-ompi-source='%{ompi_source}'}
%make_build

%install
%make_install
find %{buildroot} -name '*.la' -delete
mkdir -p %{buildroot}%{_datadir}/modulefiles
ln -s ../openib/modulefiles/openib %{buildroot}%{_datadir}/modulefiles/openib
install -m 644 README.md NEWS.md docs/*.md docs/*.svg %{buildroot}%{_datadir}/doc/openib

%files
%license LICENSE
%doc %{_datadir}/doc/openib/
%{_bindir}/openib_*
%{_libdir}/libopenib_f77.so*
%{_libdir}/openib/
%{_datadir}/modulefiles/openib
%{_datadir}/openib/
%{_mandir}/man1/openib_*
