"""Sets up logging: lines of text, or with FEDKEEL_LOG_FORMAT=json one JSON object per line.

The format is an environment variable rather than a flag, so that child processes inherit it.
"""

import json
import logging
import os
from datetime import UTC, datetime
from pathlib import Path

FORMAT_VARIABLE = "FEDKEEL_LOG_FORMAT"
FEDERATION_VARIABLE = "FEDKEEL_FEDERATION"
PRINTED_VARIABLE = "FEDKEEL_PRINTED_FOLDER"
"""Under `--logs`, the folder in which each site has a file for what its learner prints."""
_FIELDS = ("namespace", "consortium", "federation", "site", "round")

context: dict[str, object] = {}
"""Fields that every JSON line of this process carries, unless the line's own `extra` overrides them."""


class _JsonFormatter(logging.Formatter):
    """Formats a log record as one JSON object, and leaves out the fields that have no value."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **{name: getattr(record, name, context.get(name)) for name in _FIELDS},
            "traceback": self.formatException(record.exc_info) if record.exc_info else None,
        }
        return json.dumps({name: value for name, value in line.items() if value is not None}, default=str)


def printed_file(folder: Path, site: str) -> Path:
    return folder / f"printed-{site}.log"


def configure(text_format: str = "%(asctime)s %(levelname)s %(message)s") -> None:
    handler = logging.StreamHandler()
    is_json = os.environ.get(FORMAT_VARIABLE) == "json"
    handler.setFormatter(_JsonFormatter() if is_json else logging.Formatter(text_format))
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    context.setdefault("federation", os.environ.get(FEDERATION_VARIABLE))
