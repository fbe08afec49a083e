# shellcheck shell=bash disable=SC2317,SC2016 # functions called by name, and commands for the ranks
# What carries a job: the MTL, the BTL, or another transport.

# Each row has the settings, and then what carries a job that has a port and one that has none.
# "best" is UCX where that is eligible, and otherwise pml/ob1 without openib. After a + is the
# reason in our one line, where a job with a port has one.
choice_table=(
    'btl=openib,self,vader                 | mtl       | best'
    'btl=^tcp,ofi,uct,usnic                | mtl       | best'
    'btl=openib,self,vader,tcp             | btl       | ob1'
    'btl=openib,self,vader pml=ob1         | btl       | ob1'
    'btl=openib,self,vader pml=^cm         | btl       | ob1'
    'btl=openib,self,vader mtl=^openib,ofi | btl       | ob1'
    'btl=openib,self,vader pml=cm          | mtl       | failure'
    'btl=self,vader,tcp mtl=openib         | mtl       | best'
    'btl=openib,self,vader,tcp mtl=openib  | mtl       | best'
    'btl=openib,self,vader pml=ob1 mtl=openib | btl+pml is "ob1" | ob1'
    'btl=self,vader,tcp pml=ob1 mtl=openib | ob1+pml is "ob1".* and btl is | ob1'
    'btl=openib,self,vader pml=ucx         | ucx+pml is "ucx" | ucx'
    'btl=self,vader,tcp                    | best      | best'
    'btl=self,vader mtl_openib_priority=30 | mtl       | best'
    'btl=openib,self,vader mtl_openib_priority=0 | btl | ob1'
)

# choice_site UCX: a site that leaves the choice to Open MPI. UCX is eligible if that is "ucx".
choice_site() {
    need_softhca
    export_component_path
    allow_oversubscription
    export OMPI_MCA_mca_base_param_files=$SCRATCH/site.conf UCX_TLS=self,sm UCX_NET_DEVICES=lo
    printf '%s\n' 'btl_base_warn_component_unused = 0' 'btl_tcp_if_include = lo' \
        'mtl_ofi_provider_include = none' >site.conf
    [[ $1 == ucx ]] || return 0
    [[ $(ompi_info --parsable) == *mca:pml:ucx:* ]] || skip "this Open MPI has no pml/ucx"
    printf '%s\n' 'pml_ucx_tls = any' 'pml_ucx_devices = any' >>site.conf
}

# choice_launch WAY NODES SETTINGS PROGRAM...: two ranks, on one host or on two. The WAY to give the
# settings is flag, variable, file, wrapper (openib_run with flags) or srun (with variables).
choice_launch() (
    local way=$1 setting launcher=(mpirun) flags=() cluster=()
    cp site.conf job.conf
    export OMPI_MCA_mca_base_param_files=$SCRATCH/job.conf
    for setting in $3; do
        case $way in
        flag | wrapper) flags+=(--mca "${setting%%=*}" "${setting#*=}") ;;
        variable | srun) export "OMPI_MCA_$setting" ;;
        file) echo "${setting/=/ = }" >>job.conf ;;
        esac
    done
    local ranks=(env "LD_PRELOAD=$COMPONENTS/libsofthca.so" "${@:4}")
    if [[ $way == srun ]]; then
        with_deadline 100 "$SRC/tests/lib/pretend-slurm" \
            srun --mpi=pmix --kill-on-bad-exit --nodes "$2" --ntasks 2 "${ranks[@]}"
        return
    fi
    [[ $way != wrapper ]] || launcher=(openib_run)
    if (($2 == 2)); then
        use_pretend_nodes
        cluster=(pretend-cluster) flags+=(-H "na:1,nb:1")
    fi
    with_deadline 60 "${cluster[@]}" "${launcher[@]}" --stdin none "${flags[@]}" -n 2 "${ranks[@]}"
)

# choice_expect CARRIER WAY SETTINGS [NAME=VALUE...]: the variables are the ranks'. Open MPI says
# which PML it has, and our counters whether the messages were openib's.
choice_expect() {
    local pml=$1 nodes=1 counters=()
    case $1 in
    mtl) pml=cm ;;&
    btl) pml=ob1 ;;&
    mtl | btl) nodes=2 counters=(--expect "ring_messages,send_messages") ;;
    failure)
        expect_failure_once '^openib: .*no usable port' choice_launch "$2" 1 "$3" "${@:4}" "$BUILD/examples/pingpong"
        return
        ;;
    esac
    expect_success choice_launch "$2" $nodes "$3" "${@:4}" OMPI_MCA_pml_base_verbose=10 \
        "$BUILD/tests/mpi/mpi_tests" --effort light "${counters[@]}" contact.one_way sizes.ping_pong
    expect_count 2 "select: component $pml selected"
}

# choice_rows WAY UCX PORT [ROW...]: those rows of the table, from 0, or all.
choice_rows() {
    local way=$1 ucx=$2 port=$3 row rows=("${@:4}") settings with without carrier best=ob1
    choice_site "$ucx"
    if [[ $way == srun ]]; then
        need_command slurmd slurm-wlm
        ((EUID == 0)) || skip "needs root"
    fi
    [[ $ucx != ucx || $way == wrapper ]] || best=ucx
    profile port '[device soft0]' '[port 1]' "state = $port"
    ((${#rows[@]})) || rows=("${!choice_table[@]}")
    for row in "${rows[@]}"; do
        IFS='|' read -r settings with without < <(sed -E 's/ *\| */|/g' <<<"${choice_table[row]}")
        [[ $settings != *pml=ucx* || $ucx == ucx ]] || continue
        carrier=${with%%+*}
        [[ $port == active ]] || carrier=$without
        choice_expect "${carrier/best/$best}" "$way" "$settings" "SOFTHCA_PROFILE=$SCRATCH/port"
        if [[ $port == active && $with == *+* ]]; then
            expect_count 1 '^openib: '
            expect_count 1 "^openib: .* was named, but .* carries the job, because ${with#*+}"
        elif [[ $port == active || $settings != *=openib* && $settings != *^tcp* ]]; then
            expect_count 0 '^openib: '
        elif [[ $with != ob1+* && $with != ucx+* ]]; then
            expect_count 1 '^openib: .*no usable port: soft0:1: the link is down'
        fi
    done
}
test_case quick choice/by-flag choice_rows flag ucx active 0 1 2 3 9 11 12
test_case quick choice/without-a-port choice_rows variable ucx down 0 1 2
test_case quick choice/by-file choice_rows file no-ucx active 0 10
for way in flag variable file wrapper srun; do
    for ucx in ucx no-ucx; do
        for port in active down; do
            test_case full choice/table-$way-$ucx-$port --timeout 600 choice_rows $way $ucx $port
        done
    done
done

choice_outranks_ofi() {
    choice_site no-ucx
    [[ $(ompi_info --parsable) == *mca:mtl:ofi:* ]] || skip "this Open MPI has no mtl/ofi"
    choice_expect ob1 flag 'btl=self,vader mtl_base_verbose=10'
    expect_count 2 'Selected component \[ofi\]'
    choice_expect mtl flag 'btl=openib,self,vader mtl_base_verbose=10'
    expect_count 2 'Query of component \[ofi\] set priority'
}
test_case full choice/outranks-ofi choice_outranks_ofi

choice_ulfm() {
    need_series 5.0 6.0
    choice_site ucx
    choice_expect btl flag 'btl=openib,self,vader mpi_ft_enable=true'
}
test_case quick choice/ulfm choice_ulfm

# choice_mixed REGEX BY-RANK-ARGS...: rank 1's host differs, and the job ends with the cause.
choice_mixed() {
    expect_failure_once "^openib: nb: $1" choice_launch variable 2 btl=openib,self,vader \
        "$SRC/tests/lib/by-rank" "${@:2}" "$BUILD/examples/pingpong"
    expect_count 1 '^openib: '
}

choice_hosts_differ() {
    choice_site no-ucx
    profile up '[device soft0]'
    profile down '[device soft0]' '[port 1]' 'state = down'
    choice_mixed 'no usable port: soft0:1: the link is down' 'SOFTHCA_PROFILE=up down'
    cp site.conf old.conf
    echo 'pml = ob1' >>old.conf
    choice_mixed "this host chose openib's BTL, because pml is \"ob1\" in .*old.conf. Rank 0's host chose openib's MTL" \
        'OMPI_MCA_mca_base_param_files=site.conf old.conf'
    choice_mixed "this host chose openib's MTL, .* Rank 0's host does not have openib's" \
        "OMPI_MCA_mca_base_component_path=SYSTEM_DEFAULT $COMPONENTS:SYSTEM_DEFAULT" \
        'OMPI_MCA_btl=self,tcp openib,self'
}
test_case quick choice/hosts-differ choice_hosts_differ

choice_sessions_differ() {
    need_series 5.0 6.0
    choice_site no-ucx
    expect_failure_once "^openib: nb: this host chose openib's BTL" choice_launch variable 2 btl=openib,self \
        "$SRC/tests/lib/by-rank" 'OMPI_MCA_pml=^ucx ob1' "$BUILD/tests/mpi/mpi_sessions"
}
test_case quick choice/sessions-differ choice_sessions_differ

choice_other_failure() {
    expect_failure_once 'Component: +bogus' mpi_run -n 2 --mca coll bogus \
        --mca odls_base_sigkill_timeout 3 sh -c '[ "$OMPI_COMM_WORLD_RANK" = 1 ] || sleep 4; exec "$0"' \
        "$BUILD/examples/pingpong"
    expect_count 0 '^openib: '
}
test_case full choice/other-failure choice_other_failure

# choice_wrapper CARRIER SITE-LINES OPENIB_RUN-ARGS...: openib_run as users type it.
choice_wrapper() {
    local pml=cm
    [[ $1 == mtl ]] || pml=ob1
    { cat site.conf && tr ';' '\n' <<<"$2"; } >job.conf
    OMPI_MCA_mca_base_param_files=$SCRATCH/job.conf OMPI_MCA_pml_base_verbose=10 expect_success \
        with_deadline 60 pretend-cluster openib_run --stdin none -H na:1,nb:1 --soft "${@:3}" -n 2 \
        "$BUILD/tests/mpi/mpi_tests" --effort light --expect send_messages contact.one_way
    expect_count 2 "select: component $pml selected"
    expect_count 0 '^openib'
}

choice_wrapper_and_site() {
    choice_site ucx
    use_pretend_nodes
    choice_wrapper mtl ''
    choice_wrapper mtl 'pml = ucx,ob1;btl = ^openib;mtl = psm2'
    choice_wrapper btl 'pml = ob1'
    choice_wrapper btl 'btl = openib,self,vader,tcp'
    echo '--mca pml ob1' >tuning
    choice_wrapper btl '' --tune "$SCRATCH/tuning"
    choice_wrapper mtl 'pml = ob1' --mtl
    OMPI_MCA_pml=ob1 choice_wrapper mtl '' --mtl
    OMPI_MCA_pml=cm OMPI_MCA_mtl=openib OMPI_MCA_btl=^openib choice_wrapper btl '' --btl
}
test_case quick choice/wrapper-and-site choice_wrapper_and_site

choice_site_falls_back() {
    [[ $OMPI_SERIES != 6.0 ]] || skip "6.0's TCP BTL finds no path between pretend nodes"
    choice_site no-ucx
    use_pretend_nodes
    echo 'btl = openib,self,vader,tcp' >>site.conf
    [[ $OMPI_SERIES == 4.1 ]] || export OMPI_MCA_btl_tcp_if_include=pretend0
    profile up '[device soft0]'
    profile down '[device soft0]' '[port 1]' 'state = down'
    expect_success with_deadline 60 pretend-cluster openib_run --soft --stdin none -H na:1,nb:1 -n 2 \
        "$SRC/tests/lib/by-rank" 'SOFTHCA_PROFILE=up down' "$BUILD/examples/pingpong"
    expect_count 1 intact
    expect_count 1 '^openib: nb: no usable port'
}
test_case quick choice/site-falls-back choice_site_falls_back

# What openib_info says of a plain mpirun is what the table's jobs get.
choice_info_agrees() {
    local row settings with layer
    choice_site no-ucx
    for row in "${choice_table[@]}"; do
        IFS='|' read -r settings with _ < <(sed -E 's/ *\| */|/g' <<<"$row")
        case ${with%%+*} in
        mtl) layer="openib's MTL" ;;
        btl) layer="openib's BTL" ;;
        *) layer='another transport than openib' ;;
        esac
        tr ' ' '\n' <<<"$settings" >job.conf
        OMPI_MCA_mca_base_param_files=$SCRATCH/job.conf expect_output \
            "^On $(hostname), a plain mpirun would use $layer, because (.* in $SCRATCH/job.conf|mtl_openib_priority)" openib_info --soft
    done
    export OMPI_MCA_btl=openib,self
    expect_output '"layer": "mtl"' openib_info --soft --json
    profile down '[device soft0]' '[port 1]' 'state = down'
    SOFTHCA_PROFILE=down capture openib_info --soft
    expect_count 1 'another transport than openib, because no port is usable'
    OMPI_MCA_mca_base_component_path=SYSTEM_DEFAULT expect_output "does not find openib's components" \
        openib_info --soft
}
test_case quick choice/info-agrees choice_info_agrees

choice_info_names_hosts() {
    need_softhca
    OMPI_MCA_mtl_openib_shortcut=1 expect_silent mpi_run --nodes na:1,nb:1 -n 2 openib_info
    expect_count 2 '^n[ab]:   soft0:1  used'
    expect_count 2 '^n[ab]: Warning: .*Did you mean mtl_openib_shortcuts'
    expect_equal '' "$(grep -v '^n[ab]: ' stdout)"
}
test_case quick choice/info-names-hosts choice_info_names_hosts

# choice_runs_the_mtl COMMAND...: two ranks, of a command that has no word of the MTL.
choice_runs_the_mtl() {
    need_softhca
    allow_oversubscription
    OMPI_MCA_mtl_base_verbose=10 OMPI_MCA_pml_base_verbose=10 expect_success with_deadline 900 "$@"
    expect_count 2 'select: component cm selected'
    expect_count 2 'select: component openib selected'
    expect_count 1 intact
}

choice_readme_example() {
    local example
    read -ra example < <(sed -n '/^## Running programs/,$s/^    \([^#]*\).*/\1/p' "$SRC/README.md")
    ln -s "$BUILD/examples/pingpong" program
    choice_runs_the_mtl "${example[0]}" --soft --stdin none "${example[1]}" 2 "${example[@]:3}"
}
test_case quick choice/readme-example choice_readme_example
test_case full choice/quickstart --timeout 1000 --alone choice_runs_the_mtl "$SRC/contrib/quickstart"

# No component of ours is loaded after the PMLs, so nothing raises pml/ob1.
choice_outranked() {
    choice_site ucx
    choice_expect ucx flag 'btl=openib,self,vader pml=^cm osc=sm'
    expect_count 1 '^openib: .*openib was named, but pml/ucx carries the job, because Open MPI ranks it higher'
}
test_case quick choice/outranked choice_outranked
