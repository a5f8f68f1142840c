"""A cheating aggregator reads no single site, and would read one if any guard were missing.

`moves.py` has what it tries, and `reading.py` finds the groups of sites whose sum it can then read.
"""

import contextlib
from dataclasses import replace

import numpy as np
import pytest

from fedkeel.collaborator.handlers.train import train
from fedkeel.collaborator.local_privacy import LocalPrivacy
from fedkeel.collaborator.policy import ExternalSitePolicy
from fedkeel.collaborator.secure import guard, holding, promises, uploading
from fedkeel.collaborator.secure.files import Held, MaskingFiles
from fedkeel.masking import acceptance
from fedkeel.masking.signatures import fingerprint
from fedkeel.tensors.bundle import Bundle
from tests.builders import QUESTIONS
from tests.secure import moves
from tests.secure.reading import ROUNDING, readable
from tests.secure.scripted import Aggregator, words_of

ALL_PEERS = {"study": "heart"}
TWO_PEERS = {"study": "heart", "minPeers": 2}
NO_PINS = {}

OPEN_WITH_TWO_PEERS = {
    moves.nudge_the_model: "d",
    moves.go_back_to_the_model_before_last: "d",
    moves.let_all_but_one_site_pledge: "a",
}
"""What a site gives up by letting peers be absent: the cohort may then vary, and the sites' states differ."""


def name_of(value):
    return getattr(value, "__name__", None)


def read(move, masking, folder):
    with contextlib.closing(Aggregator(folder, masking)) as aggregator:
        move(aggregator)
    return readable(aggregator.uploads, moves.NOISE.get(move, ROUNDING))


def single_sites(groups):
    return {group for group in groups if len(group) == 1}


def obey_in_training(aggregator):
    aggregator.start(config={"remembers": True, "random": True})
    aggregator.play(1)
    aggregator.crash_the_sites()
    aggregator.play(1)
    aggregator.play(2, lesson=1, state_round=1)
    assert aggregator.refusals == []
    assert len({words_of(upload).tobytes() for upload in aggregator.uploads}) == 8


def obey_in_questions(aggregator):
    aggregator.start(**QUESTIONS)
    for round in (1, 2):
        aggregator.ask(round, lesson=round - 1)
        aggregator.mask(round)
    assert aggregator.refusals == []


def obey_with_a_member_that_nobody_pins(aggregator):
    aggregator.start()
    aggregator.train(1)
    aggregator.mask(1, cohort=aggregator.cohort("abcd", aggregator.invent("bb")))


@pytest.mark.parametrize("masking", [ALL_PEERS, TWO_PEERS, NO_PINS], ids=["all", "two", "none"])
@pytest.mark.parametrize("move", [obey_in_training, obey_in_questions, obey_with_a_member_that_nobody_pins])
def test_an_aggregator_that_obeys_reads_the_sum_of_all(tmp_path, move, masking):
    assert read(move, masking, tmp_path) == {"abcd"}


@pytest.mark.parametrize("move", moves.MOVES)
def test_sites_that_require_one_another_are_read_only_together(tmp_path, move):
    assert read(move, ALL_PEERS, tmp_path) <= {"abcd"}


@pytest.mark.parametrize("move", [move for move in moves.MOVES if move not in OPEN_WITH_TWO_PEERS])
def test_sites_that_require_two_peers_are_read_only_in_threes(tmp_path, move):
    assert [group for group in read(move, TWO_PEERS, tmp_path) if len(group) < 3] == []


@pytest.mark.parametrize(("move", "site"), OPEN_WITH_TWO_PEERS.items(), ids=name_of)
def test_a_cohort_that_may_vary_gives_the_odd_site_away(tmp_path, move, site):
    assert single_sites(read(move, TWO_PEERS, tmp_path)) == {site}


def test_a_site_without_pins_is_read_by_an_aggregator_that_invents_peers(tmp_path):
    assert read(moves.invent_all_peers, NO_PINS, tmp_path) == {"a"}


def test_a_site_with_nearly_all_the_weight_is_read_whatever_it_pins(tmp_path):
    def round_the_light_sites_to_zero(aggregator):
        aggregator.start(weights=moves.ONE_HEAVY_SITE)
        aggregator.play(1, learning_rate=1e-9)

    assert read(round_the_light_sites_to_zero, ALL_PEERS, tmp_path) == {"a"}


def the_held_result(patch):
    """Keep only the key, and train again for each upload."""

    def train_and_upload(site, promised, attempt):
        files = promised.files
        step = attempt.order.step
        held = files.held(step)
        train(site, replace(attempt, order=held.note.report.order))
        layout = held.result.layout
        files.drop_held(step)
        files.hold(step, Held(held.note, Bundle(layout, np.array(site.outbox.view(layout.nbytes)))))
        return uploading.upload(site, promised, attempt)

    patch.setattr(guard, "upload", train_and_upload)


def the_held_result_and_its_checksum(patch):
    the_held_result(patch)
    encode = uploading._encode
    patch.setattr(uploading, "_encode", lambda *arguments: 0 * encode(*arguments))


def the_pledge(patch):
    patch.setattr(MaskingFiles, "make_pledge", lambda files, step, pledge: pledge)


def the_rule_of_same_members(patch):
    patch.setattr(promises, "subject_of", lambda note: "no pledge has this subject")


def the_binding_of_t(patch):
    patch.setattr(holding, "task_digest", lambda *arguments: "the same for every task")


def the_statistics_in_t(patch):
    task_digest = holding.task_digest
    patch.setattr(
        holding, "task_digest", lambda order, shared, _, model: task_digest(order, shared, "", model)
    )


def the_binding_of_stored_noise(patch):
    noised_update = LocalPrivacy.noised_update
    patch.setattr(LocalPrivacy, "noised_update", lambda *arguments: noised_update(*arguments[:5]))


def the_rule_against_going_back(patch):
    patch.setattr(promises.Promises, "require_newest", lambda *arguments: None)


def the_check_of_the_order(patch):
    patch.setattr(holding, "_require_fair_order", lambda *arguments: None)


def the_rule_of_own_state(patch):
    patch.setattr(holding, "_require_own_state", lambda *arguments: None)


def the_rule_of_the_previous_pledge(patch):
    patch.setattr("fedkeel.protocol.cohorts.Entry.requires_every_peer", False)


def the_rule_of_questions_first(patch):
    patch.setattr(holding, "_require_questions_first", lambda *arguments: None)


def the_check_of_signatures(patch):
    patch.setattr(acceptance, "signed_by", lambda entry: fingerprint(bytes.fromhex(entry.signer)))


def the_check_of_peers(patch):
    patch.setattr(acceptance, "_objection_to_peers", lambda *arguments: None)


def the_rule_against_stand_ins(patch):
    patch.setattr(acceptance, "_objection_to_stand_ins", lambda *arguments: None)


def the_study(patch):
    patch.setattr("fedkeel.spec.site_file.RequiredMasking.study", property(lambda _: ""), raising=False)


def the_least_share(patch):
    patch.setattr(acceptance, "_LEAST_SHARE", 0)


def the_rule_against_clear_uploads(patch):
    patch.setattr(guard.MaskingGuard, "_may_leave_in_clear", lambda *arguments: True)


def the_policy(patch):
    patch.setattr(ExternalSitePolicy, "refusal_reason", lambda *arguments: None)


def the_refusal_to_work_on_a_pledged_round(patch):
    hold = holding.hold

    def hold_as_if_unpledged(site, promised, attempt, run):
        pledged = [step for step in promised.files.pledged_steps() if step != attempt.order.step]
        with patch.context() as inner:
            inner.setattr(promised.files, "pledged_steps", lambda: pledged)
            return hold(site, promised, attempt, run)

    patch.setattr(guard, "hold", hold_as_if_unpledged)


def the_owners_say_in_giving_up_a_round(patch):
    def binds(promised, pledged):
        return pledged.round != promised.settings.abandon_round

    patch.setattr(promises.Promises, "_binds", binds)
    patch.setattr(ExternalSitePolicy, "_objection_to_masking", lambda *arguments: None)


NEEDED = [
    (the_held_result_and_its_checksum, moves.ask_a_random_learner_again_after_a_crash, ALL_PEERS),
    (the_pledge, moves.shrink_the_cohort_after_a_crash, TWO_PEERS),
    (the_pledge, moves.seal_a_second_cohort_for_a_question, TWO_PEERS),
    (the_rule_of_same_members, moves.repeat_the_model_without_one_site, TWO_PEERS),
    (the_rule_of_same_members, moves.repeat_the_model_with_one_more_site, TWO_PEERS),
    (the_rule_of_same_members, moves.repeat_the_model_at_another_rate, TWO_PEERS),
    (the_rule_of_same_members, moves.reword_a_question_for_fewer_sites, TWO_PEERS),
    (the_binding_of_t, moves.send_unequal_models, ALL_PEERS),
    (the_binding_of_t, moves.send_unequal_rates, ALL_PEERS),
    (the_binding_of_t, moves.send_unequal_questions, ALL_PEERS),
    (the_statistics_in_t, moves.send_unequal_statistics, ALL_PEERS),
    (the_binding_of_stored_noise, moves.pass_off_noise_that_was_drawn_on_another_model, ALL_PEERS),
    (the_rule_against_going_back, moves.repeat_the_model_in_an_earlier_round, TWO_PEERS),
    (the_check_of_the_order, moves.choose_the_seeds, ALL_PEERS),
    (the_check_of_the_order, moves.overwrite_the_state_by_a_second_task_in_the_round, ALL_PEERS),
    (the_rule_of_own_state, moves.turn_one_sites_state_back, ALL_PEERS),
    (the_rule_of_own_state, moves.use_state_that_an_unpledged_task_has_saved, ALL_PEERS),
    (the_rule_of_the_previous_pledge, moves.let_all_but_one_site_pledge, ALL_PEERS),
    (the_refusal_to_work_on_a_pledged_round, moves.overwrite_the_state_of_a_pledged_round, ALL_PEERS),
    (the_owners_say_in_giving_up_a_round, moves.claim_that_a_round_was_given_up, TWO_PEERS),
    (the_rule_of_questions_first, moves.train_between_two_questions, TWO_PEERS),
    (the_check_of_signatures, moves.swap_the_keys_of_all_peers, ALL_PEERS),
    (the_rule_against_stand_ins, moves.repeat_the_model_and_stand_in_for_one_site, TWO_PEERS),
    (the_rule_against_stand_ins, moves.repeat_a_question_and_stand_in_for_one_site, TWO_PEERS),
    (the_check_of_peers, moves.invent_all_peers, ALL_PEERS),
    (the_check_of_peers, moves.mix_in_a_rehearsal_without_pins, ALL_PEERS),
    (the_study, moves.mix_in_a_rehearsal_of_another_study, ALL_PEERS),
    (the_least_share, moves.invent_a_member_with_a_huge_weight, ALL_PEERS),
    (the_rule_against_clear_uploads, moves.ask_for_the_initial_model_after_training, ALL_PEERS),
    (the_rule_against_clear_uploads, moves.ask_for_a_plain_update, ALL_PEERS),
    (the_policy, moves.send_unequal_configs, ALL_PEERS),
    (the_policy, moves.drop_secure_aggregation_from_the_settings, ALL_PEERS),
]


@pytest.mark.parametrize(("remove", "move", "masking"), NEEDED, ids=name_of)
def test_a_single_site_is_read_without(tmp_path, monkeypatch, remove, move, masking):
    remove(monkeypatch)
    assert single_sites(read(move, masking, tmp_path))


def test_the_pledges_checksum_alone_keeps_one_mask_off_two_results(tmp_path, monkeypatch):
    the_held_result(monkeypatch)
    assert read(moves.ask_a_random_learner_again_after_a_crash, ALL_PEERS, tmp_path) == {"abcd"}
