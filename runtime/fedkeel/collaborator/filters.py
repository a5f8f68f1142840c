"""The chain of filters that every upload passes. Nothing else writes tensors for sending.

Each filter takes an Upload and returns the next. One that does not concern an upload returns it unchanged.
Under secure aggregation, what the chain writes is held back and masked in a later task: see `secure/`.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from fedkeel.codec.tensor_codec import Envelope, TensorCodec
from fedkeel.collaborator.outbox import Outbox
from fedkeel.collaborator.process.ipc import Done
from fedkeel.collaborator.site import HostedSite
from fedkeel.protocol.tasks import Kind, Report
from fedkeel.tensors.bundle import Bundle, BundleLayout
from fedkeel.tensors.dtypes import Model
from fedkeel.tensors.layout import Layout, Section
from fedkeel.tensors.returned import require_fit


@dataclass(frozen=True)
class Upload:
    """What a task has produced, on its way out of the site."""

    report: Report
    sections: Mapping[Section, Model]
    received: Bundle
    buffers: Collection[str] = ()
    """With the initial model: the names that the learner's `buffers` gave."""
    staying: Mapping[str, Model] = field(default_factory=dict)
    """What the filters have held back. The handler saves it as these parts of the site's state."""
    layout: BundleLayout | None = None
    """The outbox's layout, once the upload has been written there."""
    deltas: tuple[Envelope, ...] = ()
    bound_to: str = ""
    """At a site that pins peers: the digest of the work. Noise that was drawn for other work is not sent."""

    @property
    def kind(self) -> Kind:
        return self.report.order.kind

    def done(self) -> Done:
        if self.layout is None or self.layout is self.received.layout:
            return Done(self.report, None, self.deltas)
        return Done(self.report, self.layout.text, self.deltas)


def pass_filters(site: HostedSite, upload: Upload) -> Upload:
    for apply in (hold_back_local_tensors, clip_and_add_noise, write_to_outbox, encode):
        upload = apply(site, upload)
    return upload


def hold_back_local_tensors(site: HostedSite, upload: Upload) -> Upload:
    """Take out what `localTensors` names, and the optimizer state that does not travel."""
    if upload.kind is Kind.INITIALIZE:
        return replace(upload, sections=site.sharing.shared_at_first(upload.sections))
    if upload.kind is Kind.TRAIN:
        shared, staying = site.sharing.split(upload.sections, upload.received)
        return replace(upload, sections=shared, staying=staying)
    return upload


def clip_and_add_noise(site: HostedSite, upload: Upload) -> Upload:
    """Under Local privacy, replace an update with its clipped and noised form.

    `LocalPrivacy.admit` has refused every other kind of upload that could reveal something about the data.
    """
    if site.privacy is None or upload.kind is not Kind.TRAIN:
        return upload
    received = upload.received
    # Whatever gets no noise goes back exactly as it came.
    sections = {section: received[section] for section in received.layout.sections}
    sections[Section.MODEL] = site.privacy.noised_update(
        upload.report.order.round,
        received.layout.sections[Section.MODEL],
        upload.sections[Section.MODEL],
        received[Section.MODEL],
        upload.bound_to,
    )
    # The weight is always 1, because the real number of examples would leave the site with no noise on it.
    return replace(upload, sections=sections, report=replace(upload.report, weight=1))


def write_to_outbox(site: HostedSite, upload: Upload) -> Upload:
    """Copy the tensors to the buffer that they are sent from.

    An update has to fit the model that was received.
    """
    layout = upload.received.layout if upload.kind is Kind.TRAIN else _own_layout(upload)
    for section, expected in layout.sections.items():
        require_fit(upload.sections.get(section, {}), expected)
    outgoing = Bundle(layout, site.outbox.view(layout.nbytes))
    for section in layout.sections:
        outgoing.fill(section, upload.sections[section])
    return replace(upload, layout=layout)


def encode(site: HostedSite, upload: Upload) -> Upload:
    """Under a lossy codec, turn an update into deltas.

    With error feedback, what they miss stays on the site.
    """
    compression = site.settings.compression
    if upload.kind is not Kind.TRAIN or not compression.upload.is_lossy:
        return upload
    order = upload.report.order
    owed = site.state.load("residuals", order.state_round) if compression.keeps_site_state else {}
    outbox = Outbox(site.outbox, upload.received.layout, site.build.source.site, order.round)
    deltas, residuals = outbox.add_deltas(
        TensorCodec(compression.upload), upload.received[Section.MODEL], owed
    )
    upload = replace(upload, deltas=tuple(deltas))
    if not compression.keeps_site_state:
        return upload
    # An update with no weight is not combined, so the site keeps its earlier residuals.
    kept = residuals if upload.report.weight else owed
    return replace(upload, staying={"residuals": kept, **upload.staying})


def _own_layout(upload: Upload) -> BundleLayout:
    layouts = {}
    for section, tensors in upload.sections.items():
        # Mark all of the optimizer's state as buffers, so that it is neither compressed nor given to the
        # server optimizer.
        buffers = tensors.keys() if section is Section.OPTIMIZER else upload.buffers
        layouts[section] = Layout.of(tensors, buffers, section)
    return BundleLayout(layouts)
