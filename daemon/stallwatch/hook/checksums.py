"""Cuts an optimizer's parameters into pieces, and takes a piece's checksum without waiting for a GPU."""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from stallwatch.model.replicas import MAX_PIECES

CPU_PIECE_BYTES, GPU_PIECE_BYTES = 1 << 20, 64 << 20
FULL_PIECES_IN_A_CHECK = 4
GRADIENT_BYTES = 16 << 10  # gradients only show which ranks are replicas, and the start of a piece is enough for that
_SMALL = 1 << 16  # a sum of up to this many words is widened, which takes a copy


class Piece(NamedTuple):
    """A range of the bytes of one parameter."""

    parameter: int
    start: int
    stop: int


class Layout:
    """The pieces of one optimizer, and which of them are checked at each step."""

    def __init__(self, parameters: Sequence[Any]) -> None:
        tensors = [_local(each) for each in parameters]
        self.parameters = len(tensors)
        self.elements = sum(each.numel() for each in tensors)
        self.checksum = zlib.crc32(repr([(tuple(each.shape), each.dtype) for each in tensors]).encode())
        self.pieces: list[Piece] = []
        self._checks: list[range] = []
        filled = 0.0
        for number, tensor in enumerate(tensors):
            size, most = tensor.numel() * tensor.element_size(), CPU_PIECE_BYTES if tensor.is_cpu else GPU_PIECE_BYTES
            for start in range(0, size, most):
                if not self._checks or filled >= FULL_PIECES_IN_A_CHECK or len(self._checks[-1]) >= MAX_PIECES:
                    self._checks.append(range(len(self.pieces), len(self.pieces)))
                    filled = 0.0
                self.pieces.append(Piece(number, start, min(size, start + most)))
                self._checks[-1] = range(self._checks[-1].start, len(self.pieces))
                filled += min(size - start, most) / most

    def checked_at(self, step: int) -> range:
        """Checks are a power of two of steps apart. With an odd modulus, any such stride comes to every piece."""
        return self._checks[step % (len(self._checks) | 1) % len(self._checks)] if self._checks else range(0)


def checksum(torch: Any, tensor: Any, start: int, stop: int, on_gpu: bool) -> Any:
    """The sum of those bytes as integers, which any flipped bit changes. It is a tensor, or 0 if they are not read."""
    tensor = _local(tensor)
    if not (_is_plain(torch, tensor) and (tensor.is_cpu or (on_gpu and tensor.is_cuda))):
        return 0
    tensor = tensor.detach()
    if not tensor.is_contiguous():  # channels_last is contiguous in another order
        tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    offset = tensor.storage_offset() * tensor.element_size()
    # FSDP frees a parameter's memory and leaves its shape.
    if not tensor.is_contiguous() or offset + stop > tensor.untyped_storage().nbytes():
        return 0
    data = tensor.view(-1).view(torch.uint8)[start:stop]
    words = (torch.int64, torch.int32, torch.int16, torch.uint8)
    word = next(each for each in words if not ((offset + start) % each.itemsize or data.numel() % each.itemsize))
    return data.view(word).sum(dtype=torch.int64 if data.numel() <= _SMALL * word.itemsize else word)


def _local(tensor: Any) -> Any:
    """This rank's part of a DTensor. An operation on the whole could call a collective."""
    return getattr(tensor, "_local_tensor", tensor)


def _is_plain(torch: Any, tensor: Any) -> bool:
    """Whether it is a dense tensor whose operations run none of the job's code."""
    return (
        isinstance(tensor, torch.Tensor)
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg())
    )
