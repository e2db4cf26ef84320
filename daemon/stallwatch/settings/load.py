"""Loads the settings from flags, variables and a YAML file.

It remembers where each value was set, so that an error can name the flag, the variable, or the file and line.
"""

import difflib
import os
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from stallwatch.model.text import printable
from stallwatch.settings.schema import Settings
from stallwatch.settings.variables import JOB_VARIABLES

PREFIX = "STALLWATCH_"
CONFIG_VARIABLE = "STALLWATCH_CONFIG"
MAX_FILE_BYTES = 256 << 10
MAX_DEPTH = 32
_OTHER_VARIABLES = (*(name for name in JOB_VARIABLES if name.startswith(PREFIX)), CONFIG_VARIABLE)
# An unknown variable is an error only if it is this similar to a known one. Kubernetes adds variables with our prefix,
# such as STALLWATCH_SERVICE_HOST, and those must be ignored.
_TYPO_SIMILARITY = 0.85
_Key = tuple[str | int, ...]


class SettingsError(Exception):
    """A setting is unknown or invalid. The message says where it was set."""


def load_settings(config: Path | None = None, environment: Mapping[str, str] = os.environ, **flags: object) -> Settings:
    """Returns the merged settings: flags override variables, which override the file.

    A flag that is None was not given. Raises SettingsError.
    """
    values: dict[str, Any] = {}
    places: dict[_Key, str] = {}
    config = config or (Path(environment[CONFIG_VARIABLE]) if environment.get(CONFIG_VARIABLE) else None)
    if config:
        values = _read_file(config, places)
    given = [
        *_from_environment(environment),
        *(((name,), x, f"--{name.replace('_', '-')}") for name, x in flags.items() if x is not None),
    ]
    for key, value, place in given:
        section = values
        for name in key[:-1]:
            if not isinstance(section.get(name), dict):
                section[name] = {}
            section = section[name]
        section[key[-1]], places[key] = value, place
    try:
        return Settings(**values)
    except ValidationError as error:
        raise SettingsError("\n".join(_explain(each, places) for each in error.errors()[:10])) from None


def section_model(annotation: Any) -> type[BaseModel] | None:
    """The model class inside a field's type, such as Endpoint in `tuple[Endpoint, ...]`, or None if there is none."""
    if isinstance(annotation, type) and not typing.get_args(annotation):
        return annotation if issubclass(annotation, BaseModel) else None
    return next(filter(None, map(section_model, typing.get_args(annotation))), None)


def _fields(model: type[BaseModel]) -> dict[str, Any]:
    return {field.alias or name: field.annotation for name, field in model.model_fields.items()}


def keys(model: type[BaseModel] = Settings) -> Iterator[tuple[str, ...]]:
    """The path of every setting that a variable can set. Settings inside a list have no variable."""
    for name, annotation in _fields(model).items():
        section = section_model(annotation)
        if section is None:
            yield (name,)
        elif section is annotation:
            yield from ((name, *rest) for rest in keys(section))


def variable_name(key: tuple[str, ...]) -> str:
    """The environment variable for a setting: STALLWATCH_GPU_INTERVAL for ("gpu", "interval")."""
    return PREFIX + "_".join(key).upper()


def _from_environment(environment: Mapping[str, str]) -> Iterator[tuple[tuple[str, ...], str, str]]:
    """Yields the key, the value and the variable's name for each setting in the environment."""
    known = {variable_name(key): key for key in keys()}
    names = [name.removeprefix(PREFIX) for name in (*known, *_OTHER_VARIABLES)]
    for variable, value in environment.items():
        if variable in known:
            if value.strip():
                yield known[variable], value.strip(), variable
        elif variable.startswith(PREFIX) and variable not in _OTHER_VARIABLES and not value.startswith("tcp://"):
            for near in difflib.get_close_matches(variable.removeprefix(PREFIX).upper(), names, 1, _TYPO_SIMILARITY):
                raise SettingsError(f"{printable(variable)}: unknown setting; did you mean {PREFIX}{near}?")


def _read_file(path: Path, places: dict[_Key, str]) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise SettingsError(f"{path}: larger than {MAX_FILE_BYTES >> 10} KB")
        _refuse_aliases_and_deep_nesting(path, data)
        loader = yaml.SafeLoader(data)
        root = loader.get_single_node()
        values = None if root is None else _convert(loader, root, Settings, (), path, places)
    except OSError as error:
        raise SettingsError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise SettingsError(f"{path}:{line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise SettingsError(
            f"{path}: not valid YAML in UTF-8 or UTF-16: {printable(str(error).splitlines()[0])}"
        ) from None
    if not isinstance(values, dict | None):
        raise SettingsError(f"{path}:1: expected lines such as 'stall_after: 120'")
    return values or {}


def _refuse_aliases_and_deep_nesting(path: Path, data: bytes) -> None:
    """Aliases can expand a small file to use all memory, and deep nesting overflows the parser's stack."""
    depth = 0
    for event in yaml.parse(data, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH or isinstance(event, yaml.AliasEvent):
            problem = f"nested more than {MAX_DEPTH} levels deep" if depth > MAX_DEPTH else "aliases are not supported"
            raise SettingsError(f"{path}:{event.start_mark.line + 1 if event.start_mark else 1}: {problem}")


def _convert(
    loader: yaml.SafeLoader,
    node: yaml.Node,
    model: type[BaseModel] | None,
    key: _Key,
    path: Path,
    places: dict[_Key, str],
) -> Any:
    """Turns a YAML node into plain values, checks its keys against `model`, and records each key's line in `places`."""
    if model and isinstance(node, yaml.SequenceNode):
        return [_convert(loader, item, model, (*key, index), path, places) for index, item in enumerate(node.value)]
    if model is None or not isinstance(node, yaml.MappingNode):
        return loader.construct_object(node, deep=True)
    fields, values = _fields(model), {}
    for name_node, value_node in node.value:
        name, place = str(name_node.value).lower().replace("-", "_"), f"{path}:{name_node.start_mark.line + 1}"
        if name not in fields:
            near = difflib.get_close_matches(name, fields, 1)
            hint = f"did you mean {near[0]}?" if near else f"the settings here are {', '.join(fields)}"
            raise SettingsError(f"{place}: unknown setting {printable(name, 60)!r}; {hint}")
        if (*key, name) in places:
            raise SettingsError(f"{place}: {name} is already set at {places[(*key, name)]}")
        places[(*key, name)] = place
        value = _convert(loader, value_node, section_model(fields[name]), (*key, name), path, places)
        if value is not None:
            values[name] = value
    return values


def _explain(error: Any, places: Mapping[_Key, str]) -> str:
    """Rewrites a pydantic error as one line: the place, the setting, the problem and perhaps a suggestion."""
    key = tuple(error["loc"])
    within = (place for other, place in places.items() if other[: len(key)] == key)
    place = next((places[key[:end]] for end in range(len(key), 0, -1) if key[:end] in places), None) or next(
        within, "settings"
    )
    problem = error["msg"].removeprefix("Value error, ").replace("Input should", "should")
    value = error["input"]
    is_secret = any(word in str(key) for word in ("token", "webhook"))
    shown = "" if isinstance(value, (dict, list)) or is_secret else f", not {printable(str(value), 60)!r}"
    choices = str(error.get("ctx", {}).get("expected", "")).replace(" or ", ", ").replace("'", "").split(", ")
    near = difflib.get_close_matches(str(value), choices, 1)
    return (
        f"{place}: {'.'.join(map(str, key))}: "
        f"{problem}{shown}{f'; did you mean {near[0]}?' if near and near[0] else ''}"
    )
