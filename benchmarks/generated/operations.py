"""Issues the operations of a plan through torch.distributed."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from plan import Operation

Wait = Callable[[], object]


def issue(operation: Operation, group: Any) -> list[Wait]:
    """Returns what must still be waited for."""
    call = Call(operation, group)
    works = getattr(call, operation.kind)()
    waits = [work.wait for work in (works if isinstance(works, list) else [works]) if work is not None]
    if operation.is_async:
        return waits
    for wait in waits:
        wait()
    return []


class Call:
    """One rank's part in an operation. Each kind of operation is a method."""

    def __init__(self, operation: Operation, group: Any) -> None:
        self.operation, self.group = operation, group
        self.options = {"group": group, "async_op": operation.is_async}
        self.ranks = dist.get_process_group_ranks(group)[:: -1 if operation.backwards else 1]
        self.place = self.ranks.index(dist.get_rank())
        self.previous, self.next = self.ranks[self.place - 1], self.ranks[(self.place + 1) % len(self.ranks)]
        self.is_first, self.is_last = self.place == 0, self.place == len(self.ranks) - 1
        self.is_root = dist.get_rank() == operation.root

    def tensor(self, times: int = 1) -> torch.Tensor:
        # Filling a tensor on the GPU would be a kernel, which RIG_SLOW delays.
        make = torch.empty if self.operation.device == "cuda" else torch.zeros
        dtype = getattr(torch, self.operation.dtype)
        return make(self.operation.size * times, dtype=dtype, device=self.operation.device)

    def whole(self) -> torch.Tensor:
        return self.tensor(len(self.ranks))

    def parts(self) -> list[torch.Tensor]:
        return [self.tensor() for _ in self.ranks]

    def all_reduce(self) -> Any:
        return dist.all_reduce(self.tensor(), **self.options)

    def broadcast(self) -> Any:
        return dist.broadcast(self.tensor(), self.operation.root, **self.options)

    def reduce(self) -> Any:
        return dist.reduce(self.tensor(), self.operation.root, **self.options)

    def all_gather(self) -> Any:
        return dist.all_gather(self.parts(), self.tensor(), **self.options)

    def all_gather_into_tensor(self) -> Any:
        return dist.all_gather_into_tensor(self.whole(), self.tensor(), **self.options)

    def reduce_scatter(self) -> Any:
        return dist.reduce_scatter_tensor(self.tensor(), self.whole(), **self.options)

    def all_to_all(self) -> Any:
        return dist.all_to_all_single(self.whole(), self.whole(), **self.options)

    def gather(self) -> Any:
        return dist.gather(self.tensor(), self.parts() if self.is_root else None, self.operation.root, **self.options)

    def scatter(self) -> Any:
        return dist.scatter(self.tensor(), self.parts() if self.is_root else None, self.operation.root, **self.options)

    def barrier(self) -> None:
        dist.barrier(self.group)

    def all_gather_object(self) -> None:
        dist.all_gather_object([None] * len(self.ranks), {"name": "x" * 10 * self.place}, self.group)

    def coalesced_all_reduce(self) -> None:
        with dist._coalescing_manager(self.group):
            for times in (1, 2, 3):
                dist.all_reduce(self.tensor(times), group=self.group)

    def functional_all_reduce(self) -> Any:
        return functional.all_reduce(self.tensor(), "sum", self.group)

    def functional_all_gather(self) -> Any:
        return functional.all_gather_tensor(self.tensor(), 0, self.group)

    def recv_only(self) -> None:
        if not self.is_first:
            dist.recv(self.tensor(), self.previous, self.group)

    def send_recv(self) -> None:
        self.recv_only()
        if not self.is_last:
            dist.send(self.tensor(), self.next, self.group)

    def isend_irecv(self) -> Any:
        receiving = None if self.is_first else dist.irecv(self.tensor(), self.previous, self.group)
        return [receiving, None if self.is_last else dist.isend(self.tensor(), self.next, self.group)]

    def ring(self) -> Any:
        sending = dist.P2POp(dist.isend, self.tensor(), self.next, self.group)
        receiving = dist.P2POp(dist.irecv, self.tensor(), self.previous, self.group)
        return dist.batch_isend_irecv([sending, receiving])
