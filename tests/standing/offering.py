"""Offers as the operator makes them, and a site's folder to judge them in."""

import shutil
from datetime import UTC, datetime, timedelta

import yaml

from fedkeel.consortium import names
from fedkeel.consortium.offers import offer_of
from fedkeel.pki.identity import Identity, Purpose
from fedkeel.standing.site import Paths, Site
from tests.builders import ROOT, federation

MEMBERS = ("basel", "lyon", "zurich")
ANY_RUN = [{"learner": "counter"}]
LOCAL = {"mode": "Local", "clipNorm": 1.0, "noiseMultiplier": 2.0}


def resolved(name="heart", sites=MEMBERS, learner=None, **spec):
    """A Federation of the consortium, with its members spelled out."""
    entries = [{"name": site} if isinstance(site, str) else site for site in sites]
    return federation(
        name=name,
        consortium="hearts",
        sites=[{"external": True} | entry for entry in entries],
        learner={"name": "counter", "entrypoint": None} | (learner or {}),
        **spec,
    )


def offer(name="heart", origin=None, site="zurich", **spec):
    """An offer to judge. Its certificates are good for nothing."""
    return offer_of(
        resolved(name, **spec).spec,
        site,
        federation=name,
        run=names.run_id(origin or name),
        is_active=True,
        authority=b"",
        certificate=b"",
    )


def certify(authority, member, public_key, purpose=Purpose.RENEWAL, generation=1, days=30):
    now = datetime.now(UTC)
    identity = Identity(member, purpose, generation, now + timedelta(days=days), bytes.fromhex(public_key))
    return authority.certify(identity, now)


class SiteFolder:
    def __init__(self, folder, name="zurich"):
        self.folder = folder
        self.name = name
        self.state = folder / "state"
        folder.mkdir(exist_ok=True)
        shutil.copy(ROOT / "tests/learners.py", folder)

    def write(self, data=None, learner=None, **fields):
        """Write a site.yaml with one data set and one learner, unless `learners` is given."""
        counter = {"name": "counter", "entrypoint": "learners:Counter", "data": "patients"}
        site = {
            "name": self.name,
            "proxy": "",
            "data": [{"name": "patients"} | (data or {})],
            "learners": [counter | (learner or {})],
        }
        draft = self.folder / "draft"
        draft.write_text(yaml.safe_dump(site | fields))
        draft.replace(self.folder / "site.yaml")
        return self

    def load(self):
        return Site.load(Paths(self.folder / "site.yaml"))
