"""What a site approves, refuses and asks about again."""

import pytest

from fedkeel import limits
from fedkeel.collaborator.account import Account, BudgetSpent
from fedkeel.collaborator.data_account import local_updates
from fedkeel.consortium.messages import Verdict
from fedkeel.consortium.offers import Offer, Offers
from fedkeel.spec.loader import ManifestError
from fedkeel.standing.budgets import account_for
from fedkeel.standing.choices import choose
from fedkeel.standing.judging import judge
from fedkeel.standing.keys import Membership
from fedkeel.standing.run import ApprovedRunPolicy, Job
from tests.standing.offering import ANY_RUN, LOCAL, MEMBERS, offer

MASKED = {"secureAggregation": {}}
FOUR = {"sites": [*MEMBERS, "turin"]}
LIMITED = {"privacy": {"maxEpsilon": 4.5}}
"""This affords three updates under LOCAL, and not four."""
SETTABLE = {"settable": ["step"]}


def case_of(folder, offered):
    # An offer reaches a site as JSON.
    [case] = judge(folder.load(), [Offer.model_validate_json(offered.to_json())])
    return case


def decide(folder, offered, verdict=Verdict.APPROVED):
    choose(folder.load(), offered.federation, offered, case_of(folder, offered).proposal.subject, verdict)


def spend(folder, offered, updates):
    proposal = case_of(folder, offered).proposal
    steps = local_updates(LOCAL["noiseMultiplier"], updates)
    account_for(proposal).charge(1, steps)
    Account(proposal.folder).charge(1, lambda _: steps)


def pins(folder):
    others = dict.fromkeys(("basel", "lyon"), f"sha256:{'0' * 64}")
    folder.write().load().signing_key().fingerprint()
    return {"secureAggregation": {"peers": others}}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"rounds": 50}),
        ({}, {"runId": "again", "origin": "another"}),
        ({}, {"participation": {"minResults": 2, "deadlineSeconds": 60}}),
        ({}, {"suspend": True, "aggregator": {"image": "newer"}}),
        (FOUR, {}),
        (MASKED, {"secureAggregation": {"abandonRound": 1}}),
        ({"learner": {"config": {"step": None}}},) * 2,
    ],
)
def test_an_approval_holds_across(folder, before, after):
    folder.write(learner=SETTABLE)
    decide(folder, offer(**before))
    assert case_of(folder, offer(**after)).verdict == "Approved"


@pytest.mark.parametrize(
    ("before", "after", "part"),
    [
        ({}, FOUR, "the other sites"),
        (FOUR | MASKED, MASKED, "the other sites"),
        (MASKED, {}, "the settings"),
        (MASKED, MASKED | {"participation": {"deadlineSeconds": 1}}, "the participation"),
        ({}, {"evaluation": {"crossSite": True}}, "the settings"),
        ({}, {"seed": 1}, "the seed"),
        ({"learner": {"config": {"step": 1}}}, {"learner": {"config": {"step": True}}}, "the config"),
        ({}, {"workflow": {"type": "Evaluate"}}, "the workflow"),
        ({}, {"sites": ["basel", "lyon", {"name": "zurich", "tasks": ["Train"]}]}, "the tasks"),
        ({}, {"learner": {"learningRate": 0.1}}, "the aggregator's settings"),
        ({}, {"tracking": {"mlflow": {"uri": "http://mlflow.invalid"}}}, "the aggregator's settings"),
        ({"privacy": LOCAL | {"mode": "Central"}}, {}, "the aggregator's settings"),
    ],
)
def test_an_edit_of_the_run_asks_again(folder, before, after, part):
    folder.write(learner=SETTABLE)
    decide(folder, offer(**before))
    case = case_of(folder, offer(**after))
    assert case.verdict == "Pending"
    assert part in case.reason
    assert case.proposal.subject.code != case_of(folder, offer(**before)).proposal.subject.code


def test_an_edit_of_site_yaml_asks_again_unless_it_is_of_the_limit(folder):
    run = offer(privacy=LOCAL)
    decide(folder.write(data=LIMITED), run)
    assert case_of(folder.write(data={"privacy": {"maxEpsilon": 9}}, maxRuns=5), run).verdict == "Approved"
    assert (
        "the data set's entry" in case_of(folder.write(data=LIMITED | {"config": {"file": "b"}}), run).reason
    )
    assert "the learner's entry" in case_of(folder.write(data=LIMITED, learner={"metrics": []}), run).reason


def test_an_approval_is_for_one_federation(folder):
    decide(folder.write(), offer("heart"))
    assert case_of(folder, offer("lung")).verdict == "Pending"


@pytest.mark.parametrize(
    ("rule", "fitting", "other"),
    [
        ({"secureAggregation": True}, MASKED, {}),
        ({"privacy": "Local"}, {"privacy": LOCAL}, {"privacy": LOCAL | {"mode": "Central"}}),
        ({"privacy": "Record"}, {"privacy": LOCAL | {"mode": "Record"}}, {"privacy": LOCAL}),
        ({"workflows": ["Statistics"]}, {"workflow": {"type": "Statistics"}}, {}),
        ({"workflows": ["Train"]}, {}, {"statistics": {}}),
        ({"members": list(MEMBERS)}, {}, FOUR),
        ({"members": ["basel", "lyon"]}, {}, {"sites": ["basel", "zurich"]}),
    ],
)
def test_a_rule_approves_what_fits_it(folder, rule, fitting, other):
    folder.write(approve=[{"learner": "counter"} | rule])
    assert case_of(folder, offer(**fitting)).by == "rule 1 of site.yaml"
    assert case_of(folder, offer(**other)).verdict == "Pending"


def test_a_rule_is_for_one_learner(folder):
    learners = [
        {"name": name, "entrypoint": "learners:Counter", "data": "patients"} for name in ("counter", "b")
    ]
    folder.write(learners=learners, approve=ANY_RUN)
    assert case_of(folder, offer(learner={"name": "b"})).verdict == "Pending"


def test_no_rule_overrules_a_person_who_has_declined(folder):
    decide(folder.write(approve=ANY_RUN), offer(), Verdict.DECLINED)
    assert case_of(folder, offer(rounds=9, origin="another")).verdict == "Declined"
    assert case_of(folder, offer(seed=1)).verdict == "Pending"
    (folder.state / "decisions/heart.json").write_text("{")
    assert case_of(folder, offer()).verdict == "Declined"


def test_a_site_with_pinned_peers_gives_up_a_round_only_if_a_person_agrees(folder):
    folder.write(data=pins(folder), approve=ANY_RUN)
    giving_up = offer(secureAggregation={"abandonRound": 2})
    assert case_of(folder, giving_up).verdict == "Pending"
    decide(folder, giving_up)
    for offered in (giving_up, offer(**MASKED)):
        proposal = case_of(folder, offered).proposal
        policy = ApprovedRunPolicy(Job.of(proposal, Membership.model_construct(address="", key="")))
        assert policy.masking_terms(proposal.welcome).own.abandon_round == [2]
    assert (
        case_of(folder, offer(origin="another", secureAggregation={"abandonRound": 2})).verdict == "Pending"
    )


@pytest.mark.parametrize(
    ("site", "run", "reason"),
    [
        ({}, {"learner": {"name": "other"}}, "no learner named other; it offers counter"),
        (
            {},
            {"learner": {"config": {"file": "/etc/passwd"}}},
            "sets 'file', which this site lets no run set",
        ),
        ({"learner": {"codeHash": f"sha256:{'0' * 64}"}}, {}, "does not have its codeHash"),
        ({"learner": {"entrypoint": "absent:build"}}, {}, "cannot find the code"),
        ({"data": {"secureAggregation": {}}}, {}, "requires spec.secureAggregation"),
        ({"data": LIMITED}, {}, "requires spec.privacy with mode Local"),
        ({"data": LIMITED}, {"workflow": {"type": "Statistics"}}, "list it under withoutPrivacy"),
        (
            {"data": LIMITED | {"withoutPrivacy": ["Evaluate"]}},
            {"workflow": {"type": "Evaluate"}, "statistics": {}},
            "Statistics has no noise",
        ),
        ({"data": LIMITED}, {"privacy": LOCAL, "rounds": 4}, "the limit is 4.5; lower rounds"),
        (
            {"data": {"privacy": {"mode": "Record", "maxEpsilon": 8}}},
            {"privacy": LOCAL | {"mode": "Record"}},
            "set privacy.maxEpsilon",
        ),
    ],
)
def test_site_yaml_refuses_whatever_a_rule_says(folder, site, run, reason):
    case = case_of(folder.write(**site, approve=ANY_RUN), offer(**run))
    assert case.verdict == "Refused"
    assert reason in case.reason


def test_a_site_with_pinned_peers_refuses_a_run_that_can_form_no_cohort(folder):
    folder.write(data=pins(folder), learner=SETTABLE)
    assert "the run lacks lyon" in case_of(folder, offer(sites=["basel", "turin", "zurich"], **MASKED)).reason
    unequal = ["basel", {"name": "lyon", "config": {"step": 0}}, "zurich"]
    assert "the same config" in case_of(folder, offer(sites=unequal, **MASKED)).reason


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"telepathy": 1}, "too old"),
        ({"privacy": LOCAL, "recordPrivacy": LOCAL | {"mode": "Record"}}, "cannot have these settings"),
        ({"trees": {"target": "ill"}}, "cannot have these settings"),
        ({"ownBudget": {"maxEpsilon": 1e9}}, "cannot have these settings"),
    ],
)
def test_settings_that_no_manifest_leads_to_are_refused(folder, settings, reason):
    usual = offer()
    odd = usual.model_copy(update={"terms": usual.terms.model_copy(update={"settings": settings})})
    case = case_of(folder.write(approve=ANY_RUN), odd)
    assert case.verdict == "Refused"
    assert reason in case.reason


def test_mail_with_too_many_offers_or_one_name_twice_is_not_accepted():
    usual = offer()
    many = [usual.model_copy(update={"federation": f"run-{n}"}) for n in range(limits.MAX_OFFERS + 1)]
    for offers, problem in ((many, "at most"), ([usual, usual], "offered twice")):
        with pytest.raises(ValueError, match=problem):
            Offers(member="zurich", offers=offers)


def test_a_pinned_hash_holds_until_the_code_changes(folder):
    site = folder.write().load()
    folder.write(learner={"codeHash": site.code_hash(site.file.learners[0])}, approve=ANY_RUN)
    assert case_of(folder, offer()).verdict == "Approved"
    (folder.folder / "helper.py").write_text("print('new')")
    assert case_of(folder, offer()).verdict == "Refused"


def test_a_data_set_with_a_limit_may_allow_workflows_that_have_no_noise(folder):
    folder.write(data=LIMITED | {"withoutPrivacy": ["Statistics"]}, approve=ANY_RUN)
    assert case_of(folder, offer(workflow={"type": "Statistics"})).verdict == "Approved"
    assert case_of(folder, offer(workflow={"type": "Evaluate"})).verdict == "Refused"


def test_a_run_keeps_its_folder_only_while_it_is_the_same_run(folder):
    site = folder.write().load()
    first = site.run_folder(offer())
    first.mkdir(parents=True)
    assert site.run_folder(offer("continued", origin="heart", rounds=9)) == first
    for other in (
        {"origin": "another"},
        {"learner": {"name": "b"}},
        {"workflow": {"type": "Evaluate"}},
        {"evaluation": {"crossSite": True}},
    ):
        assert site.run_folder(offer(**other)) != first


def test_a_run_is_not_charged_twice_for_what_it_has_spent_but_a_new_one_is(folder):
    folder.write(data=LIMITED, approve=ANY_RUN)
    spend(folder, offer(privacy=LOCAL), 2)
    assert case_of(folder, offer(privacy=LOCAL, rounds=3)).verdict == "Approved"
    assert case_of(folder, offer(privacy=LOCAL, rounds=4)).verdict == "Refused"
    assert case_of(folder, offer(privacy=LOCAL, rounds=1, origin="another")).verdict == "Approved"
    assert case_of(folder, offer(privacy=LOCAL, rounds=2, origin="another")).verdict == "Refused"


def test_a_runs_own_limit_bounds_its_cost(folder):
    folder.write(data=LIMITED, approve=ANY_RUN)
    case = case_of(folder, offer(privacy=LOCAL | {"maxEpsilon": 3.5}, rounds=1000))
    assert case.verdict == "Approved"
    assert case.proposal.site_file.privacy.max_epsilon == 3.5


def test_approved_runs_reserve_their_cost_and_one_that_has_begun_comes_first(folder):
    folder.write(data=LIMITED, approve=ANY_RUN)
    runs = [offer(name, privacy=LOCAL) for name in ("first", "second")]
    assert [case.verdict for case in judge(folder.load(), runs)] == ["Approved", "Refused"]
    spend(folder, runs[1], 1)
    assert [case.verdict for case in judge(folder.load(), runs)] == ["Refused", "Approved"]


def test_spending_counts_towards_a_limit_that_is_set_later(folder):
    spend(folder.write(), offer(privacy=LOCAL), 3)
    case = case_of(folder.write(data=LIMITED), offer("later", privacy=LOCAL, rounds=1))
    assert case.verdict == "Refused"
    with pytest.raises(BudgetSpent):
        spend(folder, case.offer, 1)


def test_renaming_a_data_set_does_not_reset_its_epsilon(folder):
    spend(folder.write(data=LIMITED), offer(privacy=LOCAL), 1)
    folder.write(data=LIMITED | {"name": "fresh"}, learner={"data": "fresh"})
    with pytest.raises(
        ManifestError, match="spent privacy on the data set patients, which is no longer listed"
    ):
        folder.load()


def test_a_damaged_account_refuses_runs(folder):
    spend(folder.write(data=LIMITED), offer(privacy=LOCAL), 1)
    (folder.state / "privacy/patients/local/account/00000001.json").write_text("")
    assert "count of privacy is damaged" in case_of(folder, offer(privacy=LOCAL)).reason
