"""Reads the live stacks of a job's ranks, and folds equal ones together."""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Mapping

from stallwatch.coordinator.evidence.collector import ANSWER_S, ask_one, keys_of, watched_by_agent
from stallwatch.coordinator.jobs.attempt import AgentConnection, JobAttempt, RankProcess
from stallwatch.coordinator.web.views import frame_view
from stallwatch.model.cluster import Command, RankStack, ReadStacks
from stallwatch.model.frames import Stack
from stallwatch.model.incident import Document

MAX_THREAD_NAMES = 4


async def stacks_view(job: JobAttempt, ranks: Collection[int], now: float) -> Document:
    """Every rank in `ranks` is in the result, with the reason if it has no stack."""
    processes = {rank: process for rank, process in job.ranks.items() if rank in ranks}
    found: dict[int, RankStack] = {}

    async def ask(agent: AgentConnection, own: list[RankProcess]) -> None:
        answer = await ask_one(agent, Command(read_stacks=ReadStacks(keys_of(own))), ANSWER_S)
        sent = {stack.rank: stack for stack in answer.stacks} if answer else {}
        why = "its agent sent no stack, and may need an upgrade" if answer else "its agent did not answer"
        for process in own:
            rank = process.identity.rank
            found[rank] = sent.get(rank) or RankStack(rank, note=why)

    live = [process for process in processes.values() if not process.status.ended]
    await asyncio.gather(*(ask(agent, own) for agent, own in watched_by_agent(live, now).items()))
    stacks, threads = await asyncio.to_thread(lambda: (_fold_stacks(ranks, processes, found), _fold_threads(found)))
    return {"job": job.name, "job_id": job.id, "stacks": stacks, "threads": threads}


def _fold_stacks(
    ranks: Collection[int], processes: Mapping[int, RankProcess], found: Mapping[int, RankStack]
) -> list[Document]:
    folded: dict[tuple[Stack, bool, str], list[int]] = defaultdict(list)
    for rank in sorted(ranks):
        folded[_best_known(processes.get(rank), found.get(rank))].append(rank)
    return [
        {"ranks": members, "frames": list(map(frame_view, frames)), "current": is_current, "note": note or None}
        for (frames, is_current, note), members in sorted(folded.items(), key=lambda item: -len(item[1]))
    ]


def _best_known(process: RankProcess | None, stack: RankStack | None) -> tuple[Stack, bool, str]:
    """The frames, whether they were read just now, and a note. Without a stack, the last reported line is used."""
    if process is None:
        return (), False, "no agent watches it"
    if stack and stack.frames:
        return stack.frames, True, stack.note
    if stack:
        note = stack.note or "its training thread runs no Python code"
    else:
        note = "its process has ended" if process.status.ended else "its agent cannot be reached"
    return (process.status.place,) if process.status.place else (), False, note


def _fold_threads(found: Mapping[int, RankStack]) -> list[Document]:
    """Threads are folded by their frames only, because their names often hold a number."""
    members: dict[Stack, set[int]] = defaultdict(set)
    names: dict[Stack, set[str]] = defaultdict(set)
    for rank, stack in sorted(found.items()):
        for thread in stack.threads:
            members[thread.frames].add(rank)
            names[thread.frames].add(thread.name)
    return [
        {
            "ranks": sorted(ranks),
            "names": sorted(names[frames])[:MAX_THREAD_NAMES],
            "frames": list(map(frame_view, frames)),
        }
        for frames, ranks in sorted(members.items(), key=lambda item: -len(item[1]))
    ]
