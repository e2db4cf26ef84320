"""Checks the names and values of the STALLWATCH variables, including those that only a job's hook reads."""

import difflib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from stallwatch.model.spelling import is_on, parse_switch
from stallwatch.model.text import counted
from stallwatch.service.doctor.result import CheckResult
from stallwatch.settings.load import PREFIX, SettingsError, known_variables, load_settings, similar_variable
from stallwatch.settings.schema import Settings
from stallwatch.wire.endpoints import ENABLE_VARIABLE

# The variables whose value is a switch, and the other words that each allows.
_SWITCHES = {ENABLE_VARIABLE: (), "STALLWATCH_WORKER_SERVER": ("auto",)}
# Kubernetes sets these for each Service whose name starts with ours.
_OF_A_SERVICE = re.compile(r".*_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_[A-Z]+(_\w+)?)")
_SAME_PREFIX, _WORTH_SUGGESTING = 0.85, 0.5  # similarities


def check_variables(
    config: Path | None, environment: Mapping[str, str], **flags: object
) -> tuple[list[CheckResult], Settings]:
    """The results, and the settings without the bad variables. Raises SettingsError for a bad file or flag."""
    ours = {name: value for name, value in sorted(environment.items()) if _is_meant_for_us(name, value)}
    known = {ENABLE_VARIABLE, *known_variables()}
    results = [_unknown(name) for name in ours if name not in known]
    results += _bad_switches(ours)
    usable = {name: value for name, value in ours.items() if name in known}
    while True:
        try:
            return results or [_summary(ours)], load_settings(config, usable, **flags)
        except SettingsError as error:
            if not (mistakes := {each.place: each for each in error.mistakes if each.place in usable}):
                raise
            for name, mistake in mistakes.items():
                del usable[name]
                fix = f"set {name}={mistake.suggestion}" if mistake.suggestion else f"correct {name}, or unset it"
                results.append(CheckResult("variables", False, f"{name}: {mistake.problem}", fix))


def _is_meant_for_us(name: str, value: str) -> bool:
    if _OF_A_SERVICE.fullmatch(name) or (name.endswith("_PORT") and "://" in value):
        return False
    return name.upper().startswith(ENABLE_VARIABLE) or _with_our_prefix(name) != ""


def _with_our_prefix(name: str) -> str:
    """The name with its start corrected, for one such as STALWATCH_JOB. Empty if it does not start like ours."""
    words = re.split("[_-]", name.upper())
    for length in (1, 2):
        if difflib.SequenceMatcher(None, "".join(words[:length]), ENABLE_VARIABLE).ratio() >= _SAME_PREFIX:
            return "_".join([ENABLE_VARIABLE, *words[length:]])
    return ""


def _unknown(name: str) -> CheckResult:
    rest = name[len(ENABLE_VARIABLE) :].lstrip("_-")
    corrected = PREFIX + rest if rest and name.upper().startswith(ENABLE_VARIABLE) else _with_our_prefix(name)
    near = corrected if corrected == ENABLE_VARIABLE else similar_variable(corrected, _WORTH_SUGGESTING)
    fix = f"unset it, or rename it; did you mean {near}?" if near else "unset it; docs/reference/settings.md lists all"
    return CheckResult("variables", False, f"{name} is set, but stallwatch has no such variable", fix)


def _bad_switches(variables: Mapping[str, str]) -> Iterator[CheckResult]:
    for name, other_words in _SWITCHES.items():
        if (word := variables.get(name, "").strip()) and word.lower() not in other_words:
            try:
                parse_switch(word)
            except ValueError as error:
                problem = ", or ".join([str(error), *other_words])
                fix = f"set {name}={other_words[0] if other_words else 1}, or unset it"
                yield CheckResult("variables", False, f"{name}: {problem}, not '{word[:60]}'", fix)


def _summary(variables: Mapping[str, str]) -> CheckResult:
    if is_on(variables.get(ENABLE_VARIABLE)):
        effect = f"{ENABLE_VARIABLE} is on"
    else:
        effect = f"{ENABLE_VARIABLE} is not on, so a job started here is watched only under `stallwatch run`"
    return CheckResult("variables", True, f"no mistake in {counted(len(variables), 'variable')}; {effect}")
