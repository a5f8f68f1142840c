"""The certificates of a local run's processes, which read them again as they are replaced."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from fedkeel.pki.authority import Authority, is_due
from fedkeel.pki.credentials import OBSERVER_NAME, Credentials


class Certificates:
    def __init__(self, authority: Authority, folder: Path, host: str, sites: Sequence[str]) -> None:
        self._authority = authority
        self._folder = folder
        self._host = host
        self._sites = sites
        self.aggregator_folder = folder / "aggregator"

    def site_folder(self, site: str) -> Path:
        return self._folder / "sites" / site

    def observer(self) -> Credentials:
        return self._authority.issue_client(OBSERVER_NAME, datetime.now(UTC))

    def issue_if_due(self, now: datetime) -> None:
        """The aggregator's comes last, so after a failure all are tried again."""
        last = self.aggregator_folder / "tls.crt"
        if not last.exists() or is_due(last.read_bytes(), now):
            for site in self._sites:
                self._authority.issue_client(site, now).write(self.site_folder(site))
            self._authority.issue_server([self._host], now).write(self.aggregator_folder)
