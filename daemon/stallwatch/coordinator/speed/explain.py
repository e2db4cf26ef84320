"""Says in words where a slow job's time goes, and what to try."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from stallwatch.coordinator.speed.causes import Cost
from stallwatch.coordinator.speed.lags import Lag
from stallwatch.coordinator.speed.past import Slowdown
from stallwatch.coordinator.speed.profiles import WAITS, Item, JobProfile, shares
from stallwatch.model.ranks import name_ranks
from stallwatch.model.text import duration, sentence, step_time
from stallwatch.model.vocabulary import TimeUse

EXPLAINS = 1 / 3  # of the lost time
MAX_COMPARED = 256  # ranks
_OVERLAPPING = (TimeUse.THROTTLING, TimeUse.CPU_WAIT)  # they make all other items longer, so they are asked first
_ADVICE = {
    TimeUse.GC: "Call gc.freeze() after start-up, or turn automatic collection off and collect on all ranks in "
    "the same step.",
    TimeUse.LOADER: "Give the DataLoader more workers, or check the storage that it reads from.",
    TimeUse.CHECKPOINT: "Save less often, or in the background, as torch.distributed.checkpoint.async_save does.",
    TimeUse.THROTTLING: "Raise the job's CPU limit, or use fewer threads and workers.",
    TimeUse.CPU_WAIT: "Look for other busy processes on the node.",
    TimeUse.COMMUNICATION: "No rank is late, so check the network, and whether more data is being sent.",
}


class Explanation(NamedTuple):
    """The cause, for the metrics, and sentences for people."""

    use: TimeUse
    text: str


def how_to_time_gpus(profile: JobProfile) -> str:
    """What the user can do when the hosts look alike. Empty if the GPUs are timed already, or there are none."""
    if not profile.on_device or profile.is_timed:
        return ""
    if all(each.timing_is_on for each in profile.ranks.values()):
        return (
            "Timing is on, but the collectives' durations could not be read. On the nccl backend, the agent needs the "
            "setting sample_legacy_nccl for that."
        )
    return (
        "The hosts cannot tell a slow GPU from a slow network. To find a slow GPU, start the job with "
        "TORCH_NCCL_ENABLE_TIMING=1 (on the nccl backend, the agent also needs the setting sample_legacy_nccl)."
    )


def straggler_message(rank: int, lags: Sequence[Lag], profiles: Sequence[JobProfile]) -> str:
    cost, own = fmean(each.cost for each in lags), fmean(each.own_waiting for each in lags)
    is_timed, seconds = all(each.is_timed for each in profiles), duration(sum(each.seconds for each in profiles))
    bound = "up to" if profiles[-1].on_device and not is_timed else "about"
    text = f"rank {rank} is slower than the other ranks and costs {bound} {cost:.0%} of the job's time."
    if not lags[-1].is_stage:
        state = "spent {} of the time in collectives" if is_timed else "were waiting {} of the time"
        text += f" In the last {seconds} the others {state.format(f'{min(1.0, own + cost):.0%}')}"
        text += f", compared with {own:.0%} for rank {rank}."
    text += f" {difference(rank, lags, profiles).text}"
    if lags[-1].is_stage:
        text += " It is a pipeline stage without replicas, so it may also have been given more work on purpose."
    return text


def difference(rank: int, lags: Sequence[Lag], profiles: Sequence[JobProfile]) -> Explanation:
    """What a slow rank does that its peers do not."""
    cost = fmean(each.cost for each in lags)
    own, others = shares(profiles, [rank]), shares(profiles, lags[-1].peers)
    extra = {item: share - others.get(item, 0.0) for item, share in own.items() if item.use not in WAITS}
    item = _best(extra, cost)
    if fmean(each.host_cost for each in lags) < cost / 2 and (item is None or extra[item] < cost / 2):
        return Explanation(TimeUse.GPU, "Its GPU is slow: its host is not late, yet it comes last to the collectives.")
    if item is None:
        return Explanation(TimeUse.CODE, "No single line accounts for it.")
    where = "at" if item.use is TimeUse.CODE else "on"
    text = f"It spends {own[item]:.0%} of its time {where} {item}, and the others {others.get(item, 0.0):.0%}."
    return Explanation(item.use, text)


def cause_message(item: Item, cost: Cost, on_device: bool) -> str:
    text = f"{item} takes {'up to' if on_device else 'about'} {cost.share:.0%} of the job's time"
    text += f", measured over {duration(cost.over_s)}."
    if cost.moves:
        text += f" It falls on different ranks in turn ({name_ranks(cost.ranks)}), and each step waits for that rank."
    elif cost.ranks:
        text += f" It is worst on {name_ranks(cost.ranks)}."
    return " ".join(filter(None, [text, _ADVICE.get(item.use)]))


def slowdown_message(found: Slowdown, per_step: int, why: Explanation) -> str:
    before = "in its earlier runs" if found.against_earlier_runs else "before"
    now_s, usual_s = (step_time(each * (per_step or 1)) for each in (found.now_s, found.usual_s))
    return (
        f"the job has lost {found.loss:.0%} of its speed: over the last {duration(found.over_s)}, "
        f"{'a step took' if per_step else 'it called a collective every'} {now_s}, and {usual_s} {before}. {why.text}"
    )


def explain_slowdown(found: Slowdown, usual: Sequence[JobProfile], now: Sequence[JobProfile]) -> Explanation:
    """Compares what each item takes in a step now with what it took before. Amounts are shares of the present step."""
    if not now:
        return Explanation(TimeUse.UNKNOWN, "Its ranks could not be profiled.")
    if not usual or found.against_earlier_runs:
        return _largest_items(now)
    scale = found.usual_s / found.now_s
    # The ranks that wait least are the likeliest to be the cause.
    ranks = sorted(now[-1].ranks, key=lambda rank: now[-1].ranks[rank].waiting)[:MAX_COMPARED]
    growth: dict[Item, dict[int, float]] = {}
    for rank in ranks:
        before = shares(usual, [rank])
        for item, share in shares(now, [rank]).items() if before else ():
            growth.setdefault(item, {})[rank] = share - scale * before.get(item, 0.0)
    more_waiting = max(0.0, fmean(x.waiting for x in now) - scale * fmean(x.waiting for x in usual))
    # Where ranks take turns, an item costs its sum over the ranks, which the others' waiting must bear out.
    costs = {
        item: max(*by_rank.values(), min(total := sum(by_rank.values()), total / len(ranks) + more_waiting))
        for item, by_rank in growth.items()
        if item.use not in WAITS
    }
    if best := _best(costs, found.loss):
        item = best
        most = max(growth[item].values())
        named = [rank for rank, share in growth[item].items() if share >= most / 2]
        text = f"The extra time goes to {item}"
        if 2 * len(named) > len(ranks) > 1 and most < 0.7 * costs[item] and more_waiting >= EXPLAINS * found.loss:
            text += ", on different ranks in turn"
        elif len(named) < len(ranks):
            text += f", on {name_ranks(named)}"
        return Explanation(item.use, " ".join(filter(None, [f"{text}.", _ADVICE.get(item.use)])))
    if more_waiting < EXPLAINS * found.loss:
        return _largest_items(now)
    return _explain_waiting(found, usual, now)


def _explain_waiting(found: Slowdown, usual: Sequence[JobProfile], now: Sequence[JobProfile]) -> Explanation:
    network = Explanation(
        TimeUse.COMMUNICATION, f"The extra time goes to communication. {_ADVICE[TimeUse.COMMUNICATION]}"
    )
    if not now[-1].on_device:
        return network
    if not all(each.is_timed for each in (*usual, *now)):
        text = f"The hosts are as quick as before, and wait longer for their GPUs. {how_to_time_gpus(now[-1])}"
        return Explanation(TimeUse.GPU, text.strip())

    def least_in_collectives(profiles: Sequence[JobProfile]) -> float:
        return fmean(min(own.collective_share for own in each.ranks.values()) for each in profiles)

    if least_in_collectives(now) - least_in_collectives(usual) * found.usual_s / found.now_s >= found.loss / 2:
        return network
    inside = {rank: own.collective_share for rank, own in now[-1].ranks.items()}
    last = [rank for rank, share in inside.items() if share < max(inside.values()) - found.loss / 2]
    return Explanation(TimeUse.GPU, f"The extra time goes to the {f'GPU of {name_ranks(last)}' if last else 'GPUs'}.")


def _largest_items(now: Sequence[JobProfile]) -> Explanation:
    found = shares(now, list(now[-1].ranks)[:MAX_COMPARED])
    largest = sorted((item for item in found if found[item] >= 0.05), key=found.__getitem__, reverse=True)[:3]
    listed = "; ".join(f"{found[item]:.0%} to {item}" for item in largest)
    text = sentence(f"its time now goes {listed}." if largest else "no single line takes much of its time.")
    hint = how_to_time_gpus(now[-1]) if now[-1].waiting >= EXPLAINS else ""
    return Explanation(TimeUse.UNKNOWN, f"{text} {hint}".strip())


def _best(amounts: dict[Item, float], lost: float) -> Item | None:
    """The item that accounts for most of `lost`, if it accounts for enough."""
    for use in _OVERLAPPING:
        if amounts.get(Item(use), 0.0) >= lost / 2:
            return Item(use)
    best = max((item for item in amounts if item.use not in _OVERLAPPING), key=amounts.__getitem__, default=None)
    return best if best and amounts[best] >= EXPLAINS * lost else None


def is_same_loop(usual: Sequence[JobProfile], now: Sequence[JobProfile]) -> bool:
    """Whether the job still runs the lines that it used to. Collectives alone cannot tell training from evaluation."""
    ranks = list(now[-1].ranks)[:MAX_COMPARED] if now else []
    before, after = shares(usual, ranks), shares(now, ranks)
    lines = {item: share for item, share in before.items() if item.place}
    return bool(lines) and sum(share for item, share in lines.items() if item in after) >= 0.7 * sum(lines.values())
