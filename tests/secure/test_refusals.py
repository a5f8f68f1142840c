"""Each reason for which a site refuses a task or a cohort, and for which the aggregator seals none."""

import contextlib
import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from fedkeel import limits
from fedkeel.collaborator.secure.files import MaskingFiles
from fedkeel.collaborator.secure.turns import LOCK
from fedkeel.masking import vectors
from fedkeel.masking.acceptance import objection_of, objection_of_all
from fedkeel.masking.signatures import fingerprint, signed
from fedkeel.pki.keys import new_key, public_part
from fedkeel.protocol.cohorts import Cohort, Offer, Step, SumInfo
from fedkeel.protocol.tasks import Kind, Order, Outcome, Report
from fedkeel.workflows.secure.choosing import choose_cohort
from tests.builders import QUESTIONS, wait_until
from tests.secure.arithmetic import bundle_of, cohort_of, entry_of
from tests.secure.scripted import Aggregator, Pupil, model_for, settings_of, words_of

KEYS = {site: new_key() for site in "abcd"}
ROWS = SumInfo("rows", (2,), "float32")
MASK = Order(Kind.MASK, 1, exchange=1)


def pinning(site, key=None, **fields):
    """Return the signed entry of a site that requires the other three."""
    pins = {peer: fingerprint(public_part(KEYS[peer])) for peer in KEYS if peer != site}
    return signed(replace(entry_of(site), **{"pins": pins, "min_peers": 3, **fields}), key or KEYS[site])


A, B, C, D = map(pinning, "abcd")
LENIENT_A = pinning("a", min_peers=2)
X, Y, Z = map(entry_of, "xyz")


def assert_says(found, words):
    if words is None:
        assert found is None
    else:
        assert words in found


@pytest.mark.parametrize(
    ("entries", "min_sites", "words"),
    [
        ((X, Y, Z), 3, None),
        ((X, Y, Y, Z), None, "does not name each site once, in order"),
        ((X, Z, Y), None, "does not name each site once, in order"),
        ((X, Y, Z), 4, "minSites is 4, and the cohort has only 3 sites"),
        ((), None, "needs 3 sites with a weight above 0 to hide them, and it has none"),
        ((X, Y), None, "needs 3 sites with a weight above 0"),
        ((X, Y, replace(Z, weight=0)), None, "needs 3 sites with a weight above 0"),
        ((X, Y, replace(Z, weight=1e18)), None, None),
        ((X, Y, replace(Z, weight=1.1e18)), None, "a weight in the cohort is out of range"),
        ((X, Y, replace(Z, weight=-1)), None, "a weight in the cohort is out of range"),
        ((X, Y, replace(Z, weight=np.nan)), None, "a weight in the cohort is out of range"),
        ((X, Y, replace(Z, task="1")), None, "x has worked with another input or other settings than z"),
    ],
)
def test_cohorts_that_no_site_accepts(entries, min_sites, words):
    assert_says(objection_of_all(Cohort(entries), min_sites), words)


def test_a_cohort_has_at_most_a_thousand_sites():
    entries = cohort_of([1] * 1001).entries
    assert objection_of_all(Cohort(entries[:-1]), None) is None
    assert "more than 1000 sites" in objection_of_all(Cohort(entries), None)


@pytest.mark.parametrize(
    "entry",
    [A, replace(X, task="1"), replace(X, weight=2), replace(X, previous="1"), replace(Y, site="x")],
    ids=["none", "task", "weight", "previous", "key"],
)
def test_a_site_refuses_a_wrong_entry_for_itself(entry):
    assert "does not have the result that x holds" in objection_of(Offer(X), Cohort((entry, Y, Z)))


@pytest.mark.parametrize(
    ("own", "common", "fits"),
    [
        ((ROWS,), (ROWS,), True),
        ((ROWS,), (replace(ROWS, type="float64"),), True),
        ((ROWS,), (replace(ROWS, type="integer"),), False),
        ((ROWS,), (replace(ROWS, shape=(1, 2)),), False),
        ((ROWS,), (replace(ROWS, name="cows"),), False),
        ((ROWS,), (), False),
        ((), (ROWS,), False),
    ],
)
def test_a_site_refuses_sums_that_do_not_hold_its_own(own, common, fits):
    words = None if fits else "does not have the sums that x holds"
    assert_says(objection_of(Offer(X, own), Cohort((X, Y, Z), common)), words)


@pytest.mark.parametrize(
    ("sums", "given"), [((), "has trained this very model"), ((ROWS,), "has answered the earlier questions")]
)
def test_a_site_refuses_other_members_than_it_is_bound_to(sums, given):
    objection = objection_of(Offer(X, sums, members=tuple("wxyz")), Cohort((X, Y, Z), sums))
    assert f"x {given} with other sites, so the difference of the two sums would give w away" in objection


@pytest.mark.parametrize(
    ("own", "others", "words"),
    [
        (A, [D], None),
        (A, [D, X], None),
        (A, [], "a needs 3 of its pinned peers, but d is not in the cohort"),
        (A, [entry_of("d")], "the site.yaml of d does not pin a"),
        (A, [pinning("d", pins={"b": D.pins["b"]}, min_peers=1)], "the site.yaml of d does not pin a"),
        (A, [pinning("d", KEYS["c"])], "d has not signed with the key that a pins"),
        (A, [replace(D, public_key=X.public_key)], "d has not signed with the key that a pins"),
        (A, [replace(D, signature="")], "d has not signed with the key that a pins"),
        (A, [replace(D, signer="no key")], "d has not signed with the key that a pins"),
        (A, [replace(D, signer="3000")], "d has not signed with the key that a pins"),
        (A, [pinning("d", study="rehearsal")], "the site.yaml of d names another study"),
        (A, [pinning("d", weight=0)], "d has a weight of 0"),
        (A, [pinning("d", previous="1")], "a and d did not last take part in the same sum"),
        (A, [pinning("d", previous="1", min_peers=2)], None),
        (A, [D, entry_of("x", 2**20 - 4)], None),
        (A, [D, entry_of("x", 2**20 - 3)], "a has less than a millionth of the cohort's weight"),
        (LENIENT_A, [], None),
        (LENIENT_A, [pinning("d", weight=0)], None),
        (LENIENT_A, [pinning("d", previous="1")], None),
        (LENIENT_A, [entry_of("d")], "a cannot tell d from a stand-in: the site.yaml of d does not pin a"),
        (LENIENT_A, [pinning("d", KEYS["c"])], "a cannot tell d from a stand-in: d has not signed"),
        (LENIENT_A, [pinning("d", study="rehearsal")], "a cannot tell d from a stand-in"),
    ],
)
def test_cohorts_that_a_site_with_pins_refuses(own, others, words):
    assert_says(objection_of(Offer(own), Cohort((own, B, C, *others))), words)


def test_a_site_goes_by_its_own_pins_and_not_by_those_in_the_cohort():
    assert "a needs 3 of its pinned peers" in objection_of(Offer(A), Cohort((entry_of("a"), X, Y)))


def test_sums_have_no_shares_so_any_weight_will_do():
    assert objection_of(Offer(A, (ROWS,)), Cohort((A, B, C, D, entry_of("x", 1e18)), (ROWS,))) is None


def choose(offers, min_sites=None):
    """`offers` has an Offer, an Entry or, for a site that has failed, None."""
    order = Order(Kind.TRAIN, 1, exchange=1)
    reports = {}
    for site, offer in offers.items():
        whole = offer if isinstance(offer, Offer | None) else Offer(offer)
        reports[site] = Report(order, Outcome.OK if offer else Outcome.EXCEPTION, offer=whole)
    return choose_cohort(reports, min_sites)


XYZ = {"x": X, "y": Y, "z": Z}


@pytest.mark.parametrize(
    ("offers", "min_sites", "words"),
    [
        ({"w": X, **XYZ}, 3, "the entry of w has another site's name"),
        ({"w": None, **XYZ}, None, "minSites is 4, and the cohort has only 3 sites"),
        ({"w": None}, 3, "minSites is 3, and the cohort has only 0 sites"),
        ({"w": entry_of("w", 0), **XYZ}, None, "it takes 4 updates, and that of w has a weight of 0"),
        (XYZ | {"z": replace(Z, task="1")}, None, "another input or other settings"),
        ({"a": A, "b": B, "c": C}, 3, "a needs 3 of its pinned peers, but d is not in the cohort"),
        (XYZ | {"x": Offer(X, members=tuple("wxyz"))}, 3, "would give w away"),
        (XYZ | {"z": replace(Z, study="s" * limits.MAX_COHORT_BYTES)}, None, "have them pin fewer peers"),
    ],
)
def test_the_aggregator_seals_no_cohort_that_a_site_would_refuse(offers, min_sites, words):
    ending = choose(offers, min_sites)
    assert ending.reason == "CohortRefused"
    assert words in ending.message


@pytest.mark.parametrize(
    ("offers", "min_sites"),
    [
        ({"w": None, **XYZ}, 3),
        ({"w": entry_of("w", 0), **XYZ}, 3),
        ({"w": entry_of("w"), **XYZ, "x": Offer(X, members=tuple("xyz"))}, None),
    ],
    ids=["failed", "no weight", "not in the binding cohort"],
)
def test_the_aggregator_leaves_out_a_site_that_cannot_be_a_member(offers, min_sites):
    assert choose(offers, min_sites) == Cohort((X, Y, Z))


def answers(last):
    return {"x": Offer(X, (replace(ROWS, type="integer"),)), "y": Offer(Y, (ROWS,)), "z": Offer(Z, last)}


def test_the_aggregator_chooses_the_widest_type_of_each_sum():
    assert choose(answers((replace(ROWS, type="integer"),))).sums == (ROWS,)


@pytest.mark.parametrize("last", [(), (replace(ROWS, shape=(3,)),), (ROWS, replace(ROWS, name="total"))])
def test_the_aggregator_seals_no_sums_that_do_not_add(last):
    ending = choose(answers(last))
    assert ending.reason == "SumsDoNotAdd"
    assert "at z" in ending.message


@pytest.fixture
def aggregator(tmp_path):
    with contextlib.closing(Aggregator(tmp_path, {"study": "heart"})) as aggregator:
        yield aggregator


@contextlib.contextmanager
def refused(aggregator, words):
    """Nothing has been refused before the block. In it, site a refuses one task, and nothing is uploaded."""
    assert aggregator.refusals == []
    uploads = len(aggregator.uploads)
    yield
    ((site, message),) = aggregator.refusals
    assert site == "a"
    assert words in message
    assert len(aggregator.uploads) == uploads
    aggregator.refusals.clear()


def files_of(aggregator):
    return MaskingFiles(aggregator.sites["a"].folder)


def only_file(aggregator, folder):
    (path,) = (aggregator.sites["a"].folder / folder).iterdir()
    return path


def test_a_site_that_requires_masks_refuses_a_federation_without_them(aggregator):
    aggregator.start("a", masking={}, secureAggregation=None)
    with refused(aggregator, "this site requires spec.secureAggregation"):
        aggregator.train(1, "a", exchange=0)


def test_a_site_with_pins_refuses_settings_that_it_has_not_agreed_to(aggregator):
    aggregator.start("a")
    site = aggregator.sites["a"]
    site.start(replace(site.welcome, settings=settings_of(secureAggregation={"maxChange": 2**52})))
    with refused(aggregator, "and this site has agreed to sha256:"):
        aggregator.train(1, "a")

    site.file = site.file.model_copy(update={"settings_digest": None})
    site.start()
    with refused(aggregator, "site.yaml pins peers, so it needs settingsDigest too"):
        aggregator.train(1, "a")


def test_a_site_with_pins_refuses_a_federation_that_gives_up_a_round_without_it(aggregator):
    aggregator.start("a", secureAggregation={"abandonRound": 1})
    with refused(aggregator, "add 1 to secureAggregation.abandonRound in site.yaml"):
        aggregator.train(2, "a")


@pytest.mark.parametrize("order", [MASK, Order(Kind.TRAIN, 1, exchange=1)], ids=str)
def test_a_site_masks_nothing_unless_the_settings_provide_for_it(aggregator, order):
    aggregator.start("a", masking={}, secureAggregation=None)
    site = aggregator.sites["a"]
    site.file = site.file.model_copy(update={"secure_aggregation": None})
    site.start()
    with refused(aggregator, "do not provide for secure aggregation"):
        aggregator.order("a", order)


@pytest.mark.parametrize("kind", [Kind.TRAIN, Kind.ANSWER, Kind.DESCRIBE, Kind.GROW, Kind.SUBMIT])
def test_no_result_leaves_without_a_mask(aggregator, kind):
    aggregator.start("a", masking={})
    with refused(aggregator, "would send a result with no mask"):
        aggregator.order("a", Order(kind, 1), bundle_of(model_for(0)))


def test_the_initial_model_leaves_only_before_training(aggregator):
    aggregator.start("a", masking={})
    assert aggregator.order("a", Order(Kind.INITIALIZE, 0)).has_tensors
    aggregator.train(1, "a")
    aggregator.crash_the_sites()
    with refused(aggregator, "making the initial model would send a result with no mask"):
        aggregator.order("a", Order(Kind.INITIALIZE, 0))


def test_a_change_above_max_change_is_not_held_and_yet_counts_as_training(aggregator):
    aggregator.start("a", masking={})
    with refused(aggregator, "raise spec.secureAggregation.maxChange"):
        aggregator.train(1, "a", learning_rate=2.0**22)
    assert files_of(aggregator).held_steps() == []
    with refused(aggregator, "would send a result with no mask"):
        aggregator.order("a", Order(Kind.INITIALIZE, 0))


@pytest.mark.parametrize(
    ("round", "fields", "words"),
    [
        (-1, {}, "no run has a round -1"),
        (limits.MAX_ROUNDS + 1, {}, "no run has a round 1000001"),
        (1, {"score_tuned": True}, "do not provide for scores of the site's own model"),
        (1, {"exchange": 2}, "the learner does one task in a round"),
        (1, {"state_round": 1}, "the learner does one task in a round"),
        (1, {"seed": 1}, "the task's seed does not follow from the federation's"),
    ],
)
def test_orders_that_no_site_works_on(aggregator, round, fields, words):
    aggregator.start("a", masking={})
    with refused(aggregator, words):
        aggregator.train(round, "a", **fields)


def test_a_pledged_round_gets_no_other_task_and_no_other_cohort(aggregator):
    aggregator.start(masking={})
    aggregator.play(1)
    aggregator.crash_the_sites()
    with refused(aggregator, "this site has pledged round 1, so it does not work on that again"):
        aggregator.train(1, "a", lesson=1)
    with refused(aggregator, "this site has pledged round 1 to another cohort"):
        aggregator.mask(1, "a", aggregator.cohort("abc"))
    aggregator.mask(1, "a", aggregator.cohort())
    assert np.array_equal(words_of(aggregator.uploads[-1]), words_of(aggregator.uploads[0]))


def test_a_site_does_not_go_back_behind_a_pledge(aggregator):
    aggregator.start(masking={})
    aggregator.train(2)
    later = aggregator.cohort()
    aggregator.train(1)
    aggregator.mask(2, cohort=later)
    with refused(aggregator, "this site has pledged round 2, so it does not go back to round 1"):
        aggregator.mask(1, "a", aggregator.cohort())
    with refused(aggregator, "this site has pledged round 2, so it does not go back to round 1"):
        aggregator.train(1, "a", lesson=1)


def test_a_site_with_pins_refuses_a_result_from_before_its_last_pledge(aggregator):
    aggregator.start()
    aggregator.train(2)
    later = aggregator.cohort()
    aggregator.play(1)
    with refused(aggregator, "this site has made another pledge since it worked on round 2"):
        aggregator.mask(2, "a", later)


def test_a_site_answers_no_question_after_it_has_masked_an_update(aggregator):
    aggregator.start(masking={}, **QUESTIONS)
    aggregator.play(1)
    with refused(aggregator, "no run asks questions after training"):
        aggregator.ask(2, "a")


def test_a_site_with_pins_refuses_other_state_than_its_pledges_have_left(aggregator):
    aggregator.start(config={"remembers": True})
    aggregator.play(1)
    with refused(aggregator, "the state of round 0, and this site's pledges have left that of round 1"):
        aggregator.train(2, "a", state_round=0)


def test_a_round_that_site_yaml_gives_up_is_refused_and_binds_no_longer(aggregator):
    aggregator.start(config={"remembers": True}, masking={"minPeers": 2})
    aggregator.play(1)
    for name in "abc":
        aggregator.sites[name].edit(abandonRound=1)
    with refused(aggregator, "site.yaml gives up round 1; set spec.secureAggregation.abandonRound"):
        aggregator.train(1, "a")
    with refused(aggregator, "site.yaml gives up round 1; set spec.secureAggregation.abandonRound"):
        aggregator.mask(1, "a", aggregator.cohort())
    aggregator.play(2, "abc", state_round=0)
    assert aggregator.refusals == []


def test_a_site_with_pins_sends_no_noise_that_it_drew_for_another_model(aggregator):
    aggregator.start("a", privacy={"mode": "Local", "clipNorm": 1, "noiseMultiplier": 1})
    aggregator.train(1, "a")
    with refused(aggregator, "this site has released round 1 for another model"):
        aggregator.train(1, "a", lesson=1)


def test_a_site_applies_the_rules_for_cohorts_and_pledges_nothing_that_it_refuses(aggregator):
    aggregator.start(masking={}, secureAggregation={"minSites": 4})
    aggregator.train(1)
    with refused(aggregator, "minSites is 4, and the cohort has only 3 sites"):
        aggregator.mask(1, "a", aggregator.cohort("abc"))
    with refused(aggregator, "a weight in the cohort is out of range"):
        aggregator.mask(1, "a", aggregator.cohort("abcd", aggregator.invent("x", -39)))
    with refused(aggregator, "the cohort does not have the result that a holds"):
        aggregator.mask(1, "a", aggregator.cohort("bcd", aggregator.with_own_key("a")))
    assert files_of(aggregator).pledged_steps() == []


@pytest.mark.parametrize("key", ["00" * 32, "ab", "no key"], ids=["of low order", "short", "not hex"])
def test_a_site_refuses_a_key_that_cannot_be_used(aggregator, key):
    aggregator.start("abc", masking={})
    aggregator.train(1, "abc")
    with refused(aggregator, "has a key that cannot be used"):
        aggregator.mask(1, "a", aggregator.cohort("abc", replace(aggregator.invent("x"), public_key=key)))


def test_a_site_refuses_a_mask_task_without_a_cohort_or_with_another_model(aggregator):
    aggregator.start(masking={})
    aggregator.train(1)
    with refused(aggregator, "the cohort cannot be read"):
        aggregator.order("a", MASK, bundle_of(model_for(0)))
    with refused(aggregator, "the model is not the one that this site has trained in round 1"):
        aggregator.order("a", MASK, bundle_of(model_for(1)), cohort=aggregator.cohort())


@pytest.mark.parametrize("harm", [lambda path: path.unlink(), lambda path: path.write_bytes(b"junk")])
def test_a_lost_result_of_a_pledged_round_is_not_made_again(aggregator, harm):
    aggregator.start(masking={})
    aggregator.play(1)
    harm(only_file(aggregator, "held"))
    with refused(aggregator, "the result of round 1 is missing or damaged"):
        aggregator.mask(1, "a", aggregator.cohort())
    with refused(aggregator, "so it does not work on that again"):
        aggregator.train(1, "a")


def test_a_damaged_pledge_is_not_taken_for_none(aggregator):
    aggregator.start(masking={})
    aggregator.play(1)
    only_file(aggregator, "pledges").write_bytes(b"")
    with refused(aggregator, "is damaged; restore it"):
        aggregator.mask(1, "a", aggregator.cohort("abc"))
    with refused(aggregator, "is damaged; restore it"):
        aggregator.train(2, "a")


def test_a_site_does_not_put_one_mask_on_two_encodings(aggregator, monkeypatch):
    aggregator.start(masking={})
    aggregator.play(1)
    monkeypatch.setattr("fedkeel.masking.changes.share_of", lambda weight, cohort: 0.2501)
    with refused(aggregator, "this site has encoded its result of round 1 otherwise before"):
        aggregator.mask(1, "a", aggregator.cohort())


def test_of_two_copies_of_a_site_that_mask_at_once_only_the_first_uploads(aggregator, monkeypatch):
    aggregator.start(masking={})
    aggregator.train(1)
    first = aggregator.sites["a"]
    aggregator.start("a", masking={})
    encode = vectors.encode_update

    def let_the_first_copy_pledge(*arguments):
        monkeypatch.undo()
        report, _ = first.do(MASK, bundle_of(model_for(0)), "", aggregator.cohort("abc"))
        assert report.has_tensors
        return encode(*arguments)

    monkeypatch.setattr(vectors, "encode_update", let_the_first_copy_pledge)
    with refused(aggregator, "this site has pledged round 1 to another cohort"):
        aggregator.mask(1, "a", aggregator.cohort())


@pytest.mark.parametrize("weight", [10, 0])
def test_two_copies_of_a_site_that_train_at_once_offer_one_result(aggregator, monkeypatch, weight):
    config = {"random": True, "weight": weight}
    aggregator.start("a", masking={}, config=config)
    train = Pupil.train
    offers = []

    def let_a_second_copy_finish(*arguments):
        monkeypatch.undo()
        aggregator.start("a", masking={}, config=config)
        aggregator.train(1, "a")
        offers.append(aggregator.offers.pop("a"))
        return train(*arguments)

    monkeypatch.setattr(Pupil, "train", let_a_second_copy_finish)
    aggregator.train(1, "a")
    assert offers == [aggregator.offers["a"]]
    assert files_of(aggregator).held_steps() == [Step(1, 1)]


TAKE_THE_LOCK = """
import fcntl, sys
file = open(sys.argv[1], "ab")
fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
print("locked", flush=True)
sys.stdin.read()
"""


def another_copy(aggregator):
    """Start a process that keeps site a's lock until its input is closed. It fails if the lock is taken."""
    command = [sys.executable, "-IS", "-c", TAKE_THE_LOCK, aggregator.sites["a"].folder / LOCK]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


@pytest.mark.parametrize(("owner", "work"), [(Pupil, "train"), (vectors, "encode_update")])
def test_a_site_with_pins_keeps_another_copy_out_while_it_works(aggregator, monkeypatch, owner, work):
    aggregator.start()
    real = getattr(owner, work)
    outputs = []

    def try_the_lock_first(*arguments):
        monkeypatch.undo()
        outputs.append(another_copy(aggregator).communicate()[0])
        return real(*arguments)

    monkeypatch.setattr(owner, work, try_the_lock_first)
    aggregator.play(1)
    assert b"BlockingIOError" in outputs[0]
    assert another_copy(aggregator).communicate()[0] == b"locked\n"


def test_a_site_with_pins_waits_for_another_copy_and_says_so(aggregator, monkeypatch):
    aggregator.start("a")
    monkeypatch.setattr("sys.stdout", output := io.StringIO())
    with ThreadPoolExecutor(1) as thread, another_copy(aggregator) as other:
        assert other.stdout.readline() == b"locked\n"
        training = thread.submit(aggregator.train, 1, "a")
        wait_until(lambda: "Waiting for another copy of this site" in output.getvalue())
        assert files_of(aggregator).held_steps() == []
        other.kill()
        training.result()
    assert files_of(aggregator).held_steps() == [Step(1, 1)]
