"""Finds out for `stallwatch node-check` whether this node is fit, from its running agent and from the saved faults."""

import socket
import time
from pathlib import Path

from stallwatch.agent.gpu.fitness import SUFFIX, faults_file, read_faults
from stallwatch.agent.ranks.process import boot_id
from stallwatch.model.fitness import Fitness
from stallwatch.model.incident import Document
from stallwatch.service.client import Rejected, Unreachable, ask_all
from stallwatch.settings.schema import Settings

CLEAR_S = 10.0
_POLL_S = 0.2
_BY_WEIGHT = (False, True, None)  # one source that knows of a fault is enough


def check(settings: Settings) -> Document:
    """The node's fitness as JSON. A saved fault counts even while no agent runs."""
    node, file = _own(settings)
    answers, problem = _ask_agents(settings)
    try:
        if faults := read_faults(file):
            answers.append(Fitness(faults=faults).to_json(node))
    except (OSError, ValueError) as error:
        problem = problem or f"The saved faults cannot be read: {error}."
    unknown = {**Fitness().to_json(node), "summary": problem}
    answer = min(answers, key=lambda each: _BY_WEIGHT.index(each["fit"]), default=unknown)
    return {key: answer[key] for key in unknown}


def clear(settings: Settings) -> None:
    """Deletes the saved faults, and waits for the running agents to notice. Raises OSError."""
    answers, _ = _ask_agents(settings)
    if any(answer.get("boot_id") != boot_id() for answer in answers):
        raise OSError("that agent is on another node; run this command there")
    theirs = (str(answer.get("file")) for answer in answers)
    for file in {_own(settings)[1], *(Path(each) for each in theirs if each.endswith(SUFFIX))}:
        file.unlink(missing_ok=True)
    deadline, before = time.monotonic() + CLEAR_S, [fault for answer in answers for fault in answer["faults"]]
    # A fault that the driver still reports comes back at once, so it is not waited for.
    before = [fault for fault in before if not fault.get("is_condition")]
    while time.monotonic() < deadline and any(x in before for each in _ask_agents(settings)[0] for x in each["faults"]):
        time.sleep(_POLL_S)


def _own(settings: Settings) -> tuple[str, Path]:
    node = settings.node or socket.gethostname()
    return node, faults_file(settings.faults_folder, node)


def _ask_agents(settings: Settings) -> tuple[list[Document], str]:
    """Their answers, or why there are none."""
    try:
        answers = ask_all(settings, "GET", "/api/node")
    except (Rejected, Unreachable) as error:
        return [], f"No agent answers: {error}."
    expected = Fitness().to_json("").keys()
    usable = [x for x in answers if isinstance(x, dict) and expected <= x.keys() and x["fit"] in _BY_WEIGHT]
    return usable, "" if usable else "The server that answered is not a stallwatch agent."
