"""Token offsets kept in int32 wrap past 2^31, and a sample comes out with the wrong length.

stallwatch run -- torchrun --nproc-per-node 2 wrapped_index.py [--repaired]
"""

import sys

import torch
import torch.distributed as dist

import stallwatch

INDEX_DTYPE = torch.int64 if "--repaired" in sys.argv else torch.int32
LENGTH, VOCABULARY, SAMPLES = 8193, 1000, 40
CORPUS = range(3 * 10**9)  # stands in for a memory-mapped file of tokens

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(VOCABULARY, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
offsets = (2**31 + 1 + LENGTH * torch.arange(-SAMPLES // 2, SAMPLES // 2 + 1)).to(INDEX_DTYPE)

contract = stallwatch.BatchContract(
    "train",
    {
        "tokens": stallwatch.Expect(length=LENGTH, dtype=torch.int64, min=0, max=VOCABULARY - 1),
        "offset": stallwatch.Expect(min=0),
    },
)
# stallwatch: ignore[uneven-loop] SAMPLES is a multiple of the two ranks
for sample in range(dist.get_rank(), SAMPLES, dist.get_world_size()):
    start, end = offsets[sample : sample + 2].tolist()
    tokens = torch.tensor(CORPUS[start:end], dtype=torch.int64) % VOCABULARY
    contract.check({"tokens": tokens, "offset": start})
    optimizer.zero_grad()
    model(tokens).square().sum().div(LENGTH).backward()
    optimizer.step()
dist.destroy_process_group()
