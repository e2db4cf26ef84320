"""What the health checks cost the training thread: python benchmarks/checks.py. Exit 1 if a target is missed.

The checks are on and their notes stay in the mailbox, so the hook's thread and the agent are left out.
"""

import json
import os
import statistics
import sys
import time
import timeit
from collections.abc import Callable

import torch
from torch import nn

from stallwatch.checks import BatchContract, Expect, Probe, watch_numerics
from stallwatch.hook import mailbox

IDLE_TARGET_S, SHARE_TARGET = 2e-6, 0.01
STEPS, PROBE_EVERY, NEW_TOKENS = 400, 200, 16
VOCABULARY, WIDTH, ROWS, LENGTH = 1000, 128, 8, 128
SCHEMA = {"type": "array", "items": {"type": "integer"}}


def call_seconds(function: Callable[[], object]) -> float:
    calls = 200_000
    return statistics.median(timeit.repeat(function, number=calls, repeat=9)) / calls


def idle_costs() -> dict[str, float]:
    os.environ["STALLWATCH"] = "0"
    costs = {"hook off": call_seconds(Probe("off", list, SCHEMA, every_steps=1).step)}
    os.environ["STALLWATCH"] = "1"
    costs["every_steps"] = call_seconds(Probe("steps", list, SCHEMA, every_steps=10**9).step)
    costs["every_seconds"] = call_seconds(Probe("seconds", list, SCHEMA, every_seconds=3600).step)
    return costs


def step_costs() -> dict[str, float]:
    """Mean seconds a step. Checks are timed inside the loop, so they meet the caches as training leaves them."""
    layer = nn.TransformerEncoderLayer(WIDTH, nhead=4, dim_feedforward=4 * WIDTH, batch_first=True)
    model = nn.Sequential(
        nn.Embedding(VOCABULARY, WIDTH), nn.TransformerEncoder(layer, 2), nn.Linear(WIDTH, VOCABULARY)
    )
    optimizer = torch.optim.AdamW(model.parameters())
    scaler = torch.amp.GradScaler("cpu")

    def generate() -> str:
        tokens = [0]
        for _ in range(NEW_TOKENS):
            tokens.append(int(model(torch.tensor([tokens]))[0, -1].argmax()))
        return json.dumps(tokens)

    def train(tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        loss = nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        return loss, norm

    probe = Probe("answer", generate, SCHEMA, every_steps=PROBE_EVERY, model=model)
    rules = Expect(shape=(None, LENGTH + 1), dtype=torch.int64, divisible_by=ROWS, min=0, max=VOCABULARY - 1)
    contract = BatchContract("train", {"tokens": rules})
    totals = dict.fromkeys(("training", "contract", "numerics", "probe"), 0.0)
    mailbox.outbox.clear()
    for _ in range(STEPS):
        tokens = torch.randint(VOCABULARY, (ROWS, LENGTH + 1))
        marks = [time.perf_counter()]
        loss, norm = train(tokens)
        marks.append(time.perf_counter())
        contract.check({"tokens": tokens})
        marks.append(time.perf_counter())
        watch_numerics(loss, norm, scaler)
        marks.append(time.perf_counter())
        probe.step()
        marks.append(time.perf_counter())
        for index, name in enumerate(totals):
            totals[name] += marks[index + 1] - marks[index]
    # A check that failed early would look cheap.
    assert [json.loads(note.payload)["failure"] for note in mailbox.outbox] == [None] * (STEPS // PROBE_EVERY)
    return {name: total / STEPS for name, total in totals.items()}


def main() -> int:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(f"an empty call (baseline): {call_seconds(lambda: None) * 1e6:.3f} us")
    idle = idle_costs()
    for name, seconds in idle.items():
        print(f"probe.step() with nothing due, {name}: {seconds * 1e6:.3f} us")
    costs = step_costs()
    training = costs.pop("training")
    print(f"training step (baseline): {training * 1e3:.1f} ms")
    costs["all checks"] = sum(costs.values())
    for name, seconds in costs.items():
        print(f"{name}: {seconds * 1e6:.0f} us a step, {seconds / training:.2%}")
    return int(max(idle.values()) >= IDLE_TARGET_S or costs["all checks"] / training >= SHARE_TARGET)


if __name__ == "__main__":
    sys.exit(main())
