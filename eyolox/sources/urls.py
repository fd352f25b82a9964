"""Validating the URLs of cameras and videos, and redacting their credentials."""

import re
from pathlib import Path
from urllib.parse import urlsplit

from eyolox.errors import EyoloxError, redact_credentials

SCHEMES = ("rtsp", "rtsps", "http", "https")


def is_url(text: str) -> bool:
    return bool(re.match(r"[a-z][a-z\d+.-]+://", text, re.IGNORECASE))


def redact_url(url: str) -> str:
    """A space in a password would end the URL, so spaces are quoted first."""
    return redact_credentials(re.sub(r"\s", "%20", url)) if ":" in url else url


def validate_url(url: str) -> str:
    """Return `url` with its scheme in lower case, as FFmpeg requires."""
    scheme, _, address = url.partition("://")
    if scheme.lower() not in SCHEMES:
        raise EyoloxError(f"{redact_url(url)} has an unsupported scheme. Use {', '.join(SCHEMES)}.")
    try:
        url_components = urlsplit(url)
        if url_components.hostname and url_components.port != 0:
            return f"{scheme.lower()}://{address}"
    except ValueError:  # its message may quote a part of the password
        pass
    raise EyoloxError(
        f"{redact_url(url)} has no valid host and port. In a password, write / as %2F, "
        "# as %23, ? as %3F, [ as %5B and ] as %5D."
    )


def make_output_name(url: str) -> Path:
    """Return the last path segment, or else the host, as a safe file name."""
    segment = redact_url(url).partition("?")[0].rstrip("/").rpartition("/")[2]
    return Path(re.sub(r"[^\w.-]+", "_", segment).strip("._")[-100:] or "stream")
