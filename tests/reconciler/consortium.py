"""The Consortium `hospitals` in a World, with a real gateway on loopback and members that call it."""

import asyncio
import time
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

from fedkeel.consortium.calls import DeskClient
from fedkeel.consortium.messages import Call, Card, Decision, Enrolment, Standing
from fedkeel.consortium.offers import Offers
from fedkeel.consortium.signing import Signed
from fedkeel.gateway.server import Gateway
from fedkeel.pki.credentials import Credentials
from fedkeel.pki.invites import PREFIX, Invite
from fedkeel.pki.keys import new_key, public_part
from fedkeel_operator.controller.consortia.reconcile import ConsortiumReconciler, Surroundings
from fedkeel_operator.manifests.defaults import Defaults
from tests.faults.rig import free_port
from tests.reconciler.world import IMAGES
from tests.spec.cases import of_consortium

NAME = "hospitals"
KIND = {"apiVersion": "fedkeel.io/v1alpha1", "kind": "Consortium"}


class Member:
    """A site that has enrolled, and says what the test has it say."""

    def __init__(self, host, invite, key, card):
        self._host = host
        self._key = key
        self._invite = invite
        self._decisions = {}
        self.card = card.opened(Card, invite.consortium_key)

    def call(self):
        """Return the offers, by Federation and in their order."""
        credentials = Credentials(self.card.authority.encode(), self.card.certificate.encode(), self._key)
        call = Call(standing=Standing(version="9.9", decisions=self._decisions))
        mail = self._host.world.run(at_the_desk(self._invite.address, credentials, "fetch_mail", call))
        self.card = mail.card.opened(Card, self._invite.consortium_key)
        offers = mail.offers.opened(Offers, self._invite.consortium_key).offers
        return {offer.federation: offer for offer in offers}

    def decide(self, verdict, federation="test", **rest):
        offer = self._host.until(lambda: self.call().get(federation))
        self._decisions[federation] = Decision(offer=offer.digest, verdict=verdict, **rest)
        self.call()


async def at_the_desk(address, credentials, method, request):
    client = DeskClient.open(address, credentials, None)
    try:
        return await getattr(client, method)(request)
    finally:
        await client.close()


class Host:
    """Plays the coordinator: it makes the operator's passes, and runs the gateway."""

    def __init__(self, world):
        self.world = world
        self.address = f"127.0.0.1:{free_port()}"
        self.ahead = timedelta()
        self._control_address = f"127.0.0.1:{free_port()}"
        self._gateway = None
        self._reconciler = self._new_reconciler()

    def close(self):
        self.world.run(self._reconciler.close())
        self.stop_gateway()

    def apply(self, members="ab", **spec):
        usual = {"members": [{"name": name} for name in members], "externalAddress": self.address}
        spec = {key: value for key, value in (usual | spec).items() if value is not None}
        self.world.client.apply(f"consortiums/{NAME}", KIND | {"metadata": {"name": NAME}, "spec": spec})

    def edit(self, **spec):
        self.world.client.patch(f"consortiums/{NAME}", spec=spec)

    def federate(self, name="test", **options):
        self.world.client.apply(f"federations/{name}", of_consortium(name, **options))

    def start(self, members="ab", **spec):
        """Return once the gateway has the directory."""
        self.apply(members, **spec)
        self.step()
        self.start_gateway()

    def start_gateway(self, **options):
        pod = self.world.get(f"deployments/{NAME}-gateway")["spec"]["template"]["spec"]
        [name] = [volume["secret"]["secretName"] for volume in pod["volumes"] if "secret" in volume]
        files = self.world.get(f"secrets/{name}")["data"]
        keys = Credentials(*(b64decode(files[file]) for file in ("ca.crt", "tls.crt", "tls.key")))
        gateway = Gateway(lambda: keys, lambda run: None)
        self._gateway = self._in_background(gateway.serve(self.address, self._control_address))
        self.until(lambda: self.condition("Synced")["status"] == "True", **options)

    def stop_gateway(self):
        if self._gateway:
            self._gateway.cancel()
            self.world.run(asyncio.wait([self._gateway]))
        self._gateway = None

    def restart_operator(self):
        self.world.run(self._reconciler.close())
        self.world.restart_operator()
        self._reconciler = self._new_reconciler()

    def step(self):
        """Make one pass over the Consortium alone."""
        self.world.run(self._reconciler.reconcile(datetime.now(UTC) + self.ahead))

    def until(self, condition, *, with_federations=True):
        deadline = time.monotonic() + 40
        while True:
            self.step()
            self.world.kubelet.tick()
            for federation in self.world.get("federations") if with_federations else ():
                self.world.step(name=federation["metadata"]["name"])
            if value := condition():
                return value
            assert time.monotonic() < deadline, f"the condition is still false: {self.status()}"
            # The gateway and the link run only while the loop does.
            self.world.run(asyncio.sleep(0.05))

    def plugin(self, *words, **options):
        """Run a command of the plugin, and make passes while it waits for them."""
        with ThreadPoolExecutor() as pool:
            command = pool.submit(self.world.plugin, *words, **options)
            self.until(command.done)
            return command.result()

    def invite(self, site):
        output = self.plugin("invite", "--consortium", NAME, site)
        return Invite.from_text(next(line for line in output.splitlines() if line.startswith(PREFIX)))

    def enrol(self, invite):
        key = new_key()
        enrolment = Enrolment(member=invite.identity.site, public_key=public_part(key).hex())
        request = Signed.of(enrolment, invite.token.key)
        call = self._in_background(at_the_desk(invite.address, invite.token, "enrol", request))
        self.until(call.done)
        return Member(self, invite, key, call.result())

    def ask(self, name, site, **spec):
        """Create an Invitation without the plugin, which is slower. Return its key and its status."""
        key = new_key()
        usual = {
            "consortium": NAME,
            "member": site,
            "generation": 1,
            "publicKey": public_part(key).hex(),
            "expiresAt": (datetime.now(UTC) + timedelta(hours=1)).isoformat(),
        }
        self.world.client.create("invitations", name, **KIND | {"kind": "Invitation"}, spec=usual | spec)
        return key, self.until(lambda: self.world.get(f"invitations/{name}").get("status"))

    def admit(self, site):
        key, status = self.ask(site, site)
        token = Credentials(status["authority"].encode(), status["certificate"].encode(), key)
        return self.enrol(Invite(status["address"], token, status["consortiumKey"]))

    def status(self):
        return self.world.get(f"consortiums/{NAME}")["status"]

    def condition(self, kind):
        return next(condition for condition in self.status()["conditions"] if condition["type"] == kind)

    def member(self, name):
        return next(member for member in self.status()["members"] if member["name"] == name)

    def _new_reconciler(self):
        world = self.world
        surroundings = Surroundings(
            world.api,
            Defaults(IMAGES, 5),
            world.attendances,
            lambda *_: None,
            lambda _: self._control_address,
        )
        return ConsortiumReconciler(surroundings, world.name, NAME, lambda: None)

    def _in_background(self, coroutine):
        async def start():
            return asyncio.create_task(coroutine)

        return self.world.run(start())
