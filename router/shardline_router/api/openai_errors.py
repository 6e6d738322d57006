"""Errors in a shape that OpenAI's clients and TGI's both read."""

from typing import Any

from shardline_router.errors import RouterError, TooLong


class UnknownModel(RouterError):
    status, error_type = 404, "validation"


def error_body(error: RouterError) -> dict[str, Any]:
    """OpenAI's clients read `error`. TGI's pick an exception by `error_type`, and only print it."""
    is_servers = error.status >= 500 or error.status == 424
    kind = {401: "authentication_error", 429: "rate_limit_error"}.get(error.status)
    details = {
        "message": str(error),
        "type": kind or ("server_error" if is_servers else "invalid_request_error"),
        "param": None,
        "code": "model_not_found" if isinstance(error, UnknownModel) else error.error_type,
        "http_status_code": error.status,
    }
    if isinstance(error, TooLong):  # LiteLLM looks for the first words, and LangChain the second
        known = f"This model's maximum context length is {error.limit} tokens"
        details["message"] = f"{error} {known}, and the request exceeds the context window."
        details["code"] = "context_length_exceeded"
    return {"error": details, "error_type": error.error_type}
