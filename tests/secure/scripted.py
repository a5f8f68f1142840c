"""Four real sites in this process, and an aggregator that does whatever a test tells it.

Each site has the real policy and executor, a signing key and a state folder. Only the network is left out.
"""

import itertools
from dataclasses import dataclass, replace

import numpy as np

from fedkeel import Learner, Result
from fedkeel.collaborator.executor import Executor
from fedkeel.collaborator.failures import refusal
from fedkeel.collaborator.policy import ExternalSitePolicy, settings_digest
from fedkeel.collaborator.process.ipc import Build, LearnerSource, Run, layout_from
from fedkeel.collaborator.site import Signals
from fedkeel.external.signing_key import SigningKey
from fedkeel.masking.masks import public_key_of
from fedkeel.protocol.cohorts import Cohort, Entry, cohort_to_json
from fedkeel.protocol.tasks import Kind, Order, task_seed
from fedkeel.spec.site_file import SiteFile
from fedkeel.spec.site_settings import SiteSettings
from fedkeel.tensors.bundle import Bundle
from fedkeel.tensors.layout import Section
from fedkeel.tensors.questions import pack_question
from fedkeel.tensors.shared_buffer import SharedBuffer
from fedkeel.transport.messages import Welcome
from tests.builders import federation
from tests.secure.arithmetic import bundle_of, key_of

SITES = "abcd"
LESSONS = 2
NOTHING = -1
"""The lesson from which no site learns anything."""
SCALE = 2**42
SEED = 5
_trainings = itertools.count()


class Pupil(Learner):
    """Learns a secret from each lesson, in a value of `w` that no other site or lesson changes.

    The model says which lesson it is, and a barely changed model is the same lesson. A site learns nothing
    from the lesson NOTHING, nor if its rate, its seed, its statistics or its config's `rows` is 0. With
    `remembers`, it learns nothing from a lesson that its state lists. With `random`, its results vary.
    """

    def __init__(self, site):
        self._index = SITES.index(site.name)
        self._config = site.config
        self._model = model_for(0)

    def initial_model(self):
        """Like a torch module's state_dict, this shows the trained weights after training."""
        return self._model

    def train(self, model, task):
        change, state = self._learn(round(model["lesson"].item()), task)
        self._model = model | {"w": model["w"] + task.learning_rate * change}
        return Result(model=self._model, weight=self._config.get("weight", 10), state=state)

    def answer(self, question, task):
        change, state = self._learn(round(question["lesson"]), task)
        # The sums get as many words as an update has, so that the two can be added.
        return Result(sums={"w": np.append(change * SCALE, 0).astype(np.int64)}, state=state)

    def _learn(self, lesson, task):
        known = task.state.get("known", [])
        has_data = task.seed and task.statistics.get("rows", 1) and self._config.get("rows", 1)
        change = np.zeros((len(SITES), LESSONS))
        if has_data and lesson not in (NOTHING, *known):
            luck = next(_trainings) % 100 / 1000 if self._config.get("random") else 0
            change[self._index, lesson] = 0.5 + self._index / 10 + luck
        return change, {"known": [*known, lesson]} if self._config.get("remembers") else None


def model_for(lesson):
    return {"w": np.zeros((len(SITES), LESSONS)), "lesson": np.array([lesson], np.float64)}


def settings_of(**spec):
    return SiteSettings.of(federation(sites=SITES, **{"secureAggregation": {}, **spec}).spec)


class Site:
    """Does what a site's session does with a Welcome and with an order."""

    def __init__(self, file, folder, welcome):
        self.file = file
        self.folder = folder
        self._buffers = (SharedBuffer.create(), SharedBuffer.create())
        self.start(welcome)

    def start(self, welcome=None):
        """Start anew, as after a crash. Only the state folder remains."""
        self.welcome = welcome or self.welcome
        policy = ExternalSitePolicy(self.file, self.folder, SigningKey(self.file, self.folder).path)
        self._refusal_reason = policy.refusal_reason(self.welcome)
        own = policy.adapt(self.welcome)
        source = LearnerSource(
            site=self.file.name,
            entrypoint=self.file.entrypoint,
            code=None,
            state_dir=self.folder,
            cache_dir=self.folder / "cache",
        )
        self._build = Build(
            source=source,
            index=own.index,
            count=own.count,
            seed=own.seed,
            config=own.config,
            settings=own.settings,
            masking=policy.masking_terms(self.welcome),
        )
        self._executor = Executor(self._build, *self._buffers)

    def edit(self, **masking):
        """Change the section secureAggregation of site.yaml, and start again."""
        fields = self.file.model_dump(by_alias=True, exclude_defaults=True)
        fields["secureAggregation"] |= masking
        self.file = SiteFile.model_validate(fields)
        self.start()

    def do(self, order, received=None, statistics="", cohort=None):
        """Return the report, and a copy of the upload if there is one."""
        if self._refusal_reason:
            return refusal(order, self._refusal_reason), None
        inbox, outbox = self._buffers
        if received:
            inbox.view(received.layout.nbytes)[:] = received.buffer
        cohort_json = cohort_to_json(cohort) if cohort else ""
        request = Run(
            self.file.name, order, received and received.layout.text, False, statistics, cohort_json
        )
        done = self._executor.run(request, Signals(lambda: False, lambda: False, lambda: None))
        assert not done.report.traceback, done.report.traceback
        if not done.report.has_tensors:
            return done.report, None
        layout = layout_from(done.layout) if done.layout else received.layout
        buffer = outbox if self._build.uses_outbox(request) else inbox
        return done.report, Bundle(layout, buffer.view(layout.nbytes).copy())

    def close(self):
        for buffer in self._buffers:
            buffer.close()


@dataclass(frozen=True)
class Upload:
    """Tensors that have left a site. There is no cohort if they left in clear."""

    site: str
    bundle: Bundle
    cohort: Cohort | None


class Aggregator:
    """Gives orders, and keeps all that comes back. A site that refuses one is simply left out."""

    def __init__(self, folder, masking):
        self._folder = folder
        self._masking = masking
        self._started = []
        self._inputs = {}
        self.sites = {}
        self.offers = {}
        """The newest offer of each site."""
        self.uploads = []
        self.refusals = []

    def start(self, names=SITES, *, run="study", masking=None, config=None, weights=None, **spec):
        """Start sites that agree to these settings. Unless `masking` is {}, they pin one another."""
        masking = self._masking if masking is None else masking
        peers = {name: SigningKey(self._file(name), self._folder).fingerprint() for name in SITES}
        settings = settings_of(**spec)
        for name in names:
            own = {"weight": weights[name]} if weights else {}
            welcome = Welcome(SITES.index(name), len(SITES), SEED, (config or {}) | own, settings)
            agreed = {"settingsDigest": settings_digest(welcome)} if masking else {}
            file = self._file(name, secureAggregation=masking and {"peers": peers, **masking}, **agreed)
            self.sites[name] = Site(file, self._folder / run / name, welcome)
            self._started.append(self.sites[name])

    def order(self, name, order, received=None, statistics="", cohort=None):
        report, bundle = self.sites[name].do(order, received, statistics, cohort)
        if report.outcome.failed:
            self.refusals.append((name, report.message))
        if report.offer:
            self.offers[name] = report.offer
            self._inputs[name] = received
        if bundle:
            self.uploads.append(Upload(name, bundle, cohort))
        return report

    def train(self, round, names=SITES, lesson=0, statistics="", **fields):
        fields = {"learning_rate": 1.0, **fields}
        self._work(Kind.TRAIN, round, names, bundle_of(model_for(lesson)), statistics, fields)

    def ask(self, round, names=SITES, lesson=0, **fields):
        self._work(Kind.ANSWER, round, names, pack_question({"lesson": lesson}), "", fields)

    def cohort(self, names=SITES, *others):
        """Return the cohort of these sites' newest offers, and of any other entries."""
        offers = [self.offers[name] for name in names if name in self.offers]
        entries = sorted([*(offer.entry for offer in offers), *others], key=lambda entry: entry.site)
        return Cohort(tuple(entries), offers[0].sums if offers else ())

    def mask(self, round, names=SITES, cohort=None, exchange=1):
        """Ask these sites for their uploads. By default they are the cohort."""
        cohort = cohort or self.cohort(names)
        for name in names:
            model = None if cohort.sums else self._inputs.get(name)
            self.order(name, Order(Kind.MASK, round, exchange=exchange), model, cohort=cohort)

    def play(self, round, names=SITES, **options):
        self.train(round, names, **options)
        self.mask(round, names)

    def invent(self, name, weight=10):
        """Return an entry whose private key the aggregator has."""
        task = self.offers["a"].entry.task
        return Entry(site=name, task=task, weight=weight, public_key=public_key_of(key_of(name)))

    def with_own_key(self, name):
        """Return a site's entry with the aggregator's key in it."""
        return replace(self.offers[name].entry, public_key=public_key_of(key_of(name)))

    def crash_the_sites(self):
        for site in self.sites.values():
            site.start()

    def close(self):
        for site in self._started:
            site.close()

    def _work(self, kind, round, names, received, statistics, fields):
        for name in names:
            own = {"exchange": 1, "seed": task_seed(SEED, round, name, kind), **fields}
            self.order(name, Order(kind, round, **own), received, statistics)

    def _file(self, name, **fields):
        key = str(self._folder / "keys" / f"{name}.pem")
        return SiteFile.model_validate(
            {"name": name, "entrypoint": f"{__name__}:Pupil", "signingKey": key, **fields}
        )


def words_of(upload):
    return upload.bundle[Section.MASKED]["masked"]
