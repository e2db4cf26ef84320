"""Records what a real agent with 8 ranks sends to a real coordinator, while job.py runs on the NCCL rig.

    python benchmarks/simulated/record.py

The recording is a JSON list of [seconds, phase, command, message]. The last two are protobuf in hex, and a report has
no command. The agent is asked for as little as in a job of thousands of ranks.
"""

import json
import lzma
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from stallwatch.agent.uplink.cluster_agent import ClusterAgent
from stallwatch.cli import main
from stallwatch.coordinator.detectors.measuring import MIN_ITEMS
from stallwatch.coordinator.evidence.collector import MIN_ENTRIES
from stallwatch.model.cluster import FromAgent, ToAgent
from stallwatch.wire import codec
from tests.recordings.recorder import scrubbed
from tests.scenarios.backends import NCCL2
from tests.scenarios.harness import Started, Watcher, free_port, get, socket_path, wait_until

RECORDING = Path(__file__).with_name("agent.json.xz")


def run_agent(folder: Path) -> None:
    """`stallwatch agent`, which also writes each report and answer to a file."""
    report, execute, started = ClusterAgent.report, ClusterAgent.execute, time.monotonic()

    def note(command, message) -> None:
        phase = next((mark for mark in ("mismatch", "stalled") if (folder / mark).exists()), "training")
        asked = codec.encode(ToAgent(command)).hex() if command else ""
        row = round(time.monotonic() - started, 3), phase, asked, codec.encode(message).hex()
        with (folder / "rows").open("a") as file:
            print(json.dumps(row), file=file)

    async def noting_report(agent, value):
        note(None, FromAgent(report=value))
        await report(agent, value)

    async def noting_execute(agent, command):
        if command.look and not command.look.detail:
            command = replace(command, look=replace(command.look, max_entries=MIN_ENTRIES))
        if command.profile:
            command = replace(command, profile=replace(command.profile, max_items=MIN_ITEMS))
        answer = await execute(agent, command)
        if command.look or command.sample or command.profile or command.read_calls:
            note(command, FromAgent(answer=answer))
        return answer

    ClusterAgent.report, ClusterAgent.execute = noting_report, noting_execute
    main()


def record(folder: Path, path: str) -> None:
    address, program = f"127.0.0.1:{free_port()}", [sys.executable, __file__, folder]
    job = NCCL2.command(Path(__file__).resolve().with_name("job.py"), folder, ranks=8)
    flags = ["--socket", path, "--coordinator", address, "--node", "node"]
    with (
        Watcher("coordinator", ["--listen", address, "--stall-after", 4], folder, "coordinator") as coordinator,
        Watcher("agent", flags, folder, "agent", program=program) as agent,
    ):
        agent.until(lambda: get(agent.http, "/healthz"))
        with Started(job, folder, "job", NCCL2.environment(STALLWATCH=1, STALLWATCH_SOCKET=path)) as started:
            for cause in ("stalled", "mismatch"):
                wait_until(
                    lambda cause=cause: any(each["cause"] == cause for each in coordinator.incidents()),
                    lambda cause=cause: f"the verdict {cause}:\n{started.stderr[-3000:]}\n{coordinator.stderr[-3000:]}",
                    patience_s=300,
                )
                (folder / "go_on").touch()
            rows = [json.loads(line) for line in (folder / "rows").read_text().split("\n")[:-1]]
    for row in rows:
        row[-1] = codec.encode(scrubbed(codec.decode(FromAgent, bytes.fromhex(row[-1])))).hex()
    RECORDING.write_bytes(lzma.compress(json.dumps(rows).encode()))


if __name__ == "__main__":
    if len(sys.argv) > 1:
        run_agent(Path(sys.argv.pop(1)))
    else:
        with tempfile.TemporaryDirectory() as made, socket_path() as socket:
            record(Path(made), socket)
