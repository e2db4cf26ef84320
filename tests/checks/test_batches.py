import math
from types import SimpleNamespace

import numpy
import pytest
import torch

from stallwatch.checks import BatchContract, Expect, check_batch_limit, watch_numerics
from tests.checks.fake_gpu import FakeGpu

TOKENS = torch.zeros(4, 8, dtype=torch.int64)
WRAPPED = numpy.array([2**31 - 1, 2**31]).astype(numpy.int32)


@pytest.mark.parametrize(
    ("expect", "good", "bad", "found"),
    [
        (Expect(shape=(None, 8)), TOKENS, TOKENS[:, :7], "shape [4, 7], not [None, 8]"),
        (Expect(shape=(None, 8)), TOKENS.tolist(), TOKENS[0], "shape [8]"),
        (Expect(dtype=torch.int64), TOKENS.numpy(), TOKENS.int(), "dtype int32, not int64"),
        (Expect(dtype=numpy.int64), TOKENS, WRAPPED, "dtype int32, not int64"),
        (Expect(length=8), TOKENS, TOKENS.T, "length 4, not 8"),
        (Expect(length=8), list(TOKENS), [TOKENS[0], TOKENS[0, :5]], "length 5 in sample 1"),
        (Expect(length=2), [[1, 2], [3, 4]], [[1, 2], []], "length 0 in sample 1"),
        (Expect(divisible_by=4), TOKENS, TOKENS[:3], "dimension 0 must be a multiple of 4"),
        (Expect(divisible_by=(None, 4)), TOKENS[:3], TOKENS[:, :6], "dimension 1 must be a multiple of 4"),
        (Expect(min=0), WRAPPED[:1], WRAPPED, "likely an integer wrap-around"),
        (Expect(min=0), TOKENS[:0], torch.from_numpy(WRAPPED), "-2,147,483,648"),
        (Expect(min=0), [0, 1], [0, -100], "unless this is padding"),
        (Expect(max=9), TOKENS + 9, (TOKENS + 10).to(torch.uint16), "10, above the maximum of 9"),
        (Expect(max=9), [1.0], [1.0, math.nan], "contains nan"),
        (Expect(finite=True), TOKENS.bool(), torch.tensor([0, math.nan, 1]).half(), "contains nan"),
        (Expect(finite=True), numpy.ones(3), numpy.array([0, -math.inf]), "contains -inf"),
        (Expect(finite=True), TOKENS, None, "is missing"),
        (Expect(min=0), TOKENS, ["text"], "cannot be checked"),
    ],
)
def test_each_rule(sent, expect, good, bad, found):
    contract = BatchContract("train", {"x": expect})
    contract.check({"x": good})
    assert not sent()
    contract.check({"x": bad})
    contract.check({"x": bad})
    (breach,) = sent()
    assert breach.message.startswith("Batch 2 of 'train' breaks its contract: field 'x'")
    assert found in breach.message


def test_a_negative_float_is_not_called_a_wrap_around(sent):
    BatchContract("train", Expect(min=0)).check(torch.tensor([-0.5]))
    assert "wrap" not in sent()[0].message


@pytest.mark.parametrize(("key", "batch"), [(1, (None, TOKENS)), ("ids", SimpleNamespace(ids=TOKENS))])
def test_fields_by_position_or_attribute(sent, key, batch):
    BatchContract("train", {key: Expect(length=9)}).check(batch)
    assert "length 8" in sent()[0].message


def test_a_sample_of_the_batches(sent):
    contract = BatchContract("train", Expect(length=8), every=3)
    for batch in (TOKENS, TOKENS.T, TOKENS.T, TOKENS.T):
        contract.check(batch)
    assert [breach.message[:7] for breach in sent()] == ["Batch 4"]


def test_values_on_a_device_are_read_without_waiting(sent, monkeypatch):
    gpu = FakeGpu(monkeypatch)
    contract = BatchContract("train", Expect(min=0))
    contract.check(gpu.tensor([3, -7]))
    assert not sent()
    gpu.catch_up()
    contract.check(gpu.tensor([3, 7]))
    assert "Batch 1 of 'train' breaks its contract: it contains -7" in sent()[0].message


def test_checks_inside_a_compiled_step_neither_break_nor_recompile_it(sent):
    contract = BatchContract("train", Expect(min=0))
    graphs = []

    @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True)
    def step(batch):
        contract.check(batch)
        watch_numerics(batch.sum())
        return batch + 1

    assert [step(TOKENS).sum() for _ in range(3)] == [32] * 3
    assert len(graphs) == 1


def test_with_the_hook_off_it_does_nothing(sent, monkeypatch):
    monkeypatch.delenv("STALLWATCH")
    BatchContract("train", Expect(length=1)).check(TOKENS)
    assert check_batch_limit(10, 4, name="off") == 8
    assert not sent()


@pytest.mark.parametrize(
    "make",
    [
        lambda: Expect(shape=(-1, 8)),
        lambda: Expect(divisible_by=0),
        lambda: Expect(min=2, max=1),
        lambda: BatchContract("train", {"x": {"length": 8}}),
        lambda: BatchContract("train", Expect(), every=0),
        lambda: check_batch_limit(10, 0),
        lambda: check_batch_limit(0.5, 4),
    ],
)
def test_bad_arguments_are_refused_at_once(make):
    with pytest.raises((TypeError, ValueError)):
        make()


@pytest.mark.parametrize(("limit", "nearest"), [(0, 0), (12, 12), (9, 8), (10, 8), (11, 12), (1, 4)])
def test_the_nearest_limit_that_divides(sent, limit, nearest):
    assert check_batch_limit(limit, 4, name=f"limit {limit}") == nearest
    endings = [breach.message.rpartition(". ")[2] for breach in sent()]
    assert endings == ([] if limit == nearest else [f"The nearest multiple is {nearest}"])
