"""Reading files: encodings, limits, folders and suppression comments."""

import os

import pytest

from stallwatch.lint import lint_paths
from stallwatch.lint.analysis import analyse
from stallwatch.lint.source import MAX_FILE_BYTES, MAX_NESTING, Source

FAULTY = "# a job\nimport torch.distributed as dist\né = 1; dist.get_rank() == 0 and dist.barrier()\n"


@pytest.fixture
def lint(tmp_path):
    def lint_content(content):
        (tmp_path / "job.py").write_bytes(content if isinstance(content, bytes) else content.encode())
        return lint_paths([tmp_path / "job.py"])

    return lint_content


@pytest.mark.parametrize(
    "content",
    [
        FAULTY.encode("utf-8-sig"),
        FAULTY.replace("\n", "\r\n"),
        FAULTY.replace("\n", "\r"),
        FAULTY.rstrip(),
        FAULTY.replace("a job", "a\fjob\u2028"),
        FAULTY.replace("a job", "-*- coding: latin-1 -*-").encode("latin-1"),
    ],
)
def test_saved_differently_reads_the_same(lint, content):
    clean = lint(FAULTY)
    assert [(finding.line, finding.column) for finding in clean.findings] == [(3, 8)]
    assert lint(content) == clean


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        pytest.param(FAULTY.encode("utf-16"), "UTF-16", id="utf-16"),
        pytest.param(FAULTY.encode("latin-1"), "cannot be decoded", id="undeclared latin-1"),
        pytest.param("# coding: klingon\n", "unknown encoding", id="unknown coding"),
        pytest.param("# coding: hex\n", "cannot be decoded", id="no text coding"),
        pytest.param("#" * (MAX_FILE_BYTES + 1), "larger than the limit of 2 MiB", id="large"),
        pytest.param("x" + ".y" * MAX_NESTING, "nested more than", id="deep"),
        pytest.param("1" + "+1" * 200_000, "nested more than", id="long sum"),
        pytest.param("[" + "a," * 300_000 + "]", "more than the limit of 500,000 words", id="dense"),
        pytest.param("-" * 100_000 + "1", "nested more than", id="signs"),
        pytest.param("(" * 1000, "too many nested parentheses", id="brackets"),
    ],
)
def test_refused_with_the_cause(lint, content, cause):
    (entry,) = lint(content).unreadable
    assert cause in entry.reason


@pytest.mark.parametrize(
    "code",
    [
        "if a: pass\n" + "elif a: pass\n" * (MAX_NESTING - 10) + "elif rank == 0: dist.barrier()",
        "rank == 0 and " + "f(" * (MAX_NESTING - 10) + "dist.barrier()" + ")" * (MAX_NESTING - 10),
        "if rank == 0: dist.barrier()" + " + 1" * (MAX_NESTING - 10),
    ],
    ids=["elif", "calls", "sum"],
)
def test_nesting_just_inside_the_limit_is_linted(lint, code):
    assert len(lint(code).findings) == 1


@pytest.mark.parametrize("item", ["0,", "-1.5e-3,\n", "(1, 2), ", "'a',"])
def test_a_long_table_is_not_parsed_and_the_code_after_it_keeps_its_place(item, monkeypatch):
    monkeypatch.setattr("stallwatch.lint.source.MAX_TOKENS", 10_000)
    code = f"table = [{item * 6000}]; rank == 0 and dist.barrier()"
    source = Source("job.py", code)
    assert len(source.tree.body[0].value.elts) < 50
    (finding,) = analyse(source).findings
    assert (finding.line, finding.column) == (code.count("\n") + 1, code.splitlines()[-1].index("rank") + 1)


def test_a_pipe_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe.py")
    assert lint_paths([tmp_path / "pipe.py"]).unreadable[0].reason == "not a regular file"


def test_a_search_skips_environments_and_links_and_reads_each_file_once(tmp_path):
    for name in ("project/a/job.py", "project/.git/job.py", "project/env/job.py", "project/notes.txt", "other/job.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(FAULTY.encode())
    project = tmp_path / "project"
    (project / "env" / "pyvenv.cfg").touch()
    (project / "folder").symlink_to(tmp_path / "other")
    (project / "link.py").symlink_to(tmp_path / "other" / "job.py")
    report = lint_paths([project, project / "a" / "job.py"])
    assert [finding.file for finding in report.findings] == [str(project / "a" / "job.py")]


@pytest.mark.parametrize(
    ("code", "suppressed"),
    [
        ("if rank == 0:  # stallwatch: ignore\n    dist.barrier()", True),
        ("if rank == 0:  # stallwatch: ignore[set-order, rank-branch] one rank\n    dist.barrier()", True),
        ("# stallwatch: ignore\nif rank == 0:\n    dist.barrier()", True),
        ("if rank == 0:\n    dist.barrier()  # stallwatch: ignore", True),
        ("if (  # stallwatch: ignore\n    rank == 0\n):\n    dist.barrier()", True),
        ("if rank == 0:  # stallwatch: ignore[set-order]\n    dist.barrier()", False),
        ("if rank == 0:  # stallwatch: ignored\n    dist.barrier()", False),
        ("if rank == 0 and '# stallwatch: ignore':\n    dist.barrier()", False),
        ("x = 1  # stallwatch: ignore\nif rank == 0:\n    dist.barrier()", False),
    ],
)
def test_suppression(lint, code, suppressed):
    report = lint(code)
    assert (len(report.findings), report.suppressed) == ((0, 1) if suppressed else (1, 0))
