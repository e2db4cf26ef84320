import json
import subprocess
import sys

from tests.support.dumps import dump, entry, write
from tests.support.incidents import mismatch
from tests.support.saved import save

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from stallwatch.cli import main; main()"


def analyze(*arguments):
    return subprocess.run([sys.executable, "-c", WITHOUT_TORCH, "analyze", *arguments], capture_output=True, text=True)


def job(last="nccl:all_reduce", **options):
    ends = ("nccl:all_reduce", "nccl:all_reduce", last)
    return [dump([entry(1), entry(2, name, line=10 + (name != ends[0]), **options)], {"0": range(3)}) for name in ends]


def test_healthy_dumps_have_no_cause(tmp_path):
    document = json.loads(analyze(write(tmp_path, job()), "--json").stdout)
    assert (document["cause"], document["culprits"], document["world_size"], document["format"]) == (None, [], 3, 1)


def test_a_fault_is_printed_and_reported_and_other_files_are_named(tmp_path):
    (write(tmp_path, job("nccl:broadcast", done=False)) / "slurm-\x1b[2J7.out").write_text("log")
    done = analyze(tmp_path, "--report", tmp_path / "out.html")
    assert done.returncode == 0
    assert "Culprit: rank 2, at /srv/train.py:11" in done.stdout
    assert "skipped slurm-\\x1b[2J7.out" in done.stderr
    assert "broadcast" in (tmp_path / "out.html").read_text()


def test_a_report_goes_through_a_link_and_a_folder_is_refused(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "out.html")
    assert analyze(write(tmp_path, job()), "--report", tmp_path / "link").returncode == 0
    assert "<html" in (tmp_path / "out.html").read_text()
    done = analyze(tmp_path, "--report", ".")
    assert (done.returncode, "cannot write .: Is a directory" in done.stderr) == (2, True)


def test_bad_paths_are_explained(tmp_path):
    for path, message in ((tmp_path, "no Flight Recorder dump in"), (tmp_path / "none", "does not exist")):
        done = analyze(path)
        assert (done.returncode, message in done.stderr) == (2, True)


def test_a_damaged_record_is_skipped_and_a_newer_one_is_refused(tmp_path):
    found = json.loads(analyze(save(tmp_path, *mismatch(), culprits=3), "--json").stdout)
    (skipped,) = found["skipped_files"]
    assert (found["cause"], skipped["file"]) == ("mismatch", "incident.json")
    assert "is damaged: culprits" in skipped["reason"]
    done = analyze(save(tmp_path, *mismatch(), format=2))
    assert (done.returncode, "incident.json has format 2, from a newer stallwatch" in done.stderr) == (2, True)


def test_a_stored_field_of_the_wrong_type_is_named(tmp_path):
    found = json.loads(analyze(save(tmp_path, *mismatch(), timeout_left_s="soon"), "--json").stdout)
    assert (found["cause"], found["timeout_left_s"]) == ("mismatch", None)
    assert "is damaged: timeout_left_s" in found["skipped_files"][0]["reason"]


def test_agent_and_coordinator_load_without_torch():
    code = "import sys; sys.modules['torch'] = None; import stallwatch.service.agent, stallwatch.cli.app"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_name_that_the_locale_cannot_show_is_escaped(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    (tmp_path / "Zoë").mkdir()
    assert "job Zo\\xeb: no fault" in analyze(write(tmp_path / "Zoë", job())).stdout
