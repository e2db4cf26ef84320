"""The worker process that validates outputs against JSON Schemas.

It is a separate process because a bad schema or output can use unlimited time or memory.
"""

import json
import os
import resource
import signal
import sys
from contextlib import suppress
from dataclasses import asdict
from functools import lru_cache
from typing import Any

from jsonschema import Draft202012Validator, SchemaError, ValidationError
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable

from stallwatch.agent.health.syntax import EXCERPT_CHARS, json_path, syntax_fault
from stallwatch.model.checks import Outcome, Result

MAX_MEMORY_BYTES = 1 << 30


def validate(schema_text: str, output: str) -> Outcome:
    if fault := syntax_fault(output):
        return fault
    try:
        # An empty registry keeps the validator from fetching a remote $ref.
        validator = _dialect(schema_text)(json.loads(schema_text), registry=Registry())
        error = best_match(validator.iter_errors(json.loads(output)))
    except SchemaError as invalid:
        place = json_path(invalid.absolute_path)
        return Outcome(Result.PROBE_ERROR, detail=f"its schema is invalid at {place}: {invalid.message[:200]}")
    except Unresolvable as missing:
        detail = f"its schema refers to {missing.ref!r:.100}, which is not in it; a remote $ref is never fetched"
        return Outcome(Result.PROBE_ERROR, detail=detail)
    except MemoryError:
        return Outcome(Result.TOO_LARGE, detail="validation ran out of memory")
    except Exception as failure:  # such as a schema that refers to itself without end
        return Outcome(Result.PROBE_ERROR, detail=f"its schema cannot be applied ({type(failure).__name__})")
    return Outcome(Result.PASSED) if error is None else _violation(error)


@lru_cache(maxsize=64)
def _dialect(schema_text: str) -> Any:
    """Checks the schema and returns its validator class.

    It is cached, as the check costs more than most validations.
    """
    schema = json.loads(schema_text)
    dialect = validator_for(schema, default=Draft202012Validator)
    dialect.check_schema(schema)
    return dialect


def _violation(error: ValidationError) -> Outcome:
    path = list(error.absolute_path)
    rule: Any = error.validator_value
    instance: Any = error.instance
    excerpt = json.dumps(instance, ensure_ascii=False)[:EXCERPT_CHARS]
    if error.validator == "required" and isinstance(rule, list):
        path.append(next(key for key in rule if key not in instance))
        return Outcome(Result.SCHEMA, json_path(path), "a required property is missing", excerpt)
    if error.validator in ("additionalProperties", "unevaluatedProperties"):
        excerpt = error.message[: 2 * EXCERPT_CHARS]  # it names the properties
    detail = f'it breaks "{error.validator}": {json.dumps(rule):.100}' if error.validator else "no value is allowed"
    return Outcome(Result.SCHEMA, json_path(path), detail, excerpt)


def main() -> None:
    """Reads one request per line from standard input, and writes one outcome per line to standard output."""
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    os.nice(5)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])  # `stallwatch run` blocks every signal
    for line in sys.stdin.buffer:
        schema_text, output, cpu_s = json.loads(line)
        # The kernel ends the process when the time is up. It counts CPU time, so a busy node does not fail a check.
        signal.setitimer(signal.ITIMER_PROF, cpu_s)
        outcome = validate(schema_text, output)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(asdict(outcome)), flush=True)
