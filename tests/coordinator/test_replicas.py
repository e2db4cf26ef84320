"""Real models and optimizers, checked by the hook's own code, as the ranks of one job on a fake clock."""

import copy
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from stallwatch.coordinator.replicas.detector import ReplicaDetector, Sign
from stallwatch.coordinator.replicas.weights import WeightComparer
from stallwatch.hook import checksums, weights
from stallwatch.model.cluster import RankStatus
from stallwatch.model.collectives import Call, Entry, Shape
from stallwatch.model.evidence import RankEvidence
from stallwatch.model.heartbeat import SequenceCounter
from stallwatch.model.replicas import WeightCheck, WeightTrace
from stallwatch.model.steps import StepTotals

STEP_S = 0.5


class Wrapper:
    """Stands for DistributedDataParallel, which needs a process for each rank."""

    process_group = None

    def __init__(self, module):
        self.module = module


class Job:
    """By default each step averages all gradients. `change(job, step)` runs between that and the optimizers' steps."""

    def __init__(self, monkeypatch, ranks=3, ddp=True, readable=True):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
        self.ranks, self.now, self.step, self.found = range(ranks), 0.0, 0, []
        self.models = [copy.deepcopy(model) for _ in self.ranks]
        self.optimizers = [torch.optim.SGD(each.parameters(), lr=0.01) for each in self.models]
        self.checkers = [weights.WeightChecker(torch, False, lambda: self.now) for _ in self.ranks]
        self.wrappers, self.detector = list(map(Wrapper, self.models)), ReplicaDetector()
        self.averaged, self.skipping, self.steps, self.collectives = range(4), (), [0] * ranks, 1
        self.compares, self.collectives_per_step, self._trace = True, 1, None
        monkeypatch.setattr(torch.distributed, "get_process_group_ranks", lambda group: list(self.ranks))
        monkeypatch.setattr(weights, "_position", lambda group, tensor: self.collectives)
        monkeypatch.setattr(weights, "MAX_SHARE", 1.0)  # so that the machine's speed does not matter
        if not readable:
            monkeypatch.setattr(weights, "checksum", lambda *_: 0)
        for checker, wrapper in zip(self.checkers, self.wrappers, strict=True) if ddp else ():
            checker.note_ddp(None, (wrapper, list(wrapper.module.parameters())), None)

    def run(self, steps, change=lambda job, step: None):
        for _ in range(steps):
            for model in self.models:
                model.zero_grad()
                model(torch.randn(2, 4)).pow(2).mean().backward()
            self.average(lambda parameter: parameter.grad, self.averaged)
            self.collectives += self.collectives_per_step
            change(self, self.step)
            for rank in (rank for rank in self.ranks if rank not in self.skipping):
                self.checkers[rank].note_step(self.optimizers[rank])
                self.optimizers[rank].step()
                self.steps[rank] += 1
            self.step, self.now = self.step + 1, self.now + STEP_S
            self._watch()
        return [(each.sign, each.ranks) for each in self.found]

    def average(self, tensor_of, numbers=range(4)):
        for number in numbers:
            tensors = [tensor_of(list(model.parameters())[number]) for model in self.models]
            mean = torch.stack(tensors).mean(0)
            for tensor in tensors:
                tensor.copy_(mean)

    def read_calls(self, elements):
        call = Call("all_reduce", (Shape((elements,)),))
        entries = tuple(Entry(0, step + 1, call, True, int(step * STEP_S * 1e9)) for step in range(self.step))
        return self.detector.add_calls(self.now, {0: RankEvidence(0, entries=entries)}, [], STEP_S)

    def _watch(self):
        detector, statuses = self.detector, {}
        for rank, checker in enumerate(self.checkers):
            while checker.unsent:
                detector.weights.add(self.now, rank, checker.unsent.popleft())
            totals = StepTotals(steps=self.steps[rank], compares_replicas=self.compares)
            statuses[rank] = RankStatus(str(rank), counters=(SequenceCounter(self.collectives),), totals=totals)
        self.found += detector.observe(self.now, statuses, STEP_S)
        if self._trace and self.now > self._trace.until:
            answers = {x: WeightTrace(0, x, own.name, tuple(own.weights)) for x, own in self._trace.of.items()}
            self.found += detector.add_traces(self.now, answers)
            self._trace = None
        elif (wanted := detector.wanted_trace) and not self._trace:
            traces = {x: weights.Trace(wanted.difference.optimizer, wanted.difference.piece) for x in wanted.ranks}
            self._trace = SimpleNamespace(until=self.now + wanted.seconds, of=traces)
            for rank, trace in traces.items():
                self.checkers[rank].traces = (trace,)


def flip_a_bit(job, step):
    if step == 20:
        job.models[1][1].weight.data.view(torch.int32)[0, 2] ^= 1 << 4


@pytest.mark.parametrize("ddp", [True, False])
def test_a_flipped_bit_is_named_with_its_rank_parameter_and_step(monkeypatch, ddp):
    job = Job(monkeypatch, ddp=ddp)
    assert job.run(35, flip_a_bit) == [(Sign.WEIGHTS, (1,))]
    name = "1.weight" if ddp else "parameter 2 of SGD (shape [1, 4])"
    assert job.found[0].message.startswith(f"{name} on rank 1 differs from its replicas on ranks 0, 2")
    assert "after optimizer step 20, and they were equal after step 16" in job.found[0].message
    assert len(job.run(60)) == 1


def test_of_two_ranks_neither_is_blamed(monkeypatch):
    assert Job(monkeypatch, ranks=2).run(80, flip_a_bit) == [(Sign.WEIGHTS, ())]


@pytest.mark.parametrize(("ddp", "readable"), [(True, True), (False, True), (True, False)])
def test_another_learning_rate(monkeypatch, ddp, readable):
    job = Job(monkeypatch, ddp=ddp, readable=readable)
    job.optimizers[2].param_groups[0]["lr"] = 0.02
    assert job.run(20) == [(Sign.LEARNING_RATE, (2,))]
    assert "0.01 on ranks 0-1; 0.02 on rank 2" in job.found[0].message


@pytest.mark.parametrize("readable", [True, False])
@pytest.mark.parametrize("skips", [lambda step: step == 10, lambda step: step % 2, lambda step: True])
def test_a_rank_that_skips_steps(monkeypatch, readable, skips):
    def skip(job, step):
        job.skipping = [1] if skips(step) else []

    assert Job(monkeypatch, readable=readable).run(80, skip) == [(Sign.STEP_COUNT, (1,))]


def test_gradients_that_stop_being_averaged(monkeypatch):
    job = Job(monkeypatch, ddp=False)
    assert job.run(10) == []
    job.averaged = ()
    assert job.run(60) == [(Sign.WEIGHTS, ())]


@pytest.mark.parametrize(("ddp", "readable"), [(False, True), (True, False)])
def test_steps_with_no_gradient_collective(monkeypatch, ddp, readable):
    def without_averaging(collectives_per_step):
        job = Job(monkeypatch, ddp=ddp, readable=readable)
        job.averaged, job.collectives_per_step = (), collectives_per_step
        job.run(50)
        return job

    assert [each.sign for each in without_averaging(0).found] == [Sign.NO_GRADIENT_COLLECTIVE]
    assert [each.sign for each in without_averaging(1).read_calls(elements=1)] == [Sign.NO_GRADIENT_COLLECTIVE]
    sharded = without_averaging(1)
    assert sharded.read_calls(elements=16) == sharded.found == []


def test_experts_that_start_equal_and_have_their_own_rates_are_no_replicas(monkeypatch):
    job = Job(monkeypatch, ddp=False)
    job.averaged = (0, 1)
    for rank, model in enumerate(job.models):
        groups = [{"params": model[0].parameters()}, {"params": model[1].parameters(), "lr": 0.01 * (rank + 1)}]
        job.optimizers[rank] = torch.optim.SGD(groups, lr=0.01)
    assert job.run(80) == job.read_calls(elements=1) == []


def test_idle_experts_that_decay_alike_are_no_replicas(monkeypatch):
    def route(job, step):
        for model in job.models if step < 30 else job.models[1:]:
            model[1].zero_grad(set_to_none=False)

    job = Job(monkeypatch, ddp=False)
    job.averaged = (0, 1)
    job.optimizers = [torch.optim.AdamW(each.parameters(), weight_decay=0.1) for each in job.models]
    assert job.run(100, route) == []


@pytest.mark.parametrize(("warm_up", "period"), [(0, 4), (0, 30), (20, 8)])
def test_local_sgd_is_quiet_because_it_converges(monkeypatch, warm_up, period):
    def average(job, step):
        job.averaged = range(4) if step < warm_up else ()
        if step % period == 3:
            job.average(lambda parameter: parameter.data)

    assert Job(monkeypatch).run(120, average) == []


def test_nothing_is_compared_once_a_rank_has_turned_it_off(monkeypatch):
    job = Job(monkeypatch)
    job.compares = False
    assert job.run(40, flip_a_bit) == []


def test_checks_that_make_no_sense_are_ignored():
    detector = ReplicaDetector()
    check = WeightCheck(1, 0, parameters=(0,), in_ddp=(True,), rates=(0.1,), weights=(5,), gradients=(0,))
    for rank, each in enumerate([check, replace(check, weights=()), replace(check, parameters=(7,), weights=(6,))]):
        detector.weights.add(0.0, rank, each)
    assert list(detector.weights.compare(10.0)) == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[1:], lambda x: x.view(3, 5).t()])
def test_every_flipped_bit_changes_the_checksum(dtype, view):
    tensor = view(torch.randn(15).to(dtype))
    data, size = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()), tensor.nbytes
    before = checksums.checksum(torch, tensor, 0, size, on_gpu=False)
    for byte in range(len(data) - size, len(data)):
        data[byte] ^= 1 << byte % 8
        assert checksums.checksum(torch, tensor, 0, size, on_gpu=False) != before
        data[byte] ^= 1 << byte % 8


def test_weights_that_cannot_be_read_plainly_are_left_alone():
    freed = torch.ones(8)
    freed.untyped_storage().resize_(0)
    tensors = [None, freed, torch.ones(8, device="meta"), torch.ones(8).to_sparse(), torch.ones(16)[::2]]
    assert [checksums.checksum(torch, each, 0, 32, on_gpu=True) for each in tensors] == [0] * 5


@pytest.mark.parametrize("megabytes", [1, 8, 21])
@pytest.mark.parametrize("stride", [1, 8, 1024])
def test_every_piece_is_checked_whatever_the_stride(megabytes, stride):
    layout = checksums.Layout([torch.empty(megabytes << 18), torch.empty(3)])
    checked = {piece for check in range(megabytes // 4 + 2) for piece in layout.checked_at(check * stride)}
    assert checked == set(range(megabytes + 1))


@pytest.mark.parametrize(("ranks", "compared"), [(8, 10), (2000, 1)])
def test_a_large_job_has_only_one_of_its_waiting_checks_compared(ranks, compared):
    comparer = WeightComparer()
    check = WeightCheck(1, 0, parameters=(0,), in_ddp=(True,), rates=(0.1,), weights=(7,), gradients=(9,))
    for step in range(1, 11):
        for rank in range(ranks):
            comparer.add(0.0, rank, replace(check, step=step))
    assert len(list(comparer.compare(60.0))) == compared
    assert not comparer.optimizers[1].open_steps
