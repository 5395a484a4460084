"""Errors for the client, each with its HTTP status."""


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code


class ContextError(ApiError):
    def __init__(self, tokens: int, context: int, exact: bool = True) -> None:
        message = (
            f"the prompt has {'' if exact else 'at least '}{tokens} tokens, but the context holds "
            f"{context}, with the answer; shorten the prompt or raise --context"
        )
        super().__init__(400, message, code="context_length_exceeded")
        self.tokens, self.context = tokens, context


def unsupported(param: str, what: str | None = None) -> ApiError:
    message = f"{what or param} is not supported"
    return ApiError(400, message, param=param, code="unsupported_parameter")
