"""The requests and replies of an OpenAI-compatible chat completions route."""

import json
from typing import Any

from stallwatch.agent.health.syntax import EXCERPT_CHARS
from stallwatch.model.checks import Outcome, Result
from stallwatch.settings.checks import Chat


def request(chat: Chat, schema: str) -> dict[str, Any]:
    body: dict[str, Any] = {"model": chat.model, "messages": [{"role": "user", "content": chat.prompt}]}
    if chat.max_completion_tokens:
        body["max_completion_tokens"] = chat.max_completion_tokens
    else:
        body["max_tokens"] = chat.max_tokens
    if chat.structured_output:
        # Not `strict`, with which OpenAI refuses any schema that has an optional property.
        body["response_format"] = {
            "type": "json_schema",
            "json_schema": {"name": "probe", "schema": json.loads(schema)},
        }
    return body


def output_of(reply: str) -> str | Outcome:
    """The text to validate, or why there is none. Of a tool call, that is the first call's arguments."""
    try:
        choice = json.loads(reply)["choices"][0]
        message, ending = choice["message"], choice.get("finish_reason")
        content, refusal, calls = (message.get(name) for name in ("content", "refusal", "tool_calls"))
        output = calls[0]["function"]["arguments"] if calls else content
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return _no_content(reply)
    if refusal or ending == "content_filter":
        return Outcome(Result.PROBE_ERROR, "", "the model refused to answer", str(refusal or "")[:EXCERPT_CHARS])
    if calls and isinstance(output, dict):  # some servers do not encode the arguments
        output = json.dumps(output)
    if ending == "length" and not _is_json(output):
        has_reasoned = message.get("reasoning_content") or message.get("reasoning")
        when = "while the model was still reasoning" if has_reasoned and not output else "before its end"
        detail = f"the answer reached its limit of tokens {when}; raise max_tokens or max_completion_tokens"
        return Outcome(Result.TRUNCATED, "", detail, str(output or "")[-EXCERPT_CHARS:])
    return output if isinstance(output, str) else _no_content(reply)


def _is_json(output: Any) -> bool:
    """An answer may be whole although it has used its last token, for example on white space."""
    try:
        json.loads(output)
    except (ValueError, TypeError, RecursionError):
        return False
    return True


def _no_content(reply: str) -> Outcome:
    return Outcome(Result.PROBE_ERROR, "", "the answer has no choices[0].message.content", reply[:EXCERPT_CHARS])
