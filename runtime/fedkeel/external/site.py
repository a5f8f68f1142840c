"""Runs an external site for `fedkeel join`, or with `--check` tests its connection."""

import asyncio
import json
import logging
from dataclasses import dataclass, replace
from pathlib import Path

import click

from fedkeel.collaborator import privacy_terms
from fedkeel.collaborator.policy import ExternalSitePolicy, agreed_settings, settings_digest
from fedkeel.collaborator.process.host import LearnerHost
from fedkeel.collaborator.process.ipc import LearnerSource
from fedkeel.collaborator.session import GaveUp, run_session
from fedkeel.external.membership import Keyring, Membership
from fedkeel.external.preflight import Blocked, Route, explain, walk
from fedkeel.external.signing_key import BadSigningKey, SigningKey
from fedkeel.pki.credentials import Credentials
from fedkeel.process import Exit
from fedkeel.spec.site_file import SiteFile
from fedkeel.status.history import GLOBAL_BEST, GLOBAL_LAST
from fedkeel.status.result_files import BEST, LAST
from fedkeel.transport.channels import CallFailed, Incompatible, Rejected
from fedkeel.transport.proxies import Proxy
from fedkeel.transport.renewal import Renewer

log = logging.getLogger(__name__)

_FAILED = 1
_RETRY_SECONDS = 0.5
_LONGEST_RETRY_SECONDS = 15


@dataclass(frozen=True)
class ExternalSite:
    """A site outside the federation's cluster. `check` and `work` return the command's exit code."""

    file: SiteFile
    code: Path
    state_dir: Path
    membership: Membership
    proxy: Proxy | None
    signing_key: SigningKey

    async def check(self) -> int:
        """Try each step of joining, and print how it went. This spends no invite.

        The only file that it may write is the site's signing key, whose fingerprint it shows.
        """
        membership = self.membership
        credentials_step = "certificate" if membership.is_enrolled else "token"
        try:
            for step, finding in walk(self._route):
                click.echo(f"ok      {step}: {finding}")
            welcome = await self._renewer(membership.credentials).check()
        except Blocked as error:
            click.echo(f"FAILED  {error.step}: {error}")
            return _FAILED
        except Incompatible as error:
            click.echo(f"FAILED  version: {error}")
            return _FAILED
        except (CallFailed, Rejected) as error:
            click.echo(f"FAILED  {credentials_step}: {error}")
            return _FAILED
        click.echo(f"ok      {credentials_step}: good for the site {self.file.name}")
        click.echo("ok      version: both sides speak the same protocol")
        refusal_reason = ExternalSitePolicy(self.file, self.state_dir).refusal_reason(welcome)
        if refusal_reason:
            click.echo(f"FAILED  settings: {refusal_reason}")
        else:
            click.echo("ok      settings: site.yaml allows them")
            for line in privacy_terms.summary(self.file.privacy, welcome.settings):
                click.echo(f"        {line}")
        click.echo(f"\nThe federation's settings are:\n{json.dumps(agreed_settings(welcome), indent=2)}")
        click.echo(f"To accept no others, put this in site.yaml:\nsettingsDigest: {settings_digest(welcome)}")
        is_masked = welcome.settings.secure_aggregation or self.file.secure_aggregation
        if is_masked and not self._show_fingerprint():
            return _FAILED
        return _FAILED if refusal_reason else Exit.DONE

    def _show_fingerprint(self) -> bool:
        """Print the line by which peers pin this site, and return whether its key can be used."""
        key = self.signing_key
        try:
            intro = "This site's signing key is" if key.path.exists() else "Made a new signing key,"
            line = f"{self.file.name}: {key.fingerprint()}"
            click.echo(f"\n{intro} {key.path}. Keep it: it serves for every run.")
            click.echo("Give the other sites this line for their secureAggregation.peers, but not by way of")
            click.echo(f"whoever runs the aggregator:\n{line}")
            key.pem_if_needed()
        except BadSigningKey as error:
            click.echo(f"FAILED  signing key: {error}")
            return False
        return True

    async def work(self) -> int:
        """Take part in the run until it ends. Success means that the site has saved both final models."""
        address = self.membership.address
        site = self.file.name
        source = LearnerSource(
            site=site,
            entrypoint=self.file.entrypoint or "",
            command=tuple(self.file.command or ()),
            code=self.code,
            state_dir=self.state_dir,
            cache_dir=self.state_dir / "cache",
        )
        host = LearnerHost([site], ends_orphans=True)
        policy = ExternalSitePolicy(self.file, self.state_dir, self.signing_key.path)
        if (self.state_dir / LAST).exists():
            log.info("This site has seen the run end before. There is work only if it has been continued")
        try:
            credentials = await self._authenticate()
            renewer = replace(self._renewer(credentials), save_certificate=self._save_if_possible)
            stop = await run_session(renewer, host, source, policy)
        except Blocked as error:
            log.error("Cannot reach the aggregator. %s: %s", error.step, error)
            return _FAILED
        except (Rejected, Incompatible) as error:
            log.error("The aggregator at %s turned this site away: %s", address, error)
            return _FAILED
        except GaveUp as error:
            seconds = self.file.give_up_after_seconds
            advice = "The same command goes on; --check may say more"
            log.error(
                "Giving up after %g s without the aggregator at %s (%s). %s", seconds, address, error, advice
            )
            return Exit.RETRY
        finally:
            await host.close()
        if stop.failed:
            masking = self.file.secure_aggregation
            if masking and masking.peers:
                log.error(
                    "Ask the coordinator why. If no cohort was accepted, compare secureAggregation in "
                    "site.yaml with the peers', correct it, and join again with the same state folder"
                )
            return _FAILED
        if stop.without_models:
            return Exit.DONE
        for owner, name in ((GLOBAL_LAST, LAST), (GLOBAL_BEST, BEST)):
            if owner in policy.saved_models:
                log.info("Saved %s", self.state_dir / name)
            else:
                log.error(
                    "This site was away, refused or failed when %s was handed out; ask for a copy", name
                )
        return Exit.DONE if policy.saved_models >= {GLOBAL_LAST, GLOBAL_BEST} else _FAILED

    async def _authenticate(self) -> Credentials:
        """Wait for the aggregator, enrol if need be, and return an accepted renewal certificate."""
        membership = self.membership
        keyring = Keyring(self.state_dir)
        pause = _RETRY_SECONDS
        reason = "no answer"
        renewer = self._renewer(membership.credentials)
        try:
            async with asyncio.timeout(self.file.give_up_after_seconds):
                while True:
                    try:
                        if membership.is_enrolled:
                            await renewer.check()
                        else:
                            credentials = await renewer.enrol(keyring.key_for(membership.identity))
                            membership = replace(membership, credentials=credentials)
                        keyring.keep(membership)
                        return membership.credentials
                    except CallFailed as error:
                        reason = await asyncio.to_thread(explain, self._route, error)
                    log.warning("Waiting for the aggregator. %s", reason)
                    await asyncio.sleep(pause)
                    pause = min(2 * pause, _LONGEST_RETRY_SECONDS)
        except TimeoutError:
            raise GaveUp(reason) from None

    @property
    def _route(self) -> Route:
        return Route(self.membership.address, self.proxy, self.membership.credentials.authority)

    def _renewer(self, credentials: Credentials) -> Renewer:
        return Renewer(self.membership.address, self.file.name, credentials, self.proxy)

    def _save_if_possible(self, credentials: Credentials) -> None:
        try:
            Keyring(self.state_dir).keep(replace(self.membership, credentials=credentials))
        except OSError as error:
            log.warning("Cannot save the new renewal certificate, so the one before stays: %s", error)
