# shellcheck shell=bash disable=SC2034,SC2154
# The parts of tests/gpu/check for GPUDirect. They need a stand-in driver.

# on_fabric TITLE TEXT RANKS NAME...: scenarios on two hosts of the made-up InfiniBand fabric.
on_fabric() {
    on_fabric_with 0 "$@"
}

# on_fabric_with CODE TITLE TEXT RANKS NAME...: the same, for a job that exits with CODE.
on_fabric_with() {
    local launcher=("$root/tests/gpu/fabric/run" "$work/fabric")
    RCX_DEBUG=info hosts=2 launch "$2" "$1" "${@:3}"
}

# gives_way FAULT TEXT: both ways to the GPU have the fault.
gives_way() {
    STAND_IN_DMA_BUF=$1 STAND_IN_PEERMEM=$1 on_fabric "a route with the fault $1 gives way to pinned memory" \
        "dma-buf fails on ib0: [^;]*$2.*It tries peermem.*peermem fails on ib0: [^;]*$2.*It uses pinned memory.*fabric: 0 writes from a GPU, 0 to" 2 sum
}

build_gpu_buffers() {
    [[ -e $work/gpu_buffers ]] ||
        "$rcx" cc -Wall -Wextra -Werror "$root/tests/programs/gpu_buffers.c" -o "$work/gpu_buffers" -ldl || exit
}

# Large sends from and into the program's buffers.
user_buffers() {
    build_gpu_buffers
    local program=gpu_buffers
    on_fabric "adapters use the program's buffers" 'dma-buf and a flush' 2 either-end all-to-all reuse freed mismatch failed
    on_fabric 'ordinary buffers are copied, and sends of medium size need no receive' 'through dma-buf' 2 unregistered crossed mismatch-of-lanes
    NCCL_DMABUF_ENABLE=0 STAND_IN_PEERMEM=works on_fabric 'so they do through peermem' 'through peermem' 2 either-end reuse
    NCCL_LOCAL_REGISTER=0 on_fabric 'NCCL_LOCAL_REGISTER=0' 'through dma-buf' 2 copied
    NCCL_IB_HCA=ib0 STAND_IN_BAR1=3 on_fabric 'a buffer that BAR1 has no room for' 'GPU buffer of [0-9]* bytes is copied' 2 copied
    local -x STAND_IN_RAILS_FAIL=$((RANDOM % 250 + 1)),0
    local when="after $STAND_IN_RAILS_FAIL writes,"
    STAND_IN_ONE_QUEUE=1 STAND_IN_NO_ACS=1 on_fabric "$when a far rail takes over a buffer" 'works, RDMA from ib1' 2 repeated
    STAND_IN_ONE_QUEUE=1 STAND_IN_SWITCH_FAILS=1 on_fabric "$when the near adapter copies a buffer" 'works, RDMA from ib1' 2 repeated
    NCCL_IB_HCA=ib0 on_fabric "$when the driver copies a buffer for TCP" 'TCP takes its traffic' 2 repeated
}

part_gpudirect() {
    build_scenarios
    local -x STAND_IN_GPUDIRECT=8 STAND_IN_LATE_WRITES=1 NCCL_TOPO_FILE=$root/tests/gpu/fabric/topology.xml
    local both='[1-9][0-9]* writes from a GPU, [1-9][0-9]* to' neither='fabric: 0 writes from a GPU, 0 to'
    on_fabric 'dma-buf with a flush, on like rails and across them' \
        "400 Gb/s from each rank, and 800.*verbs on ib0, with GPUDirect through dma-buf and a flush.*$both" 4 sum graphs many-messages
    STAND_IN_RAILS_FAIL=3,0 on_fabric 'a rail fails, and one that cannot reach the GPU takes over' \
        'Until it works, RDMA from ib1' 2 sum many-messages sum
    NCCL_IB_HCA=ib0 STAND_IN_RAILS_FAIL=4,0 on_fabric 'the only rail fails, and TCP takes over' \
        'TCP takes its traffic' 2 sum many-messages sum
    STAND_IN_DMA_BUF=corrupts STAND_IN_PEERMEM=works on_fabric 'peermem takes the place of a dma-buf that fails' \
        "It tries peermem.*through peermem and a flush.*$both" 2 sum
    [[ ${LD_PRELOAD-} != *libamdhip64* ]] || return 0

    on_fabric 'a small send takes one work request' 'carried 100 messages in 100 work requests' 2 many-messages
    user_buffers

    # The driver copies nothing while a kernel waits, so these fail-overs must do without it.
    STAND_IN_ONE_QUEUE=1 STAND_IN_NO_ACS=1 STAND_IN_RAILS_FAIL=3,0 on_fabric 'a far rail takes over, and reaches the GPU' \
        'Until it works, RDMA from ib1' 2 sum many-messages sum
    STAND_IN_ONE_QUEUE=1 STAND_IN_SWITCH_FAILS=1 STAND_IN_RAILS_FAIL=3,0 on_fabric 'the near adapter copies for a far one' \
        'Until it works, RDMA from ib1' 2 sum many-messages sum
    STAND_IN_ONE_QUEUE=1 STAND_IN_SWITCH_FAILS=1 NCCL_IB_HCA=ib0 STAND_IN_RAILS_FAIL=4,0 on_fabric 'an adapter copies for TCP' \
        'TCP takes its traffic' 2 sum many-messages sum
    STAND_IN_ONE_QUEUE=1 NCCL_IB_HCA=ib0 STAND_IN_RAILS_FAIL=1,0 RCX_STALL_TIMEOUT=10s on_fabric_with 1 'a stuck copy is named' \
        'waited 10s for [^;]*; the GPU.s driver holds back a copy' 2 sum
    STAND_IN_ONE_QUEUE=1 NCCL_IB_HCA=ib0 STAND_IN_RAILS_FAIL=1,0 on_fabric_with 1 'and at last fails its call' \
        'after 30s, the GPU.s driver holds back a copy' 2 sum
    # The proof registers twice with each adapter.
    NCCL_IB_HCA=ib0 STAND_IN_BAR1=3 on_fabric 'BAR1 fills up' 'ib0 takes no more of GPU.*pinned memory instead' 2 sum many-messages sum

    "$rcx" cc -Wall -Wextra -Werror "$root/tests/programs/registered.c" -o "$work/registered" -ldl -pthread || return
    program=registered on_fabric 'a host buffer is freed, deregistered or not' 'verbs on' 2 "$work" reuse forgotten

    gives_way refuses 'cannot register memory'
    gives_way stale-writes 'what it writes'
    gives_way stale-reads 'what it reads'
    STAND_IN_DMA_BUF=silent on_fabric 'a silent route is given up' 'no data arrived in 10s' 2 sum
    STAND_IN_GPUDIRECT=9 on_fabric 'a flush that is needed and not expected' 'wrong or late.*It uses pinned memory' 2 sum
    STAND_IN_GPUDIRECT=9 NCCL_NET_FORCE_FLUSH=1 NCCL_DMABUF_ENABLE=0 STAND_IN_PEERMEM=works \
        on_fabric 'NCCL_NET_FORCE_FLUSH and NCCL_DMABUF_ENABLE' "through peermem and a flush.*$both" 2 sum
    STAND_IN_DMA_BUF=absent on_fabric 'neither way' "neither dma-buf nor peermem.*$neither" 2 sum
    NCCL_IB_HCA=ib1 on_fabric 'a far adapter' "is at PHB, and NCCL_NET_GDR_LEVEL is PXB.*$neither" 2 sum
    NCCL_NET_GDR_LEVEL=LOC on_fabric 'NCCL_NET_GDR_LEVEL=LOC' "is at PIX.*$neither" 2 sum
    NCCL_NET_GDR_LEVEL=SYS on_fabric 'a far adapter that fails is left out' "through dma-buf.*$both" 4 many-messages sum
    NCCL_NET_GDR_READ=0 on_fabric 'NCCL_NET_GDR_READ=0' 'for receives only.* 0 writes from a GPU, [1-9]' 2 sum
    NCCL_IB_HCA=ib0 on_fabric 'only some ranks have a route' "is at PHB.*$both" 3 sum many-messages

    STAND_IN_RAILS_MEET=1 NCCL_CROSS_NIC=1 on_fabric 'NCCL_CROSS_NIC=1' 'from ib0 on [^ ]* to ib1 on [^ ]* carried 100 messages' 4 many-messages sum
    NCCL_CROSS_NIC=1 on_fabric 'the same where rails do not meet' 'from ib0 on [^ ]* to ib1 on [^ ]* fails' 4 many-messages

    # Each rank stripes over both rails.
    unset STAND_IN_LATE_WRITES NCCL_TOPO_FILE
    local -x STAND_IN_GPUDIRECT=9 NCCL_NET_GDR_LEVEL=SYS RCX_NET=verbs
    local rcx_matrix=("$root/tests/gpu/fabric/run" "$work/fabric" "${rcx_matrix[@]}")
    matrix 2,3,4 --hosts each,alternating --jobs 3 --calls 12 --count 0,1,3001,20000 --threading processes
}

part_plugin_gpudirect() {
    build_scenarios
    local -x NCCL_NET_PLUGIN=$work/plugin.so
    cc -shared -fPIC -Wall -Werror -DVERSION=11 "$root/tests/programs/net_plugin.c" -o "$NCCL_NET_PLUGIN" || return
    local -x STAND_IN_GPUDIRECT=8 NCCL_NET_GDR_LEVEL=SYS RCX_NET=plugin RCX_DEBUG=info PLUGIN_MEMORY=7
    local hosts=2
    launch 'regMrDmaBuf and iflush' 0 'through dma-buf and a flush' 3 sum graphs many-messages
    PLUGIN_FAULT=dma-buf launch 'regMr takes the place of a dma-buf that fails' 0 \
        'It tries peermem.*through peermem and a flush' 2 sum
    PLUGIN_MEMORY=3 PLUGIN_FORCES_FLUSH=1 STAND_IN_GPUDIRECT=9 launch 'forceFlush' 0 'through peermem and a flush' 2 sum
    STAND_IN_GPUDIRECT=9 launch 'a flush that is needed and not expected' 0 'wrong or late.*It uses pinned memory' 2 sum
    scenario 3 lost-peer

    build_gpu_buffers
    local program=gpu_buffers
    launch "a plug-in uses the program's registered buffers" 0 'through dma-buf' 2 either-end all-to-all reuse freed unregistered crossed mismatch
    launch 'and loses a freed one before it gets slots at that address' 0 'through dma-buf' 2 slots-reuse
    PLUGIN_ABANDONS=1 launch 'and loses them when a call fails' 0 'through dma-buf' 2 failed
}
