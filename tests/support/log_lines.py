"""Lines in the formats of torch, NCCL and torchrun. Times are in seconds after 03:00:00 on 11 March."""


def clock(at):
    return f"{3 + at // 3600:02}:{at // 60 % 60:02}:{at % 60:02}"


def head(rank, at):
    return f"[rank{rank}]:[E311 {clock(at)}.101235279 ProcessGroupNCCL.cpp:632]"


def timeout(rank, at=700, op="ALLREDUCE", number=51, size=8, group="0(default_pg)", group_rank=None):
    inner = rank if group_rank is None else group_rank
    return (
        f"{head(rank, at)} [Rank {inner}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={number}, "
        f"OpType={op}, NumelIn={size}, NumelOut={size}, Timeout(ms)=600000) ran for 600010 milliseconds before timing "
        f"out.\n{head(rank, at)} [PG ID 0 PG GUID {group} Rank {inner}]  failure detected by watchdog at work sequence "
        f"id: {number} PG status: last enqueued work: {number}, last completed work: {number - 1}\n"
    )


def timeouts(ranks, **options):
    return "".join(timeout(rank, **options) for rank in ranks)


def old_timeout(group_rank, op="ALLREDUCE"):
    """Of torch 2.0, which gives no global rank, time, group or size."""
    return (
        f"[E ProcessGroupNCCL.cpp:828] [Rank {group_rank}] Watchdog caught collective operation timeout: "
        f"WorkNCCL(SeqNum=51, OpType={op}, Timeout(ms)=1800000) ran for 1800045 milliseconds before timing out.\n"
    )


def nccl2_timeout(rank, at=700):
    return f"{head(rank, at)} [TC][rank={rank}][name=0] Operation timed out after 600971 ms\n"


def dump_signal(rank, enqueued=50, completed=50, at=701):
    return (
        f"{head(rank, at)} [PG ID 0 PG GUID 0(default_pg) Rank {rank}] Received a dump signal due to a collective "
        f"timeout from  rank 0 and we will try our best to dump the debug info. Last enqueued NCCL work: {enqueued}, "
        f"last completed NCCL work: {completed}.This is most likely caused by incorrect usages of collectives\n"
    )


def stuck_watchdog(rank, at=580):
    return f"{head(rank, at)} [PG 0 Rank {rank}] ProcessGroupNCCL's watchdog got stuck for 480 seconds\n"


def remote_error(rank, at=101):
    return (
        f"{head(rank, at)} [Rank {rank}] Collective WorkNCCL(SeqNum=51, OpType=ALLREDUCE, NumelIn=8, NumelOut=8, "
        "Timeout(ms)=600000) raised the following async exception: NCCL error: remote process exited or there was a "
        "network error, NCCL version 2.21.5\n"
    )


def traceback(rank, error, line=12):
    """`rank` is None for a traceback without torch's prefix."""
    lines = ["Traceback (most recent call last):", f'  File "/srv/train.py", line {line}, in main', "    step()", error]
    return prefixed("" if rank is None else f"[rank{rank}]: ", "\n".join(lines))


def prefixed(prefix, text):
    return "".join(f"{prefix}{line}\n" for line in text.splitlines())


def torchrun(rank, status, ranks=range(4), at=760, host="node-a", pids=100):
    """What torchrun prints once `rank` has exited, on a node that runs `ranks`."""
    stamp = f"0311 {clock(at)}.210000 {7000 + ranks[0]} torch/distributed/elastic/multiprocessing/api.py:900]"
    local, pid = rank - ranks[0], pids + rank
    return "".join(f"W{stamp} Sending process {pids + x} closing signal SIGTERM\n" for x in ranks if x != rank) + (
        f"E{stamp} failed (exitcode: {status}) local_rank: {local} (pid: {pid}) of binary: /srv/env/bin/python\n"
        + traceback(None, "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ")
        + "Failures:\n  <NO_OTHER_FAILURES>\nRoot Cause (first observed failure):\n[0]:\n"
        f"  time      : 2026-03-11_{clock(at)}\n  host      : {host}.example.com\n"
        f"  rank      : {rank} (local_rank: {local})\n  exitcode  : {status} (pid: {pid})\n  error_file: <N/A>\n"
    )


def nccl_start(host, address, rank, world):
    return (
        f"{host}:{100 + rank}:800 [0] NCCL INFO Bootstrap: Using ib0:{address}<0>\n"
        f"{host}:{100 + rank}:871 [0] NCCL INFO ncclCommInitRankConfig comm 0x5 rank {rank} nranks {world} cudaDev 0 "
        f"nvmlDev 0 busId {0x1B + rank:x}000 commId 0x1f2e - Init COMPLETE\n"
    )


def no_answer(host, address, status="IBV_WC_RETRY_EXC_ERR(12)"):
    return (
        f"[2026-03-11 03:01:40] {host}:100:903 [0] transport/net_ib.cc:2451 NCCL WARN NET/IB: Got completion from peer "
        f"{address}<44945> with status={status} opcode=IBV_WC_SEND(0) vendor_err=129 hca mlx5_0\n"
    )


def xid(code, at=100, host="node-b", bus="3b"):
    return f"Mar 11 {clock(at)} {host} kernel: NVRM: Xid (PCI:0000:{bus}:00): {code}, pid='<unknown>', name=<unknown>\n"
