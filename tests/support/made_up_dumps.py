"""Random dumps with all that the dialects have to tell apart, and a pickler that writes as torch's does."""

import pickle
import struct

from tests.support.dumps import dump

_COLLECTIVES = ("all_reduce", "broadcast", "all_gather", "barrier", "allreduce_coalesced", "coalesced")
_SIZES = (1, 32, 52, 255, 256, 70_000, 1 << 56)
_BETWEEN_ENTRIES = int.from_bytes(b"u}(", "little")  # a number may hold these bytes too


def pickle_like_torch(value):
    """Strings and shared dictionaries are defined where they first occur, and nothing else is."""
    parts, memo, uses = [b"\x80\x02"], {}, {}
    for frame in (frame for each in value["entries"] for frame in each.get("frames", ())):
        uses[id(frame)] = uses.get(id(frame), 0) + 1

    def indexed(short, long, index):
        parts.append(short + bytes([index]) if index < 256 else long + struct.pack("<I", index))

    def write(value):
        key = value if isinstance(value, str) else id(value)
        if isinstance(value, (str, dict)) and key in memo:
            return indexed(pickle.BINGET, pickle.LONG_BINGET, memo[key])
        if isinstance(value, str):
            parts.append(b"X" + struct.pack("<I", len(value.encode())) + value.encode())
        elif isinstance(value, (dict, list, tuple)):
            start, end = {dict: (b"}(", b"u"), list: (b"](", b"e"), tuple: (b"", b"\x86")}[type(value)]
            parts.append(start)
            for item in (x for pair in value.items() for x in pair) if isinstance(value, dict) else value:
                write(item)
            parts.append(end)
        elif type(value) is int and abs(value) >= 1 << 31:
            parts.append(b"\x8a\x08" + struct.pack("<q", value))
        else:
            parts.append(pickle.dumps(value, 2)[2:-1])
        if isinstance(value, str) or (isinstance(value, dict) and uses.get(key, 0) > 1):
            indexed(pickle.BINPUT, pickle.LONG_BINPUT, memo.setdefault(key, len(memo)))
        return None

    write(value)
    return b"".join(parts) + b"."


def random_dump(chance, entries=400, world=4):
    """A rank that repeats one step of a few calls, now and then makes another call, and leaves some unfinished."""
    backend = chance.choice(["gloo", "nccl", "nccl", "nccl2"])
    names = [str(name) for name in range(chance.choice([1, 1, 3]))]
    frames = [{"name": name, "filename": "/srv/train.py", "line": 1} for name in ("batch_isend_irecv", "step")]
    frames += [{"name": "f", "filename": f"/srv/{n}.py", "line": n} for n in range(chance.choice([3, 3, 150]))]
    has_frames, is_timed, is_old = (chance.random() < share for share in (0.8, 0.3, 0.1))
    operations = _COLLECTIVES[: chance.choice([3, 6])] + ("send 0->1", "recv 0<-1") * chance.choice([0, 2])

    def call():
        stack = chance.sample(frames, chance.randrange(min(20, len(frames))))
        sizes = [
            chance.choices(_SIZES * 20 + (_BETWEEN_ENTRIES,), k=chance.randrange(3))
            for _ in range(chance.choice([1, 1, 2]))
        ]
        return chance.choice(names), chance.choice(operations), stack, sizes

    step = [call() for _ in range(chance.randrange(1, 6))]
    first, time_ns = chance.choice([0, 200, 65_400, (1 << 31) - 100]), 1_800_000_000_000_000_000
    finished = chance.choice([0, entries - 30, entries - 2, entries - 1, entries])
    counts = {(name, is_p2p): first for name in names for is_p2p in (False, True)}
    steps, written = chance.choice([[1], [1], [1] * 20 + [0], [1] * 50 + [2]]), []
    for index in range(entries):
        name, operation, stack, sizes = call() if chance.random() < 0.005 else step[index % len(step)]
        is_p2p, is_done = " " in operation, index < finished
        counts[name, is_p2p] += chance.choice(steps)
        time_ns += chance.choice(
            [chance.randrange(1 << 20)] * 200 + [_BETWEEN_ENTRIES - time_ns % (1 << 24) + (1 << 24)]
        )
        state = "completed" if is_done else chance.choice(["scheduled"] * 9 + ["started", "completed"])
        numbers = {"collective_seq_id": counts[name, False], "p2p_seq_id": counts[name, True]}
        written.append(
            {
                **({"frames": stack} if has_frames else {}),
                "record_id": first + index,
                "pg_id": int(name),
                "process_group": (name, "default_pg" if name == "0" else "undefined"),
                **({"seq_id": counts[name, is_p2p]} if is_old else numbers),
                "op_id": counts[name, False] + counts[name, True] - first,
                "profiling_name": f"{backend}:{operation}",
                "time_created_ns": time_ns,
                **({"duration_ms": chance.random()} if is_timed and is_done else {}),
                "input_sizes": sizes,
                "input_dtypes": ["Float"] * len(sizes),
                "output_sizes": sizes,
                "output_dtypes": ["Float"] * len(sizes),
                "state": "scheduled" if backend == "gloo" else state,
                "time_discovered_started_ns": None,
                "time_discovered_completed_ns": time_ns + 999 if is_done and backend != "gloo" else None,
                "retired": is_done,
                "timeout_ms": chance.choice([30_000] * 999 + [60_000]),
                "is_p2p": is_p2p or (operation == "coalesced" and index % 2 == 0),
            }
        )
    status = {
        name: {"last_enqueued_collective": (last := counts[name, False]), "last_completed_collective": last - lag}
        for name in names
        for lag in [chance.randrange(2)]
    }
    return dump(written, dict.fromkeys(names, range(world)), chance.choice(["1.5", "2.4", "2.10"]), status)
