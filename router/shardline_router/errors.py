"""Why a request is refused or fails, in TGI's kinds: its clients choose an exception by them."""

MAX_MESSAGE_CHARACTERS = 2000


class CannotStart(Exception):
    """The router cannot serve with its settings. The message names the cause and the remedy."""


class RouterError(Exception):
    status = 500
    error_type = "internal"
    prefix = ""

    def __str__(self) -> str:
        """A library's message can quote a whole field, and then say where it is."""
        message, half = super().__str__(), MAX_MESSAGE_CHARACTERS // 2
        if len(message) > MAX_MESSAGE_CHARACTERS:
            message = f"{message[:half]}...{message[-half:]}"
        return self.prefix + message


class BadBody(RouterError):
    status, error_type = 400, "bad_request"


class Unauthorized(RouterError):
    status, error_type = 401, "unauthorized"


class BodyTooSlow(RouterError):
    status, error_type = 408, "request_timeout"


class BodyTooLarge(RouterError):
    status, error_type = 413, "payload_too_large"


class Invalid(RouterError):
    status, error_type, prefix = 422, "validation", "Input validation error: "


class Unsupported(Invalid):
    def __init__(self, field: str) -> None:
        super().__init__(f"`{field}` is not supported. Leave it out.")
        self.field = field


class TooLong(Invalid):
    """Agents shorten their history on this, once their library has recognised the words."""

    def __init__(self, cause: str, length: int, limit: int) -> None:
        super().__init__(cause)
        self.length, self.limit = length, limit


class TemplateFailed(RouterError):
    status, error_type, prefix = 422, "template_error", "Template error: "


class ToolError(RouterError):
    status, error_type, prefix = 422, "tool_error", "Tool error: "


class SuffixNotSupported(RouterError):
    status, error_type = 422, "suffix not supported"


class TooManyPrompts(RouterError):
    status, error_type = 422, "batch size exceeded"


class GenerationFailed(RouterError):
    status, error_type, prefix = 424, "generation", "Request failed during generation: "


class Overloaded(RouterError):
    status, error_type, prefix = 429, "overloaded", "Model is overloaded: "


class Incomplete(RouterError):
    """Stands for a fault of our own, whose details belong in the log and not in a reply."""

    status, error_type = 500, "incomplete_generation"
    prefix = "Incomplete generation: the server met an unexpected error. Its log has the cause."


class IncompleteStream(Incomplete):
    error_type = "incomplete_generation_stream"


class Unavailable(RouterError):
    status, error_type, prefix = 503, "healthcheck", "unhealthy: "


class Outdated(GenerationFailed):
    """No shard has the request's versions any longer. It has no output, so it can begin anew."""


class NotFound(RouterError):
    status, error_type = 404, "not_found"


class UpdateRefused(RouterError):
    status, error_type = 400, "update_refused"
