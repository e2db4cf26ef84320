import json
import pickle
import random
import re
import shutil

import pytest

from stallwatch.diagnosis import diagnose
from tests.support.dumps import REAL_SETS, load_folder, write
from tests.support.shared import real_dumps

pytestmark = pytest.mark.real_dumps


def verdict_of(folder):
    verdict = diagnose(load_folder(folder).evidence)
    return verdict.cause, list(verdict.culprit_ranks)


def read(name):
    return {rank: pickle.loads((real_dumps(name) / f"_dump_{rank}").read_bytes()) for rank in range(16)}


@pytest.mark.parametrize("name", REAL_SETS)
def test_exactly_the_injected_ranks_are_named(name):
    assert verdict_of(real_dumps(name)) == REAL_SETS[name]


@pytest.mark.parametrize("name", REAL_SETS)
def test_the_model_holds_every_entry_and_group(name):
    evidence = load_folder(real_dumps(name)).evidence
    assert evidence.world_size == 16
    for rank, raw in read(name).items():
        held = evidence.ranks[rank]
        assert {x.group.name: list(x.group.members) for x in held.groups} == {
            group: json.loads(config["ranks"]) for group, config in raw["pg_config"].items()
        }
        assert [(held.groups[x.group].group.name, x.position, x.done) for x in held.entries] == [
            (x["process_group"][0], x["p2p_seq_id" if x["is_p2p"] else "collective_seq_id"], False)
            for x in raw["entries"]
        ]


def test_peers_of_send_and_recv_become_global_ranks():
    first = load_folder(real_dumps("nvrx_gpu_error_1st")).evidence.ranks[1].entries[0]
    assert (first.call.operation, first.call.peer) == ("send", 13)


@pytest.mark.parametrize("keep_order", [True, False])
@pytest.mark.parametrize("name", REAL_SETS)
def test_renumbering_the_ranks_renumbers_the_culprits(name, keep_order, tmp_path):
    new = random.Random(name).sample(range(16), 16)
    dumps = read(name)
    for dump in dumps.values():
        old = {group: json.loads(config["ranks"]) for group, config in dump["pg_config"].items()}
        members = {
            g: [new[r] for r in ranks] if keep_order else sorted(new[r] for r in ranks) for g, ranks in old.items()
        }
        for group, config in dump["pg_config"].items():
            config["ranks"] = str(members[group])
        for entry in dump["entries"]:
            group = entry["process_group"][0]
            local = [str(members[group].index(new[rank])) for rank in old[group]]
            entry["profiling_name"] = re.sub(r"\d+", lambda m, local=local: local[int(m[0])], entry["profiling_name"])
    write(tmp_path, {new[rank]: dump for rank, dump in dumps.items()})
    cause, culprits = REAL_SETS[name]
    assert verdict_of(tmp_path) == (cause, sorted(new[rank] for rank in culprits))


@pytest.mark.parametrize("name", ["nvrx_lock_gil_1st", "nvrx_lock_gil_2nd"])
def test_culprits_that_left_no_file_are_still_named(name, tmp_path):
    for path in real_dumps(name).iterdir():
        if path.name not in [f"_dump_{rank}" for rank in REAL_SETS[name][1]]:
            shutil.copyfile(path, tmp_path / path.name)
    assert verdict_of(tmp_path) == REAL_SETS[name]


@pytest.mark.parametrize("name", REAL_SETS)
def test_an_innocent_rank_that_left_no_file_is_not_named(name):
    evidence = load_folder(real_dumps(name)).evidence
    for absent in set(range(16)) - set(REAL_SETS[name][1]):
        rest = type(evidence)(16, {rank: x for rank, x in evidence.ranks.items() if rank != absent})
        assert list(diagnose(rest).culprit_ranks) == REAL_SETS[name][1]
