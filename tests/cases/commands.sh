# shellcheck shell=bash
# What an administrator expects of any command, and of a mistyped parameter.

commands_version() {
    local command
    for command in "$PREFIX"/bin/*; do
        expect_output '^openib [0-9]+\.[0-9]+\.[0-9]+$' "$command" --version
    done
    expect_output 'Open ?(MPI|RTE)' openib_run --version
}
test_case quick commands/version commands_version

commands_info_soft() {
    expect_output '^  soft0:1  used' openib_info --soft
    expect_output '^  soft0:1  used' on_device openib_info --soft
}
test_case quick commands/info-soft commands_info_soft

commands_info_reads_files() {
    export HOME=$SCRATCH SOFTHCA_PROFILE=$SRC/contrib/softhca/profiles/two-rail.ini
    mkdir .openmpi
    echo 'btl_openib_if_exclude = soft1' >.openmpi/mca-params.conf
    expect_output '^  soft1:1  not used: .*if_exclude' openib_info --soft
    OMPI_MCA_btl_openib_if_exclude=soft0 expect_output '^  soft1:1  used' openib_info --soft
    expect_output '^  soft1:1  used' openib_info --soft --if-exclude soft0
    echo 'btl_openib_if_exlude = soft1' >.openmpi/mca-params.conf
    expect_output '^Warning: "btl_openib_if_exlude" .* mean btl_openib_if_exclude\?' openib_info --soft
}
test_case quick commands/info-reads-files commands_info_reads_files

commands_misspelt_parameter() {
    printf '%s\n' 'btl_openib_Summary=1' '# btl_openib_verbos = 1' 'btl_openib_of_2040 = 1' >site.conf
    OMPI_MCA_mca_base_param_files=$PWD/site.conf expect_success mpi_run \
        --mca btl_openib_if_inclde x --mca mtl_openib_eager_limt 1 -n 2 "$BUILD/examples/pingpong"
    expect_count 1 '"btl_openib_if_inclde" is not a parameter.* mean btl_openib_if_include\?'
    expect_count 1 '"mtl_openib_eager_limt" .* mean mtl_openib_eager_limit\?'
    expect_count 1 '"btl_openib_Summary" .* mean btl_openib_summary\?'
    expect_count 3 '^openib:'
}
test_case quick commands/misspelt-parameter commands_misspelt_parameter

commands_ompi_info() {
    export_component_path
    OMPI_MCA_btl=openib expect_output btl_openib_if_include ompi_info --param btl openib
}
test_case quick commands/ompi-info commands_ompi_info

commands_address_sanitizer() {
    need_softhca
    mpicc -fsanitize=address -o pingpong "$SRC/examples/pingpong.c"
    ASAN_OPTIONS=detect_leaks=0 expect_output intact mpi_run -n 2 ./pingpong
}
test_case quick commands/address-sanitizer commands_address_sanitizer
