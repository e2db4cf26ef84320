"""Rewrites a log as it might have come out on another day, and diagnoses the text of one."""

import re
import tempfile
from collections import defaultdict
from pathlib import Path

from stallwatch.postmortem.analysis import analyze_paths

_WRITER = re.compile(r"\[rank\d+\]|[EW]\d{4} ")


def analyze_text(*texts, names=None):
    """Diagnoses each text as a file of one folder."""
    with tempfile.TemporaryDirectory() as folder:
        for name, text in zip(names or [f"job{number}.log" for number in range(len(texts))], texts, strict=True):
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return analyze_paths([Path(folder)])


def by_writer(text):
    """Each process's lines. A line without a prefix counts as part of the message before it."""
    writers, writer = defaultdict(list), ""
    for line in text.splitlines(keepends=True):
        if found := _WRITER.match(line):
            writer = found[0] if found[0].startswith("[") else "launcher"
        writers[writer].append(line)
    return writers


def interleaved(text, random):
    """The same lines, with each process's in their own order."""
    writers = by_writer(text)
    turns = [writer for writer, lines in writers.items() for _ in lines]
    random.shuffle(turns)
    if random.random() < 0.3:  # as when each process's output is collected by itself
        turns.sort(key={writer: random.random() for writer in writers}.get)
    return "".join(writers[writer].pop(0) for writer in turns)
