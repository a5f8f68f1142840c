"""What an external site's site.yaml decides under Record privacy."""

import shutil

import pytest

from fedkeel.collaborator.policy import ExternalSitePolicy
from fedkeel.spec.site_file import SiteFile
from fedkeel.spec.site_settings import SiteSettings
from fedkeel.transport.messages import Welcome
from tests.builders import ROOT, federation, wait_until
from tests.outside.conftest import new_hospital  # noqa: F401
from tests.outside.test_joining import ZURICH, host
from tests.privacy.records import RECORD, by_opacus, same

OWN = {"mode": "Record", "maxEpsilon": 3}
BOTH = ["TrainingMetrics", "ExampleCount"]


def policy(own, tmp_path):
    return ExternalSitePolicy(
        SiteFile.model_validate({"name": "a", "entrypoint": "m:f", "privacy": own}), tmp_path
    )


def welcome(privacy):
    return Welcome(0, 1, 0, {}, SiteSettings.of(federation(privacy=privacy).spec))


@pytest.mark.parametrize(
    ("own", "federations", "fix"),
    [
        ({"maxEpsilon": 3}, RECORD, "add mode: Record to privacy in site.yaml"),
        (OWN, None, "requires spec.privacy with mode Record"),
        (OWN, RECORD | {"mode": "Central"}, "requires spec.privacy with mode Record"),
        (OWN, RECORD | {"disclose": BOTH}, "add ExampleCount to privacy.disclose"),
        (None, RECORD | {"disclose": BOTH}, "add ExampleCount to privacy.disclose"),
    ],
)
def test_a_site_refuses_less_than_it_has_agreed_to(tmp_path, own, federations, fix):
    assert fix in policy(own, tmp_path).refusal_reason(welcome(federations))


@pytest.mark.parametrize(
    ("allowed", "asked", "leaves"),
    [([], BOTH[:1], []), (BOTH, [], []), (BOTH, BOTH[:1], BOTH[:1]), (BOTH, BOTH, BOTH)],
)
def test_only_what_is_both_asked_for_and_allowed_leaves(tmp_path, allowed, asked, leaves):
    site = policy(OWN | {"disclose": allowed}, tmp_path)
    offered = welcome(RECORD | {"disclose": asked})
    assert site.refusal_reason(offered) is None
    assert site.adapt(offered).settings.record_privacy.disclose == leaves


def test_a_hospital_trains_at_its_own_rate_to_its_own_limit_and_logs_it(project, new_hospital):  # noqa: F811
    entrypoint = "record_learners:Patients"
    costs = [by_opacus((2, 0.5, 2 * rounds)) for rounds in (1, 2)]
    own = OWN | {"maxEpsilon": costs[1] + 0.01, "sampleRate": 0.5}
    hospital = new_hospital(entrypoint=entrypoint, privacy=own)
    shutil.copy(ROOT / "tests/record_learners.py", hospital.folder)
    privacy = RECORD | {"maxEpsilon": 99, "disclose": ["TrainingMetrics"]}
    launcher, invite = host(project, sites=[ZURICH], entrypoint=entrypoint, privacy=privacy, rounds=9)
    wait_until(lambda: hospital.start(invite, "--check").wait() == 0)
    assert f"The site stops before epsilon {own['maxEpsilon']:g} at delta 1e-05" in hospital.log()
    assert "These leave with no noise: the scores of evaluate\n" in hospital.log()

    hospital.join(invite)
    shown = project.finish(launcher)
    assert "Stopped after 2 rounds (another would exceed the privacy budget of zurich)" in shown
    assert f"Epsilon by site: zurich {costs[1]:.3g}" in shown
    trained = [line for line in hospital.sent() if line["task"] == "train"]
    assert [line["epsilon"] for line in trained] == list(map(same, costs))
    assert [line.get("budgetSpent") for line in trained] == [None, True]
    assert [(line["weight"], line["metrics"]) for line in trained] == [(1, {})] * 2
