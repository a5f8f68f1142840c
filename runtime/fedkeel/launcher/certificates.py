"""Issues the certificates of a local run's processes."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from fedkeel.pki.authority import Authority, is_due
from fedkeel.pki.credentials import OBSERVER_NAME, Credentials


class Certificates:
    """Keeps a folder of credentials for each process, which rereads them when they are replaced."""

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
        """Issue every process's certificate if the aggregator's is missing or due for renewal.

        The aggregator's is written last, so after a failure the next call issues all of them again.
        """
        certificate = self.aggregator_folder / "tls.crt"
        if certificate.exists() and not is_due(certificate.read_bytes(), now):
            return
        for site in self._sites:
            self._authority.issue_client(site, now).write(self.site_folder(site))
        self._authority.issue_server([self._host], now).write(self.aggregator_folder)
