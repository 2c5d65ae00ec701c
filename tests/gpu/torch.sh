# shellcheck shell=bash disable=SC2154
# The parts of tests/gpu/check that run unmodified PyTorch, with the python on the PATH.
#
# They compare with PyTorch's own NCCL, or with the libnccl.so.2 that RCX_TEST_NCCL names. Ranks that
# share a GPU need 2.30 or later.

torch_cases=(reductions moves all_to_all messages subgroups streams graphs ddp fsdp2)

# torch_job TITLE CODE TEXT RUNTIME RANKS [RCX-FLAG...] -- ARGUMENT...
torch_job() {
    local title="PyTorch on $5 ranks under --runtime $4: $1" code=$2 text=$3
    local flags=(--runtime "$4" -n "$5" --grace 1s -x PYTHONDONTWRITEBYTECODE=1)
    if [[ $4 != rcx ]]; then
        # NCCL hangs if the blocks of ranks that share a GPU do not all fit on it.
        flags+=(-x "LD_PRELOAD=${RCX_TEST_NCCL-}" -x NCCL_MULTI_RANK_GPU_ENABLE=1 -x NCCL_MAX_CTAS=4)
    fi
    shift 5
    while [[ $1 != -- ]]; do
        flags+=("$1")
        shift
    done
    check "$title" "$code" "$text" "$rcx" run "${flags[@]}" python "$root/tests/gpu/torch_job.py" "${@:2}"
}

part_torch() {
    torch_job 'calls, graphs, DDP and FSDP2' 0 'fsdp2 passed' rcx 2 -- imports "${torch_cases[@]}" registered registered_graph
    PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC=1 \
        torch_job 'the same and HSDP, in expandable segments' 0 'expandable passed' rcx 4 -- \
        "${torch_cases[@]}" hsdp expandable
    torch_job 'communicators made late' 0 'ddp passed' rcx 4 -- --lazy messages subgroups ddp
    TORCH_NCCL_USE_COMM_NONBLOCKING=1 TORCH_NCCL_ASYNC_ERROR_HANDLING=0 \
        torch_job 'abort, and communicators that do not block' 0 'abort passed' rcx 2 -- subgroups fsdp2 abort
    check "a straggler is named on rcx's own kernel" 0 'rank 1 on [^ ]* has made every step up to [2-6][0-9]% longer' \
        "$rcx" run -n 3 --runtime rcx -x PYTHONDONTWRITEBYTECODE=1 python "$root/tests/gpu/stock_nccl.py" eager slow &
    torch_job 'no false alarm' 0 'hsdp passed' watch 4 --stall-timeout 60s -- "${torch_cases[@]}" hsdp
    wait
}

part_torch_hosts() {
    torch_job 'the same on 2 hosts' 0 'hsdp passed' rcx 4 "${two_hosts[@]}" -- "${torch_cases[@]}" hsdp
    RCX_DEBUG=info torch_job 'FSDP2 on 2 hosts' 0 'directory gpu-2x8.*fsdp2 passed' rcx 16 "${two_hosts[@]}" -- moves fsdp2
}

# Ranks are killed in waiting kernels here, after which MPS can refuse new clients. So they avoid it.
part_torch_failures() {
    local -x CUDA_MPS_PIPE_DIRECTORY=$work/no-mps
    torch_job 'no step after a lost rank' 137 'the stream is held' rcx 2 -- killed
    local runtime absent='rank 1 on [^ ]* never entered allreduce [0-9]+ \(1010 f32, sum\)'
    for runtime in rcx watch; do
        {
            torch_job 'a straggler is named' 124 "stall: $absent" $runtime 3 --stall-timeout 10s -- straggler
            torch_job 'a mismatch is named' 124 'mismatched calls: .*4094' $runtime 3 -- mismatch
        } &
        TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC=100 \
            torch_job 'the watchdog fires, and the straggler is named' 134 \
            "Watchdog caught.*waiting at the time: $absent" $runtime 2 -- --timeout 12 straggler &
    done
    wait
}

# stock_job TITLE CODE TEXT MODE FAULT [RCX-FLAG...]
stock_job() {
    check "stock NCCL, $4: $1" "$2" "$3" "$rcx" run -n 3 --grace 1s -x PYTHONDONTWRITEBYTECODE=1 \
        -x "LD_PRELOAD=${RCX_TEST_NCCL-}" -x NCCL_MULTI_RANK_GPU_ENABLE=1 -x NCCL_MAX_CTAS=4 "${@:6}" \
        python "$root/tests/gpu/stock_nccl.py" "$4" "$5"
}

# rcx's profiler plug-in in the real library. The jobs that are killed avoid MPS.
part_stock_nccl() {
    local mode rank='rank 1 on [^ ]*' kernels=(-x RCX_NCCL_KERNEL_EVENTS=1)
    # Graphs beside eager calls may be announced out of order, so rcx is less sure there.
    local -A absence=([eager]='never entered' [graph]='does not take part in')
    local quiet='^(rcx: [[:print:]]* share [[:print:]]*.)*[0-9.]+ us a step.$'
    torch_job 'no false alarm' 0 'hsdp passed' auto 4 --stall-timeout 60s -- "${torch_cases[@]}" hsdp
    stock_job 'an uneven allgather ends' 0 destroyed eager uneven --timeout 2m &
    for mode in eager graph; do
        stock_job 'no false alarm' 0 "$quiet" $mode none --stall-timeout 20s &
        stock_job 'a straggler is named' 0 "$rank has made every step up to [23][0-9]% longer" $mode slow "${kernels[@]}" &
    done
    wait
    local -x CUDA_MPS_PIPE_DIRECTORY=$work/no-mps
    for mode in eager graph; do
        stock_job 'a hung rank is named' 124 "stall: $rank ${absence[$mode]} allreduce" $mode absent --stall-timeout 10s "${kernels[@]}" &
        stock_job 'a hung GPU is named' 124 "stall: $rank called .* its GPU has not started" $mode gpu --stall-timeout 10s "${kernels[@]}" &
    done
    stock_job 'a mismatch is named' 124 "mismatched calls: $rank called allreduce 2 .4094 f32" eager mismatch "${kernels[@]}"
    wait
}
