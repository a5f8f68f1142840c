"""How columns are matched by name, and the error for a table that cannot be used."""

import unicodedata


class BadTable(ValueError):
    """A site's table cannot be used. The message names the cause and the fix, and quotes no cell."""


def column_key(name: str) -> str:
    """Return the form in which names are compared. Letter case and surrounding spaces make no difference."""
    return unicodedata.normalize("NFC", name).strip().casefold()
