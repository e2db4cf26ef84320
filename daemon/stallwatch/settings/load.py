"""Loads the settings from flags, variables and a YAML file.

It remembers where each value was set, so that an error can name the flag, the variable, or the file and line.
"""

import difflib
import os
import re
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from pydantic import BaseModel, ValidationError

from stallwatch.model.text import printable
from stallwatch.settings.schema import Settings
from stallwatch.settings.types import expand_home
from stallwatch.settings.variables import JOB_VARIABLES

PREFIX = "STALLWATCH_"
CONFIG_VARIABLE = "STALLWATCH_CONFIG"
MAX_FILE_BYTES = 256 << 10
MAX_DEPTH = 32
_OTHER_VARIABLES = (*(name for name in JOB_VARIABLES if name.startswith(PREFIX)), CONFIG_VARIABLE)
# An unknown variable is an error only if it is this similar to a known one. Kubernetes adds variables with our prefix,
# such as STALLWATCH_SERVICE_HOST, and those must be ignored.
_TYPO_SIMILARITY = 0.85
# Text that is copied from a web page or a chat often has these in place of spaces. YAML takes them for letters.
_ODD_SPACE = re.compile("[\u00a0\u2000-\u200a\u202f\u205f\u3000]")
_INDENTATION = re.compile(r"(?<=[\r\n])\s+")
_YAML_ONLY_NUMBER = re.compile(r"0[xb][0-9a-fA-F_]+|\d+(:\d+)+(\.\d*)?")
_SWITCH_WORDS = ("true", "false", "yes", "no", "on", "off")
_Key = tuple[str | int, ...]


class Mistake(NamedTuple):
    """One setting that is unknown or invalid."""

    place: str  # a flag, a variable, or a file and line
    problem: str
    suggestion: str = ""  # what was probably meant

    def __str__(self) -> str:
        return f"{printable(self.place)}: {self.problem}" + (self.suggestion and f"; did you mean {self.suggestion}?")


class SettingsError(Exception):
    """The settings cannot be used. The message has a line for each mistake."""

    def __init__(self, *mistakes: Mistake) -> None:
        super().__init__("\n".join(map(str, mistakes)))
        self.mistakes = mistakes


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
        raise SettingsError(*(_explain(each, places) for each in error.errors()[:10])) from None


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


def known_variables() -> list[str]:
    """Every variable with our prefix that a process or a job's hook reads."""
    return [*map(variable_name, keys()), *_OTHER_VARIABLES]


def similar_variable(variable: str, similarity: float = _TYPO_SIMILARITY) -> str:
    """The known variable whose name is most like this one after the prefix, or an empty string."""
    names = [name.removeprefix(PREFIX) for name in known_variables()]
    near = difflib.get_close_matches(variable.upper().removeprefix(PREFIX), names, 1, similarity)
    return PREFIX + near[0] if near else ""


def _from_environment(environment: Mapping[str, str]) -> Iterator[tuple[tuple[str, ...], str, str]]:
    """Yields the key, the value and the variable's name for each setting in the environment."""
    known = {variable_name(key): key for key in keys()}
    for variable, value in environment.items():
        if variable in known:
            if value.strip():
                yield known[variable], value.strip(), variable
        elif (
            variable.startswith(PREFIX)
            and variable not in _OTHER_VARIABLES
            and not value.startswith("tcp://")
            and (near := similar_variable(variable))
        ):
            raise SettingsError(Mistake(variable, "unknown setting", near))


def _refusal(place: object, problem: str) -> SettingsError:
    return SettingsError(Mistake(str(place), problem))


def _read_file(path: Path, places: dict[_Key, str]) -> dict[str, Any]:
    try:
        with expand_home(path).open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise _refusal(f"cannot read {path}", getattr(error, "strerror", None) or str(error)) from None
    if len(data) > MAX_FILE_BYTES:
        raise _refusal(path, f"larger than {MAX_FILE_BYTES >> 10} KB")
    try:
        text = yaml.reader.Reader(data).prefix(len(data)).rstrip("\0")  # the reader ends its text with a NUL
        loader = yaml.SafeLoader(_with_plain_spaces(path, text))
        root = loader.get_single_node()
        values = None if root is None else _convert(loader, root, Settings, (), path, places)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise _refusal(f"{path}:{line}", f"not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise _refusal(path, f"not valid YAML in UTF-8 or UTF-16: {printable(str(error).splitlines()[0])}") from None
    if not isinstance(values, dict | None):
        raise _refusal(f"{path}:1", "expected lines such as 'stall_after: 120'")
    return values or {}


def _with_plain_spaces(path: Path, text: str) -> str:
    """The text with a plain space for each no-break space or the like, except inside a value."""
    plain, parts, end = _ODD_SPACE.sub(" ", text), [], 0
    for event in _events_within_limits(path, plain):
        if isinstance(event, yaml.ScalarEvent) and event.start_mark and event.end_mark:
            value = text[event.start_mark.index : event.end_mark.index]
            parts += [plain[end : event.start_mark.index], _INDENTATION.sub(lambda x: _ODD_SPACE.sub(" ", x[0]), value)]
            end = event.end_mark.index
    return "".join(parts) + plain[end:]


def _events_within_limits(path: Path, text: str) -> Iterator[yaml.Event]:
    """Aliases can expand a small file to use all memory, and deep nesting overflows the parser's stack."""
    depth = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH or isinstance(event, yaml.AliasEvent):
            problem = f"nested more than {MAX_DEPTH} levels deep" if depth > MAX_DEPTH else "aliases are not supported"
            raise _refusal(f"{path}:{event.start_mark.line + 1 if event.start_mark else 1}", problem)
        yield event


def _value(loader: yaml.SafeLoader, node: yaml.Node, path: Path) -> Any:
    """A single value stays text, as in a variable. YAML would read `node: no` as false and `node: 010` as 8."""
    try:
        value = loader.construct_object(node, deep=True)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):  # each tag fails in its own way
        shown = repr(printable(node.value, 60)) if isinstance(node, yaml.ScalarNode) else "a value in here"
        problem = f"not valid YAML: {shown} is not of the type that its tag or its form says; write it in quotes"
        raise _refusal(f"{path}:{node.start_mark.line + 1}", problem) from None
    if value is None or not isinstance(node, yaml.ScalarNode) or _YAML_ONLY_NUMBER.fullmatch(node.value):
        return value
    return node.value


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
        return _value(loader, node, path)
    fields, values = _fields(model), {}
    for name_node, value_node in node.value:
        name, place = str(name_node.value).lower().replace("-", "_"), f"{path}:{name_node.start_mark.line + 1}"
        if name not in fields:
            problem = f"unknown setting '{printable(name, 60)}'"
            if near := difflib.get_close_matches(name, fields, 1):
                raise SettingsError(Mistake(place, problem, near[0]))
            raise _refusal(place, f"{problem}; the settings here are {', '.join(fields)}")
        if (*key, name) in places:
            raise _refusal(place, f"{name} is already set at {places[(*key, name)]}")
        places[(*key, name)] = place
        value = _convert(loader, value_node, section_model(fields[name]), (*key, name), path, places)
        if value is not None:
            values[name] = value
    return values


def _explain(error: Any, places: Mapping[_Key, str]) -> Mistake:
    """Rewrites a pydantic error in the user's terms."""
    key = tuple(error["loc"])
    within = (place for other, place in places.items() if other[: len(key)] == key)
    place = next((places[key[:end]] for end in range(len(key), 0, -1) if key[:end] in places), None) or next(
        within, "settings"
    )
    problem = error["msg"].removeprefix("Value error, ").replace("Input should", "should")
    choices = re.findall(r"'(\w+)'", str(error.get("ctx", {}).get("expected", "")))
    if error["type"] in ("bool_parsing", "bool_type"):
        problem, choices = "expected true or false (or yes, no, on, off, 1, 0)", list(_SWITCH_WORDS)
    value = error["input"]
    is_secret = any(word in str(key) for word in ("token", "webhook_url"))
    shown = "" if isinstance(value, (dict, list)) or is_secret else f", not '{printable(str(value), 60)}'"
    near = difflib.get_close_matches(str(value)[:60].lower(), choices, 1)
    return Mistake(place, f"{'.'.join(map(str, key))}: {problem}{shown}", "".join(near))
