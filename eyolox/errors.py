"""Exceptions for errors that a user can correct."""

import re

# A word with a scheme, with `user:password@`, or with a query: a URL may be given as a path.
_URL = re.compile(
    r"\b([a-z][a-z\d]+:/+)(\S+)|(?<![^\s'=])()((?:[\w.%-]*:[^\s/\\]+@|[^\s?]+\?\w+=)\S*)", re.I
)
# Up to the last @, since passwords are often typed with an unescaped @, / or # in them.
_LOGIN = re.compile(r"^(?:[^/]*:.*|[^/]*)@")
_ADDRESS_WITH_QUERY = re.compile(r"(?:[^/]*@)?[^/:@]+(?::\d+)?/[^?]*\?\w+=")
# Any value may be a secret, except a channel number. So may a parameter without a value.
_VALUE = re.compile(r"(?:(?<==)|(?<=[?&])(?![^&]*=[^&=]))(?!\*\*\*|\d\d?(?:&|$))[^&]+")


def redact_credentials(text: str) -> str:
    """Replace the login and the parameter values of each URL in `text` with `***`."""

    def redact_url(match: re.Match[str]) -> str:
        scheme, address = match[1] or "", match[2] or match[4]
        login = _LOGIN.match(address)
        if login and _ADDRESS_WITH_QUERY.match(login[0]):  # that @ may belong to a value
            return f"{scheme}***"
        return scheme + _VALUE.sub("***", _LOGIN.sub("***@", address))

    return _URL.sub(redact_url, text)


class EyoloxError(Exception):
    """An error in the input or the environment. Its message names the value and the remedy.

    Commands print the message without a traceback and exit with status 1.
    """

    def format_message(self) -> str:
        return super().__str__()

    def __str__(self) -> str:
        return redact_credentials(self.format_message())


class OptionError(EyoloxError):
    """An option or an override is invalid, or conflicts with another."""


class CheckpointError(EyoloxError):
    """A checkpoint or an export is missing or damaged, or does not match the model."""


class ExportError(EyoloxError):
    """A network has layers that `torch.export` cannot capture, or that ONNX cannot express."""
