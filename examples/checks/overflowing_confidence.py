"""A softmax in float16 overflows on about 2% of batches, and the answer says "confidence": NaN.

stallwatch run -- torchrun --nproc-per-node 2 overflowing_confidence.py [--repaired]
"""

import json
import sys

import torch
import torch.distributed as dist

import stallwatch

REPAIRED = "--repaired" in sys.argv
SCHEMA = {
    "type": "object",
    "required": ["label", "confidence"],
    "properties": {"label": {"type": "integer"}, "confidence": {"type": "number", "minimum": 0, "maximum": 1}},
}

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
torch.manual_seed(1 + dist.get_rank())
batches = 8 * torch.randn(200, 8, 16)


def answer() -> str:
    logits = model(batch[0])
    weights = logits.float().exp() if REPAIRED else logits.half().exp()  # float16 overflows above exp(11.09)
    return json.dumps({"label": int(logits.argmax()), "confidence": float(weights.max() / weights.sum())})


probe = stallwatch.Probe("answer", run=answer, schema=SCHEMA, every_steps=1, model=model)
for batch in batches:
    loss = torch.nn.functional.cross_entropy(model(batch), batch[:, :4].argmax(dim=1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    stallwatch.watch_numerics(loss)
    probe.step()
dist.destroy_process_group()
