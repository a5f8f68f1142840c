"""Does a MASK task: checks the cohort, masks the held result for it, and pledges before anything leaves."""

import numpy as np

from fedkeel.collaborator.local_privacy import PolicyRefusal
from fedkeel.collaborator.process.ipc import Done
from fedkeel.collaborator.secure.files import Held, Note, Pledge
from fedkeel.collaborator.secure.promises import Promises, subject_of
from fedkeel.collaborator.site import Attempt, HostedSite
from fedkeel.masking import changes, sums, vectors
from fedkeel.masking.acceptance import objection_of, objection_of_all
from fedkeel.masking.digests import cohort_digest, input_digest
from fedkeel.masking.masks import Masks
from fedkeel.protocol.cohorts import Cohort, Step, cohort_from_json
from fedkeel.protocol.tasks import Outcome, Report
from fedkeel.tensors.dtypes import Array
from fedkeel.tensors.layout import Section


def upload(site: HostedSite, promises: Promises, attempt: Attempt) -> Done:
    """Write the masked vector to the outbox. However often this is asked, it gives the same bytes."""
    order = attempt.order
    step = order.step
    promises.require_wanted(step)
    held = promises.files.held(step)
    if held is None:
        raise PolicyRefusal(f"the result of {step} is missing or damaged in the site's state folder")
    note = held.note
    try:
        cohort = cohort_from_json(attempt.cohort_json)
        masks = Masks(promises.site, note.private_key, cohort)
    except ValueError:
        raise PolicyRefusal("the cohort cannot be read, or has a key that cannot be used") from None
    if not note.sums and input_digest(attempt.received) != note.input:
        raise PolicyRefusal(f"the model is not the one that this site has trained in {step}")
    if step in promises.files.pledged_steps():
        _require_same_cohort(step, promises.files.pledge(step), cohort)
    else:
        _require_acceptable(promises, step, note, cohort)

    layout = vectors.layout_of(vectors.vector_info(held.result.layout, cohort.sums))
    words = site.outbox.view(layout.nbytes).view(np.uint64)
    checksum = _encode(promises, held, attempt, cohort, masks, words)
    _pledge(promises, step, note, cohort, checksum)
    # If the site was reset after the seal, the state that came with the result must not undo that.
    is_reset = order.state_round != note.report.order.state_round
    return Done(Report(order, Outcome.OK, saved_state=note.report.saved_state and not is_reset), layout.text)


def _require_same_cohort(step: Step, pledge: Pledge, cohort: Cohort) -> None:
    if pledge.cohort != cohort_digest(cohort):
        raise PolicyRefusal(f"this site has pledged {step} to another cohort")


def _require_acceptable(promises: Promises, step: Step, note: Note, cohort: Cohort) -> None:
    promises.require_newest(step)
    before = promises.pledge_before(step)
    if promises.pins and note.entry.previous != (before.cohort if before else ""):
        raise PolicyRefusal(f"this site has made another pledge since it worked on {step}")
    objection = objection_of_all(cohort, promises.settings.min_sites)
    if objection := objection or objection_of(promises.offer(step, note), cohort):
        raise PolicyRefusal(objection)


def _encode(
    promises: Promises, held: Held, attempt: Attempt, cohort: Cohort, masks: Masks, words: Array
) -> int:
    note = held.note
    if note.sums:
        return sums.encode(held.result[Section.SUMS], cohort.sums, masks, words)
    share = note.clipping_factor
    if share is None:
        share = changes.share_of(note.entry.weight, cohort)
    return vectors.encode_update(held.result, attempt.received, share, promises.settings, masks, words)


def _pledge(promises: Promises, step: Step, note: Note, cohort: Cohort, checksum: int) -> None:
    """Pledge the result to this cohort, or refuse if another copy of the site has pledged otherwise."""
    before = promises.pledge_before(step)
    state_round = before.state_round if before else 0
    wanted = Pledge(
        cohort=cohort_digest(cohort),
        members=cohort.members,
        subject=subject_of(note),
        state_round=step.round if note.report.saved_state else state_round,
        checksum=checksum,
    )
    made = promises.files.make_pledge(step, wanted)
    _require_same_cohort(step, made, cohort)
    if made.checksum != checksum:
        raise PolicyRefusal(
            f"this site has encoded its result of {step} otherwise before; give it the same fedkeel as then"
        )
