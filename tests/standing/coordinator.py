"""A real gateway and real aggregators on loopback, in a thread. The test plays the operator."""

import asyncio
import threading
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from safetensors.numpy import load_file

from fedkeel.aggregator.server import Settings, serve
from fedkeel.consortium import names
from fedkeel.consortium.calls import ControlClient
from fedkeel.consortium.messages import Card, DeskKeys, Directory, Enrolment, Entry, Mail
from fedkeel.consortium.offers import Offers, offer_of
from fedkeel.consortium.signing import Signed
from fedkeel.gateway.server import Gateway
from fedkeel.pki.authority import Authority
from fedkeel.pki.credentials import OBSERVER_NAME
from fedkeel.pki.invites import Invite
from fedkeel.pki.keys import new_key, public_part
from fedkeel.transport.channels import CallFailed
from tests.builders import wait_until
from tests.faults.rig import free_port
from tests.standing.offering import certify, resolved


@dataclass
class Run:
    offered: object
    """The Federation that the members are shown."""
    authority: Authority
    port: int = field(default_factory=free_port)
    stack: AsyncExitStack = field(default_factory=AsyncExitStack)


class Coordinator:
    def __init__(self, folder):
        self.folder = folder
        self.address = f"127.0.0.1:{free_port()}"
        self.signing_key = new_key()
        self.keys = {}
        self.runs = {}
        self.attendance = None
        self.looked_up = []
        self.control_address = f"127.0.0.1:{free_port()}"
        self.control_authority = Authority.create(datetime.now(UTC))
        self._invite_keys = {}
        self._desks = []
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.use_authority(Authority.create(datetime.now(UTC)))
        self._tasks = self.call(self._start())
        wait_until(lambda: self.attendance and self.attendance.directory_digest)

    def call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def close(self):
        self.call(self._stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def use_authority(self, authority):
        self.authority = authority
        name = names.server_name(names.desk_label(authority.certificate), self.address)
        keys = authority.issue_server([name], datetime.now(UTC))
        self._desks.append(DeskKeys(authority=keys.authority, certificate=keys.certificate, key=keys.key))

    def drop_earlier_authorities(self):
        del self._desks[:-1]
        self.publish()

    def invite(self, member, generation=1, hours=1):
        plain = Invite.issue(
            self.authority, self.address, member, generation, datetime.now(UTC), timedelta(hours=hours)
        )
        self._invite_keys.setdefault(member, []).append(plain.identity.public_key.hex())
        self.publish()
        return Invite(self.address, plain.token, public_part(self.signing_key).hex())

    def revoke(self, member):
        self.keys.pop(member, None)
        self._invite_keys[member] = []
        self.publish()

    def start(self, name, really=None, **options):
        """Offer a run, and start its aggregator. That may have other settings, which are in `really`."""
        run_id = names.run_id(name)
        host = names.server_name(names.run_label(run_id), self.address)
        options["aggregator"] = {"externalAddress": f"{host}:443"}
        if name in self.runs:
            self.call(self.runs[name].stack.aclose())
            self.runs[name].offered = resolved(name, **options)
        else:
            self.runs[name] = Run(resolved(name, **options), Authority.create(datetime.now(UTC)))
        self.call(self._serve(self.runs[name], resolved(name, **options | (really or {}))))
        self.publish()

    def withdraw(self, name):
        self.call(self.runs.pop(name).stack.aclose())
        self.publish()

    def publish(self):
        self.call(self._publish())

    def decision(self, member, federation):
        presence = self.attendance.members.get(member)
        return presence and presence.standing.decisions.get(federation)

    def wait_for(self, member, federation, verdict):
        def found():
            decision = self.decision(member, federation)
            return decision and decision.verdict == verdict and decision

        return wait_until(found)

    def model(self, name):
        return load_file(self.folder / name / "last.safetensors")

    async def _serve(self, run, federation):
        folder = self.folder / federation.metadata.name
        folder.mkdir(parents=True, exist_ok=True)
        listen = f"127.0.0.1:{run.port}"
        settings = Settings(
            store=folder / "store", scratch=folder, export=folder, listen=listen, authority=run.authority
        )
        keys = run.authority.issue_server(["127.0.0.1"], datetime.now(UTC))
        await run.stack.enter_async_context(serve(federation, lambda: keys, settings))

    async def _start(self):
        now = datetime.now(UTC)
        keys = self.control_authority.issue_server(["127.0.0.1"], now)
        gateway = Gateway(lambda: keys, self._locate)
        self._control = ControlClient.open(
            self.control_address, self.control_authority.issue_client(OBSERVER_NAME, now)
        )
        serving = asyncio.create_task(gateway.serve(self.address, self.control_address))
        return [asyncio.create_task(self._operate()), serving]

    async def _stop(self):
        for run in self.runs.values():
            await run.stack.aclose()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._control.close()

    def _locate(self, run_id):
        self.looked_up.append(run_id)
        ports = {names.run_id(name): run.port for name, run in self.runs.items()}
        return "127.0.0.1", ports[run_id]

    async def _operate(self):
        while True:
            with suppress(CallFailed):
                self.attendance = await self._control.watch(self.attendance)
                for member, applicant in self.attendance.applicants.items():
                    self.keys[member] = applicant.enrolment.opened(Enrolment, applicant.invite_key).public_key
                if self.attendance.applicants or not self.attendance.directory_digest:
                    await self._publish()

    async def _publish(self):
        entries = {
            member: Entry(invite_keys=keys, public_key=self.keys.get(member), mail=self._mail(member))
            for member, keys in self._invite_keys.items()
        }
        runs = [names.run_id(name) for name in self.runs]
        await self._control.send(Directory(desks=self._desks, members=entries, runs=runs))

    def _mail(self, member):
        key = self.keys.get(member)
        if key is None:
            return None
        card = Card(
            consortium="hearts",
            member=member,
            authority=self.authority.certificate,
            certificate=certify(self.authority, member, key, days=300 + len(self._desks)),
        )
        offers = [
            offer_of(
                run.offered.spec,
                member,
                federation=name,
                run=names.run_id(name),
                is_active=True,
                authority=run.authority.certificate,
                certificate=certify(run.authority, member, key),
            )
            for name, run in self.runs.items()
            if member in [entry.name for entry in run.offered.spec.collaborators]
        ]
        offered = Offers(member=member, offers=offers)
        return Mail(card=Signed.of(card, self.signing_key), offers=Signed.of(offered, self.signing_key))
