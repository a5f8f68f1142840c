"""Runs a task whose result has to be masked, keeps that result on disk, and reports an offer instead."""

import json
from collections.abc import Callable
from dataclasses import replace

from fedkeel import limits
from fedkeel.collaborator.local_privacy import PolicyRefusal
from fedkeel.collaborator.process.ipc import Done, layout_from
from fedkeel.collaborator.secure.files import Held, Note, Pledge
from fedkeel.collaborator.secure.promises import QUESTIONS, Promises
from fedkeel.collaborator.site import Attempt, HostedSite
from fedkeel.masking import changes, sums
from fedkeel.masking.digests import digest, input_digest, task_digest
from fedkeel.masking.masks import new_private_key, public_key_of
from fedkeel.privacy.clipping import clipping_factor, is_trained
from fedkeel.protocol.cohorts import Entry
from fedkeel.protocol.tasks import Kind, Order, task_seed
from fedkeel.tensors.bundle import Bundle
from fedkeel.tensors.layout import Section
from fedkeel.tensors.stored import StoredTensor

KINDS_WITH_STATE = (Kind.TRAIN, Kind.ANSWER)
"""The kinds of task that the learner does itself. They get a seed, and may save state."""


def hold(site: HostedSite, promises: Promises, attempt: Attempt, run: Callable[[Attempt], Done]) -> Done:
    """Answer an order with an offer. `run` does a plain task. A repeated order is answered from the file."""
    order = attempt.order
    step = order.step
    files = promises.files
    _require_fair_order(site, order)
    promises.require_wanted(step)
    before = promises.pledge_before(step)
    previous = before.cohort if before else ""
    received = input_digest(attempt.received)
    task = task_digest(order, promises.terms.shared_settings, attempt.statistics_json, received)
    work = _work_digest(site, order, task, previous)

    exists = step in files.held_steps()
    held = files.held(step) if exists else None
    is_pledged = step in files.pledged_steps()
    if held and held.note.work == work and (is_pledged or not _may_be_corrected(site, held.note)):
        files.sync_held()
        return _offer(promises, order, held.note)
    if is_pledged:
        raise PolicyRefusal(f"this site has pledged {step}, so it does not work on that again")
    promises.require_newest(step)
    _require_questions_first(order, before)
    if promises.pins:
        _require_own_state(order, before)
    # The old result goes first, because the task is about to overwrite the state that belongs to it.
    if exists:
        files.drop_held(step)
    files.prune(step, promises.abandoned)

    plain_order = replace(order, exchange=0)
    done = run(replace(attempt, order=plain_order, work=work, is_pinned=bool(promises.pins)))
    if not done.report.has_tensors:
        return Done(replace(done.report, order=order))
    result = _result_of(site, done, attempt)
    private_key = new_private_key()
    entry = Entry(
        site=promises.site,
        task=task,
        weight=done.report.weight,
        public_key=public_key_of(private_key),
        previous=previous,
    )
    is_update = order.kind is Kind.TRAIN
    note = Note(
        work=work,
        input=received,
        entry=entry,
        private_key=private_key,
        report=replace(done.report, software=site.software()),
        sums=() if is_update else sums.infos_of(result[Section.SUMS]),
        clipping_factor=_checked_update(promises, result, attempt.received) if is_update else None,
    )
    if not files.hold(step, Held(note, result)):
        # Another copy of the site may have offered its result by now, so that stays, whatever code made it.
        first = files.held(step)
        if first is None or first.note.work != work:
            return hold(site, promises, attempt, run)
        files.sync_held()
        note = first.note
    return _offer(promises, order, note)


def _may_be_corrected(site: HostedSite, note: Note) -> bool:
    """Whether the site's owner may have put something right since this result was made.

    That is so if the code has changed, and for an update with no weight, whose site may have data by now.
    """
    is_empty_update = not note.sums and not note.entry.weight
    return is_empty_update or note.report.software.code != site.software().code


def _offer(promises: Promises, order: Order, note: Note) -> Done:
    offer = promises.signed(promises.offer(order.step, note))
    return Done(replace(note.report, order=order, offer=offer))


def _require_fair_order(site: HostedSite, order: Order) -> None:
    """Refuse whatever could differ between the sites without showing in the digest of the task."""
    if not 0 <= order.round <= limits.MAX_ROUNDS:
        raise PolicyRefusal(f"no run has a round {order.round}")
    if order.score_tuned and not site.settings.locally_tuned:
        raise PolicyRefusal("the federation's settings do not provide for scores of the site's own model")
    if order.kind not in KINDS_WITH_STATE:
        return
    # State is saved by round. A second task in a round could replace the state of a pledged one.
    if order.exchange != 1 or order.state_round >= order.round:
        raise PolicyRefusal(f"the learner does one task in a round, so not {order.step}")
    if order.seed != task_seed(site.build.seed, order.round, site.build.source.site, order.kind):
        raise PolicyRefusal("the task's seed does not follow from the federation's")


def _require_questions_first(order: Order, before: Pledge | None) -> None:
    """Refuse a question after an update, whose pledge would hide who has answered the earlier questions."""
    if order.kind.is_summed and before and before.subject != QUESTIONS:
        raise PolicyRefusal("this site has masked an update, and no run asks questions after training")


def _require_own_state(order: Order, before: Pledge | None) -> None:
    """Refuse other state than the pledges have left, by which an aggregator could steer one site."""
    expected = before.state_round if before else 0
    if order.kind in KINDS_WITH_STATE and order.state_round != expected:
        raise PolicyRefusal(
            f"the task starts from the state of round {order.state_round}, and this site's pledges have left "
            f"that of round {expected}. If a round was given up, add its abandonRound to site.yaml; a site "
            "that pins peers cannot be reset, so otherwise start a new run"
        )


def _work_digest(site: HostedSite, order: Order, task: str, previous: str) -> str:
    """Return the digest of all that a result depends on: the task, and what is the site's own."""
    build = site.build
    own = [build.index, build.count, build.config, order.state_round, order.score_tuned]
    return digest("work", [("task", task), ("previous", previous), ("own", json.dumps(own, sort_keys=True))])


def _result_of(site: HostedSite, done: Done, attempt: Attempt) -> Bundle:
    """Return the part of a plain upload that can be masked. The rest never leaves."""
    layout = layout_from(done.layout) if done.layout else attempt.received.layout
    section = Section.MODEL if attempt.order.kind is Kind.TRAIN else Section.SUMS
    return Bundle(layout.only(section), layout.part(site.outbox.view(layout.nbytes), section))


def _checked_update(promises: Promises, trained: Bundle, received: Bundle) -> float | None:
    """Raise TensorError unless the update can be encoded. Under Central privacy, return how to clip it."""
    layout = trained.layout.sections[Section.MODEL]
    after = trained[Section.MODEL]
    before = received[Section.MODEL]
    changes.require_encodable(layout, after, before, promises.settings)
    clip_norm = promises.settings.clip_norm
    if clip_norm is None:
        return None
    pairs = [
        (StoredTensor.wrap(info, after[info.name]), before[info.name]) for info in filter(is_trained, layout)
    ]
    return clipping_factor(pairs, clip_norm)
