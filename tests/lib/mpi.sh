# shellcheck shell=bash
# Starts programs on the case's device: softhca, a guest's adapter or the machine's own.

export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
# conda-forge's wrappers would call its own compilers.
export OMPI_CC=${OMPI_CC-gcc} OMPI_FC=${OMPI_FC-gfortran}

# mpi_run [OPTION...] OPENIB_RUN-ARGS...
#
# Runs a job through openib_run, with all traffic on openib (--mca btl overrides that). The status
# is 124 if it had to be ended. In a pair of guests the ranks alternate between the two hosts.
# The options may also follow -n and --mca.
#     --profile PROFILE   SOFTHCA_PROFILE; skips the case on another device
#     --hostile SEED      SOFTHCA_HOSTILE; skips the case on another device
#     --nodes na:2,nb:1   pretend nodes, with their slots; in a pair of guests, host1 and host2
#     --shared-memory     openib_run's own choice: shared memory within a node
#     --timeout SECONDS   default 100 (TEST_SECONDS), or 280 in a guest
#     --user MEMLOCK      in a guest: as nobody, with this limit (KiB, unlimited, or SOFT:HARD)
#     --no-userfaultfd    with that system call refused, as in a container
#     --btl               pml ob1 with our BTL, and not the MTL; TEST_BTL=1 does the same
#     --soft-gpu          the pretend GPU; with TEST_CUDA=1, as the driver of a CUDA build; with
#                         TEST_CUDA=real, the machine's own GPU instead
mpi_run() (
    local seconds=${TEST_SECONDS-100} nodes='' shared_memory=no own=() placement=() user=() cluster=()
    local passed=() confined=() btl=${TEST_BTL-0}
    [[ -v GUEST_DEVICE ]] && seconds=280
    [[ $DEVICE == softhca ]] && own+=(--soft)
    while (($#)); do
        case $1 in
        --profile) need_softhca && export SOFTHCA_PROFILE=$2 && shift ;;
        --hostile) need_softhca && export SOFTHCA_HOSTILE=$2 && shift ;;
        --nodes) nodes=$2 && shift ;;
        --timeout) seconds=$2 && shift ;;
        --user) user=(guest user "$2") && chmod a+rwx "$SCRATCH" && shift ;;
        --shared-memory) shared_memory=yes ;;
        --no-userfaultfd) confined=("$BUILD/tests/mpi/without_userfaultfd") ;;
        --btl) btl=1 ;;
        --soft-gpu) if [[ -v TEST_CUDA ]]; then use_cuda; else own+=("$1"); fi ;;
        --name-server) own+=(--name-server "$2") && shift ;;
        --mca) passed+=("${@:1:3}") && shift 2 ;;
        -n) passed+=("${@:1:2}") && shift ;;
        *) break ;;
        esac
        shift
    done
    [[ $btl != 1 ]] || own+=(--btl)
    [[ $shared_memory == yes ]] || export OMPI_MCA_btl=${OMPI_MCA_btl-openib,self}
    allow_oversubscription
    # A sanitizer's run-time, which must come before an instrumented softhca. Only the ranks get it:
    # mpirun allocates between fork and exec, where GCC 12's AddressSanitizer can deadlock.
    [[ ! -v TEST_PRELOAD ]] || passed+=(-x "LD_PRELOAD=$TEST_PRELOAD${LD_PRELOAD:+:$LD_PRELOAD}")
    if [[ ${GUEST_HOSTS-1} == 2 && -z $nodes ]]; then
        placement=(-H "host1:64,host2:64" --map-by node)
    elif [[ ${GUEST_HOSTS-1} == 2 && $nodes == host[12]* ]]; then
        placement=(-H "$nodes")
    elif [[ -n $nodes ]]; then
        use_pretend_nodes
        cluster=(pretend-cluster)
        placement=(-H "$nodes")
    fi
    # Open MPI 5.0 prints an error if a short job ends before its input has been forwarded.
    with_deadline "$seconds" "${user[@]}" "${cluster[@]}" "${confined[@]}" \
        openib_run "${own[@]}" --oversubscribe --stdin none "${placement[@]}" "${passed[@]}" "$@"
)

use_cuda() {
    export OMPI_MCA_opal_cuda_support=1
    [[ $TEST_CUDA == real ]] ||
        export LD_LIBRARY_PATH=$BUILD/contrib/softgpu/.libs${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
}

# Lets plain mpirun find the staged components.
export_component_path() {
    export OMPI_MCA_mca_base_component_path=$COMPONENTS:SYSTEM_DEFAULT
    [[ $OMPI_SERIES == 4.1 ]] || export PMIX_MCA_mca_base_component_path=:
}

# on_device PROGRAM...: runs a verbs program that does not use MPI.
on_device() {
    if [[ $DEVICE == softhca ]]; then
        LD_LIBRARY_PATH=$COMPONENTS${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} \
            LD_PRELOAD=${LD_PRELOAD:+$LD_PRELOAD:}libsofthca.so "$@"
    else
        "$@"
    fi
}

# with_deadline SECONDS PROGRAM...: the status is 124 if it had to be ended.
with_deadline() {
    local start=$SECONDS status=0
    timeout --foreground -k 5 "$@" || status=$?
    if ((status == 137 && SECONDS - start >= $1)); then status=124; fi
    return "$status"
}

# For a case that relies on RDMA: under an ordinary limit, openib copies large messages instead.
need_large_registrations() {
    [[ $(ulimit -Hl) == unlimited || $(readlink /proc/self/ns/user):$EUID == *4026531837]:0 ]] ||
        skip "needs root or \`ulimit -l unlimited\`"
}

# Puts as-softhca-root on PATH.
need_no_memlock_limit() {
    PATH=$PATH:$SRC/contrib/lib
    as-softhca-root true || skip "needs root, user namespaces or \`ulimit -l unlimited\`"
}

allow_oversubscription() {
    export OMPI_MCA_mpi_yield_when_idle=${OMPI_MCA_mpi_yield_when_idle-1}
    if [[ $OMPI_SERIES == 4.1 ]]; then
        export OMPI_MCA_hwloc_base_binding_policy=none OMPI_MCA_rmaps_base_oversubscribe=1
    elif [[ $OMPI_SERIES == 5.0 ]]; then
        export PRTE_MCA_hwloc_default_binding_policy=none
        export PRTE_MCA_rmaps_default_mapping_policy=slot:oversubscribe
    else
        export PRTE_MCA_bindto=none PRTE_MCA_mapby=slot:oversubscribe
    fi
}

# Makes mpirun start the daemon of each node in -H here, under that host name.
use_pretend_nodes() {
    export PATH=$SRC/tests/lib:$PATH
    pretend-cluster true || skip "pretend nodes need root or user namespaces"
    if [[ $OMPI_SERIES == 4.1 ]]; then
        export OMPI_MCA_plm_rsh_agent=pretend-node OMPI_MCA_plm_rsh_no_tree_spawn=1
        export OMPI_MCA_if_base_do_not_resolve=1 OMPI_MCA_oob_tcp_if_include=lo
    else
        export PRTE_MCA_plm_ssh_agent=pretend-node PRTE_MCA_plm_ssh_no_tree_spawn=1
        export PRTE_MCA_prte_do_not_resolve=1 PRTE_MCA_prte_if_include=pretend0
    fi
}
