"""What a site's pins and its earlier pledges bind it to."""

from dataclasses import replace

from fedkeel.collaborator.local_privacy import PolicyRefusal
from fedkeel.collaborator.process.ipc import Build, MaskingTerms
from fedkeel.collaborator.secure.files import MaskingFiles, Note, Pledge
from fedkeel.masking.signatures import signed
from fedkeel.protocol.cohorts import Offer, Step
from fedkeel.spec.site_file import RequiredMasking
from fedkeel.spec.site_settings import MaskingSettings

QUESTIONS = "questions"
"""The subject of every pledge of sums."""


class Promises:
    """Knows a site's terms and files, and says what follows from them for the next step."""

    def __init__(self, build: Build, terms: MaskingTerms, settings: MaskingSettings) -> None:
        self.site = build.source.site
        self.terms = terms
        self.settings = settings
        self.files = MaskingFiles(build.source.state_dir)
        self._own = terms.own or RequiredMasking()
        self.pins = self._own.peers_of(self.site)
        self.abandoned = self._own.abandon_round
        """The rounds that the site's own site.yaml gives up."""

    def require_wanted(self, step: Step) -> None:
        if step.round in self.abandoned:
            raise PolicyRefusal(
                f"site.yaml gives up round {step.round}; set spec.secureAggregation.abandonRound to it too"
            )

    def require_newest(self, step: Step) -> None:
        """Refuse a step that has no pledge, and is older than one that has."""
        newest = max(self.files.pledged_steps(), default=step)
        if step < newest:
            raise PolicyRefusal(f"this site has pledged {newest}, so it does not go back to {step}")

    def pledge_before(self, step: Step) -> Pledge | None:
        """Return the newest pledge before this step that still binds the site."""
        earlier = [each for each in self.files.pledged_steps() if each < step and self._binds(each)]
        return self.files.pledge(earlier[-1]) if earlier else None

    def offer(self, step: Step, note: Note) -> Offer:
        """Return the unsigned offer for a held result."""
        entry = note.entry
        if self.pins:
            min_peers = self._own.min_peers or len(self.pins)
            entry = replace(entry, pins=self.pins, min_peers=min_peers, study=self._own.study)
        before = self.pledge_before(step)
        members = before.members if before and before.subject == subject_of(note) else ()
        return Offer(entry, note.sums, members)

    def signed(self, offer: Offer) -> Offer:
        """Sign an offer if the site pins. Nobody counts on a site that does not."""
        if not (self.pins and self.terms.signing_key):
            return offer
        return replace(offer, entry=signed(offer.entry, self.terms.signing_key.read_bytes()))

    def _binds(self, pledged: Step) -> bool:
        if self.pins:
            return pledged.round not in self.abandoned
        # Without pins a site trusts the aggregator to obey the protocol, so it can take its word for this.
        return self.settings.abandon_round is None or pledged.round > self.settings.abandon_round


def subject_of(note: Note) -> str:
    """Return what two sums have in common if their difference gives away a site that is in only one.

    For updates, that is the model. Answers to any two questions may hold the same count or total.
    """
    return QUESTIONS if note.sums else note.input
