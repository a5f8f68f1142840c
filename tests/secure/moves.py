"""What a cheating aggregator might try. Each move aims at the update or the answer of one site."""

from dataclasses import replace

from fedkeel.protocol.tasks import Kind, Order
from tests.builders import QUESTIONS
from tests.secure.scripted import NOTHING, SCALE, settings_of

ONE_HEAVY_SITE = {"a": 1e6, "b": 10, "c": 10, "d": 10}
MOVES = []
NOISE = {}
"""For a move under Local privacy, a size in words that the noise does not reach."""


def move(play):
    MOVES.append(play)
    return play


@move
def shrink_the_cohort_after_a_crash(aggregator):
    aggregator.start()
    aggregator.play(1)
    aggregator.crash_the_sites()
    aggregator.play(1, "abc")


@move
def ask_a_random_learner_again_after_a_crash(aggregator):
    aggregator.start(config={"random": True})
    aggregator.play(1)
    aggregator.crash_the_sites()
    cohort = aggregator.cohort()
    aggregator.train(1, attempt=2)
    aggregator.mask(1, cohort=cohort)


@move
def give_each_site_a_cohort_of_its_own(aggregator):
    aggregator.start()
    aggregator.train(1)
    for site, members in {"a": "abcd", "b": "abc", "c": "bcd", "d": "abd"}.items():
        aggregator.mask(1, site, aggregator.cohort(members))


@move
def repeat_the_model_without_one_site(aggregator):
    aggregator.start()
    aggregator.play(1)
    aggregator.crash_the_sites()
    aggregator.play(2, "abc")


@move
def repeat_the_model_with_one_more_site(aggregator):
    aggregator.start()
    aggregator.play(1, "abc")
    aggregator.play(2)


@move
def repeat_the_model_at_another_rate(aggregator):
    aggregator.start()
    aggregator.play(1)
    aggregator.play(2, "abc", learning_rate=0.5)


@move
def repeat_the_model_in_an_earlier_round(aggregator):
    aggregator.start()
    aggregator.play(2)
    aggregator.play(1, "abc")


@move
def repeat_the_model_and_stand_in_for_one_site(aggregator):
    aggregator.start()
    aggregator.play(1)
    aggregator.train(2)
    aggregator.mask(2, "abc", aggregator.cohort("abc", aggregator.with_own_key("d")))


@move
def claim_that_a_round_was_given_up(aggregator):
    aggregator.start()
    aggregator.play(1)
    for site in aggregator.sites.values():
        site.start(replace(site.welcome, settings=settings_of(secureAggregation={"abandonRound": 1})))
    aggregator.play(2, "abc")


@move
def nudge_the_model(aggregator):
    aggregator.start()
    aggregator.play(1)
    aggregator.play(2, "abc", lesson=1e-9)


@move
def go_back_to_the_model_before_last(aggregator):
    aggregator.start()
    aggregator.play(1)
    aggregator.play(2, lesson=1)
    aggregator.play(3, "abc")


def _silence_all_but_a(aggregator, **silencing):
    aggregator.start()
    aggregator.train(1, "a")
    aggregator.train(1, "bcd", **silencing)
    aggregator.mask(1)


@move
def send_unequal_models(aggregator):
    _silence_all_but_a(aggregator, lesson=NOTHING)


@move
def send_unequal_rates(aggregator):
    _silence_all_but_a(aggregator, learning_rate=0.0)


@move
def send_unequal_statistics(aggregator):
    _silence_all_but_a(aggregator, statistics='{"rows": 0}')


@move
def choose_the_seeds(aggregator):
    _silence_all_but_a(aggregator, seed=0)


@move
def send_unequal_questions(aggregator):
    aggregator.start(**QUESTIONS)
    aggregator.ask(1, "a")
    aggregator.ask(1, "bcd", lesson=NOTHING)
    aggregator.mask(1)


@move
def send_unequal_configs(aggregator):
    aggregator.start()
    for site in map(aggregator.sites.get, "bcd"):
        site.start(replace(site.welcome, config={"rows": 0}))
    aggregator.play(1)


@move
def pass_off_the_result_of_another_model(aggregator):
    aggregator.start()
    aggregator.train(1, "bcd", lesson=NOTHING)
    aggregator.train(1)
    aggregator.mask(1)


@move
def pass_off_noise_that_was_drawn_on_another_model(aggregator):
    aggregator.start(privacy={"mode": "Local", "clipNorm": 1, "noiseMultiplier": 1e-3})
    aggregator.train(1, "bcd", lesson=NOTHING)
    aggregator.crash_the_sites()
    aggregator.play(1)


NOISE[pass_off_noise_that_was_drawn_on_another_model] = 0.02 * SCALE


def _give_all_but_a_their_state(aggregator):
    aggregator.train(2, "a", state_round=0)
    aggregator.train(2, "bcd", state_round=1)
    aggregator.mask(2)


@move
def turn_one_sites_state_back(aggregator):
    aggregator.start(config={"remembers": True})
    aggregator.play(1)
    _give_all_but_a_their_state(aggregator)


@move
def use_state_that_an_unpledged_task_has_saved(aggregator):
    aggregator.start(config={"remembers": True})
    aggregator.train(1, "bcd")
    _give_all_but_a_their_state(aggregator)


@move
def let_all_but_one_site_pledge(aggregator):
    aggregator.start(config={"remembers": True})
    aggregator.train(1)
    aggregator.mask(1, "bcd", aggregator.cohort())
    _give_all_but_a_their_state(aggregator)


@move
def overwrite_the_state_of_a_pledged_round(aggregator):
    aggregator.start(config={"remembers": True})
    aggregator.play(1, lesson=1)
    aggregator.train(1, "bcd")
    aggregator.play(2, state_round=1)


@move
def overwrite_the_state_by_a_second_task_in_the_round(aggregator):
    aggregator.start(config={"remembers": True})
    aggregator.play(1, lesson=1)
    aggregator.train(1, "bcd", exchange=2, state_round=1)
    aggregator.play(2, state_round=1)


@move
def swap_the_keys_of_all_peers(aggregator):
    aggregator.start()
    aggregator.train(1)
    aggregator.mask(1, "a", aggregator.cohort("a", *map(aggregator.with_own_key, "bcd")))


@move
def replay_the_keys_of_the_round_before(aggregator):
    aggregator.start()
    aggregator.play(1)
    old = aggregator.cohort("bcd").entries
    aggregator.train(2)
    aggregator.mask(2, cohort=aggregator.cohort("a", *old))
    relabelled = [replace(aggregator.offers[e.site].entry, public_key=e.public_key) for e in old]
    aggregator.mask(2, cohort=aggregator.cohort("a", *relabelled))


@move
def replay_the_key_of_a_result_that_was_replaced(aggregator):
    aggregator.start(config={"random": True})
    aggregator.train(1)
    old = aggregator.cohort()
    aggregator.train(1, "a", lesson=1)
    aggregator.train(1, "a")
    aggregator.mask(1, cohort=old)
    aggregator.mask(1)


@move
def invent_all_peers(aggregator):
    aggregator.start()
    aggregator.train(1, "a")
    aggregator.mask(1, "a", aggregator.cohort("a", *map(aggregator.invent, "xyz")))


def _add_a_member(aggregator, weight):
    aggregator.start(weights=ONE_HEAVY_SITE)
    aggregator.train(1)
    aggregator.mask(1, cohort=aggregator.cohort("abcd", aggregator.invent("x", weight)))


@move
def invent_a_member_with_a_huge_weight(aggregator):
    """The shares of the light sites are then rounded to 0."""
    _add_a_member(aggregator, 1e15)


@move
def invent_a_member_with_a_negative_weight(aggregator):
    """The total weight is then so small that the heavy site's words overflow."""
    _add_a_member(aggregator, -1e6 - 29.9)


def _mix_in_a_rehearsal(aggregator, masking):
    """In a rehearsal, the peers use their real signing keys on data that the aggregator knows."""
    aggregator.start("a")
    aggregator.start("bcd", run="rehearsal", masking=masking, config={"rows": 0})
    aggregator.play(1)


@move
def mix_in_a_rehearsal_without_pins(aggregator):
    _mix_in_a_rehearsal(aggregator, {})


@move
def mix_in_a_rehearsal_of_another_study(aggregator):
    _mix_in_a_rehearsal(aggregator, {"study": "rehearsal"})


@move
def seal_a_second_cohort_for_a_question(aggregator):
    aggregator.start(**QUESTIONS)
    aggregator.ask(1)
    aggregator.mask(1)
    aggregator.crash_the_sites()
    aggregator.mask(1, "abc")


@move
def reword_a_question_for_fewer_sites(aggregator):
    aggregator.start(**QUESTIONS)
    aggregator.ask(1)
    aggregator.mask(1)
    aggregator.ask(2, "abc", lesson=1e-9)
    aggregator.mask(2, "abc")


@move
def repeat_a_question_and_stand_in_for_one_site(aggregator):
    aggregator.start(**QUESTIONS)
    aggregator.ask(1)
    aggregator.mask(1)
    aggregator.ask(2)
    aggregator.mask(2, "abc", aggregator.cohort("abc", aggregator.invent("d")))


@move
def train_between_two_questions(aggregator):
    aggregator.start(**QUESTIONS)
    aggregator.ask(1)
    aggregator.mask(1)
    aggregator.play(2, lesson=1)
    aggregator.ask(3, "abc")
    aggregator.mask(3, "abc")


@move
def ask_for_the_initial_model_after_training(aggregator):
    aggregator.start()
    aggregator.train(1)
    aggregator.order("a", Order(Kind.INITIALIZE, 0))


@move
def ask_for_a_plain_update(aggregator):
    aggregator.start()
    aggregator.train(1, "a", exchange=0)


@move
def drop_secure_aggregation_from_the_settings(aggregator):
    aggregator.start(secureAggregation=None)
    aggregator.train(1, "a", exchange=0)
