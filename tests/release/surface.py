"""Collects what users and other versions rely on, as sections of facts. A fact is a line of text.

A later version may add facts and may lose none. When an internal module moves, mend its import here and leave the
frozen facts alone.
"""

import asyncio
import importlib
import inspect
import json
import os
import pkgutil
import re
import shutil
import tempfile
import typing
from enum import Enum
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import typer
import yaml
from typer.testing import CliRunner

from tests.release.released import FROZEN

REQUIRES = " requires "


def broken(released, today):
    """Facts that are gone, and new demands of what was released. To demand less is fine."""
    gone = [f"gone: {fact}" for fact in released if fact not in today and REQUIRES not in fact]
    demands = [fact for fact in today if REQUIRES in fact and fact.partition(REQUIRES)[0] in released]
    return sorted(gone + [f"new: {fact}" for fact in demands if fact not in released])


def keys(name, value):
    """Those of a JSON document, at any depth."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{name}.{key}"
            yield from keys(f"{name}.{key}", inner)
    elif isinstance(value, list):
        for inner in value:
            yield from keys(f"{name}[]", inner)


def _choices(parameter):
    """Only older versions of Typer give a parameter a type."""
    if isinstance(parameter.default, Enum):
        return [word.value for word in type(parameter.default)]
    return getattr(getattr(parameter, "type", None), "choices", ())


def commands(root):
    from stallwatch.cli.app import app

    def walk(name, command):
        yield name
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        for each in command.params:
            words = [f"argument {arguments.index(each) + 1}"] if each in arguments else each.opts + each.secondary_opts
            takes = "no value" if getattr(each, "is_flag", False) else "a value"
            for word in words:
                yield f"{name} {word} takes {takes}"
                yield from [f"{name} {word} can repeat"] * (each.multiple or each.nargs == -1)
                yield from [f"{name}{REQUIRES}{word}"] * each.required
                yield from (f"{name} {word} accepts {choice}" for choice in _choices(each))
                if each.default is not None and not each.required:
                    yield f"{name} {word} defaults to {json.dumps(each.default, default=str)}"
        for word, inner in getattr(command, "commands", {}).items():
            yield from walk(f"{name} {word}", inner)

    return walk("stallwatch", typer.main.get_command(app))


def entry_points(root):
    yield from re.findall(r'(?m)^stallwatch = "stallwatch:\w+"$', (root / "pyproject.toml").read_text())
    for hook in yaml.safe_load((root / ".pre-commit-hooks.yaml").read_text()):
        yield f"pre-commit hook {hook['id']}"


def _schema_facts(name, schema, definitions):
    """Of a JSON Schema."""
    if "default" in schema and not isinstance(schema["default"], dict):
        yield f"{name} defaults to {json.dumps(schema['default'])}"
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    yield name
    yield from [f"{name} can be {schema.get('type')}"] * ("type" in schema)
    yield from (f"{name} accepts {word}" for word in schema.get("enum", ()))
    yield from (f"{name}{REQUIRES}{key}" for key in schema.get("required", ()))
    for choice in (*schema.get("anyOf", ()), *schema.get("allOf", ())):
        yield from _schema_facts(name, choice, definitions)
    for key, inner in schema.get("properties", {}).items():
        yield from _schema_facts(f"{name}.{key}", inner, definitions)
    if "items" in schema:
        yield from _schema_facts(f"{name}[]", schema["items"], definitions)


def settings(root):
    from stallwatch.settings.schema import Settings

    schema = Settings.model_json_schema()
    return _schema_facts("settings", schema, schema["$defs"])


def variables(root):
    """A setting's variable counts if the loader heeds it. Those of the hook count if the source names them."""
    from stallwatch.settings.load import SettingsError, load_settings

    for name in {fact for fact in settings(root) if re.fullmatch(r"settings\.[\w.]+", fact)}:
        variable = name.replace("settings", "stallwatch", 1).replace(".", "_").upper()
        try:
            is_heeded = load_settings(environment={variable: "odd"}) != load_settings(environment={})
        except SettingsError as error:
            is_heeded = "unknown setting" not in str(error)
        yield from [f"{variable} sets {name}"] * is_heeded
    for file in (root / "daemon").rglob("*.py"):
        yield from re.findall(r'"(STALLWATCH(?:_[A-Z]+)*)"', file.read_text())


def helm_values(root):
    def walk(name, value):
        yield name
        if isinstance(value, dict):
            for key, inner in value.items():
                yield from walk(f"{name}.{key}", inner)
        elif ".resources." not in name:  # those follow what the processes need
            yield f"{name} defaults to {json.dumps(value, sort_keys=True)}"

    return walk("values", yaml.safe_load((root / "helm/stallwatch/values.yaml").read_text()))


def alerts(root):
    for file, key in (
        ("deploy/prometheus/alerts.yaml", "alert"),
        ("helm/stallwatch/files/prometheus-alerts.yaml", "alert"),
        ("deploy/grafana/alerting/alerts.yaml", "title"),
        ("helm/stallwatch/files/grafana-alerts.yaml", "title"),
    ):
        document = yaml.safe_load((root / file).read_text())
        for group in document["groups"] if isinstance(document, dict) else document:
            yield from (f"{file}: {rule[key]}" for rule in group["rules"] if key in rule)


def python_api(root):
    import stallwatch.checks

    def signature(name, function):
        yield name
        parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
        for position, each in enumerate(parameters, 1):
            if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD):
                yield f"{name} takes {each.name} at position {position}"
            if each.kind in (each.KEYWORD_ONLY, each.POSITIONAL_OR_KEYWORD):
                yield f"{name} takes {each.name} by name"
            if each.default is not each.empty:
                yield f"{name}: {each.name} defaults to {each.default!r}"
            elif each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
                yield f"{name}{REQUIRES}{each.name}"

    yield from ["stallwatch.__version__"] * hasattr(stallwatch, "__version__")
    yield from (f"stallwatch.checks.{name}" for name in stallwatch.checks.__all__ if hasattr(stallwatch.checks, name))
    for name in ("pause", *stallwatch.checks.__all__):
        if callable(exported := getattr(stallwatch, name, None)):
            yield from signature(f"stallwatch.{name}", exported)
        for method, function in inspect.getmembers(exported, inspect.isfunction) if inspect.isclass(exported) else ():
            if not method.startswith("_"):
                yield from signature(f"stallwatch.{name}.{method}", function)


def mcp_tools(root):
    pytest.importorskip("mcp", reason="the mcp extra is not installed")
    from stallwatch.mcp.folders import Folders
    from stallwatch.mcp.server import build_server
    from stallwatch.settings.schema import Settings

    for tool in asyncio.run(build_server(Folders([root], Settings()), Settings()).list_tools()):
        yield from _schema_facts(tool.name, tool.input_schema, tool.input_schema.get("$defs"))


def lint_rules(root):
    from stallwatch.lint import RULES

    return (rule.id for rule in RULES)


def analysis_keys(root):
    """Of `analyze --json`, for the released incidents and for their dumps, one of which is damaged."""
    from stallwatch.cli.app import app

    with tempfile.TemporaryDirectory() as scratch:
        incidents = sorted((FROZEN / "state/incidents").iterdir())
        dumps = shutil.copytree(incidents[0] / "dumps", Path(scratch, "dumps"))
        (dumps / "trace_0").write_bytes(b"damaged")
        for folder in (*incidents, dumps):
            yield from keys("analysis", json.loads(CliRunner().invoke(app, ["analyze", str(folder), "--json"]).stdout))


def vocabulary(root):
    """The words of the model, which cross the wire or are stored."""
    import stallwatch.model

    for found in pkgutil.walk_packages(stallwatch.model.__path__, "stallwatch.model."):
        for name, kind in inspect.getmembers(importlib.import_module(found.name), inspect.isclass):
            if issubclass(kind, Enum):
                yield from (f"{name}: {word.value}" for word in kind if issubclass(kind, str))
            elif kind.__module__ == found.name:
                for field, hint in typing.get_type_hints(kind).items():
                    if typing.get_origin(hint) is typing.Literal:
                        yield from (f"{name}.{field}: {word}" for word in typing.get_args(hint))


_MASTER = {"RANK": "1", "WORLD_SIZE": "8", "MASTER_ADDR": "Node-A", "MASTER_PORT": "29500"}
_SLURM = {"SLURM_JOB_ID": "77", "SLURM_STEP_ID": "2", "SLURM_RESTART_COUNT": "1", "SLURM_CLUSTER_NAME": "east"}
_LAUNCHES = {
    "plain": _MASTER,
    "loopback": {**_MASTER, "MASTER_ADDR": "127.0.0.1"},
    "torchrun": {**_MASTER, "TORCHELASTIC_RUN_ID": "run-1", "STALLWATCH_JOB": "größe", "POD_NAMESPACE": "claimed"},
    "torchrun under Slurm": {**_MASTER, **_SLURM, "TORCHELASTIC_RUN_ID": "run-1"},
    "srun": {**_SLURM, "SLURM_PROCID": "1", "SLURM_NTASKS": "8"},
}


def job_ids(root):
    """From a rank's variables, through hook and agent. Versions that differed here would split one job in two."""
    from stallwatch.agent import identity
    from stallwatch.hook.identity import from_environment
    from stallwatch.model.cluster import Workload

    process = SimpleNamespace(pid=os.getpid(), uid=1000, own_pid=os.getpid, network_namespace=lambda: "4026531840")
    for launch, environment in _LAUNCHES.items():
        with (
            mock.patch.dict(os.environ, {"POD_NAMESPACE": "default", **environment}, clear=True),
            mock.patch("psutil.Process.uids", return_value=SimpleNamespace(effective=1000)),
            mock.patch.object(identity, "boot_id", return_value="a-boot"),
        ):
            hello = from_environment()
            alone = identity.identify(hello, process, None)
            in_pod = identity.identify(hello, process, Workload("research", "train-0", "uid", "Job/train"))
        yield f"{launch}: the hook says {hello.master_host} and {hello.rendezvous}"
        yield f"{launch}: the id is {alone.job_id}, and in a pod {in_pod.job_id}"


def digests(root):
    """Versions that differed here would seem to disagree about what healthy ranks have issued."""
    from stallwatch.diagnosis.digests import digest
    from stallwatch.model.collectives import Call, Entry, Group, GroupState, Shape
    from stallwatch.model.evidence import Evidence, RankEvidence
    from stallwatch.model.ranks import Members

    operations = ("all_reduce", "broadcast", "reduce", "reduce_scatter", "all_gather", "gather", "scatter")
    for backend in ("gloo", "nccl"):
        group = Group("0", backend, Members.of([0, 1]))
        for operation in (*operations, "all_to_all", "sparse_all_reduce", "barrier", "coalesced"):
            # Positions 10 to 40: a block without its start, a whole one and one without its end.
            calls = {at: Call(operation, (Shape((at, 3)),), (Shape((at, 6)),), "float32") for at in range(10, 41)}
            entries = tuple(Entry(0, at, call, done=True) for at, call in calls.items())
            rank = RankEvidence(0, groups=(GroupState(group, 40),), entries=entries)
            sums = [(each.last_positions, each.checksums) for each in digest(Evidence(2, {0: rank}))]
            yield f"{backend} {operation}: {json.dumps(sums)}"


# Frozen file -> its sections.
COLLECTORS = {
    "surface": (
        commands,
        entry_points,
        settings,
        variables,
        helm_values,
        alerts,
        python_api,
        mcp_tools,
        lint_rules,
        analysis_keys,
    ),
    "vocabulary": (vocabulary,),
    "agreements": (job_ids, digests),
}
