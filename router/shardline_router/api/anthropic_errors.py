"""Errors as Anthropic's clients read them."""

from typing import Any

from shardline_router.errors import RouterError, TooLong, Unsupported

ROUTE = "/v1/messages"
KINDS = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def status_of(error: RouterError) -> int:
    return {422: 400, 424: 500}.get(error.status, error.status)


def error_body(error: RouterError) -> dict[str, Any]:
    status, message = status_of(error), str(error)
    if isinstance(error, TooLong):  # in the words that its agents look for
        message = f"prompt is too long: {error.length} tokens > {error.limit} maximum. {message}"
    kind = KINDS.get(status, "api_error" if status >= 500 else KINDS[400])
    own: dict[str, Any] = {"type": kind, "message": message}
    if isinstance(error, Unsupported) and error.field == "thread":
        # On this, Anthropic's library goes on by sending its whole history each time.
        own["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": own}
