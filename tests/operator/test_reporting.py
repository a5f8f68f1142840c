from datetime import UTC, datetime, timedelta

from fedkeel.status.absences import Absence
from fedkeel.status.live import Collaborators, Metrics, RunStatus
from fedkeel_operator.controller.reporting import Finding, ended_at, events_for, missed_rounds, next_status
from fedkeel_operator.manifests.status import JOB_FAILED, FederationStatus

NOW = datetime(2030, 1, 1, tzinfo=UTC)
LATER = NOW + timedelta(hours=1)


def seen(phase="Running", reason="Training", round=1):
    sites = Collaborators(total=1, connected=1, sites=[])
    return RunStatus(
        generation=1,
        phase=phase,
        reason=reason,
        message="m",
        round=round,
        metrics=Metrics(),
        collaborators=sites,
    )


def true_conditions(status):
    return [condition.type for condition in status.conditions if condition.status == "True"]


RUNNING = next_status(FederationStatus(), 1, seen(), None, NOW)
DONE = next_status(RUNNING, 1, seen("Succeeded", "RoundsCompleted"), None, NOW)


def test_the_same_observation_changes_nothing():
    assert (
        next_status(FederationStatus.model_validate_json(RUNNING.to_json()), 1, seen(), None, LATER)
        == RUNNING
    )


def test_a_failed_job_or_a_silent_aggregator_does_not_end_the_run():
    for after, true in (
        (next_status(RUNNING, 1, seen(), Finding(JOB_FAILED, "a job failed"), LATER), ["Degraded"]),
        (next_status(RUNNING, 1, None, None, LATER), []),
    ):
        assert (after.phase, after.round, true_conditions(after)) == ("Running", 1, true)


def test_an_edit_reopens_a_finished_run():
    reopened = next_status(DONE, 2, None, None, LATER)
    assert true_conditions(DONE) == ["Ready", "Complete"]
    assert (reopened.phase, true_conditions(reopened)) == ("Pending", [])
    assert ended_at(next_status(DONE, 2, seen("Succeeded", "RoundsCompleted"), None, LATER)) == LATER


def test_a_trouble_is_told_once_though_its_details_change_and_only_degrades_a_run_that_goes_on():
    status, events = RUNNING, []
    for detail in ("not found", "backing off", "not found"):
        found = [Finding("ImagePullFailed", f"Site b cannot pull the image x:1: {detail}")]
        before, status = status, next_status(status, 1, seen(), None, NOW, found)
        events += events_for(before, status, 9, found)
    assert ([event.reason for event in events], true_conditions(status)) == (
        ["ImagePullFailed"],
        ["Ready", "Degraded"],
    )


def test_a_run_that_finds_its_store_emptied_says_so():
    late = next_status(RUNNING, 1, seen(round=9), None, NOW)
    assert [event.reason for event in events_for(late, RUNNING, 99)] == ["ResultsLost"]


def test_a_long_run_posts_few_events():
    status, reasons = RUNNING, []
    for round in range(2, 1000):
        before, status = status, next_status(status, 1, seen(round=round), None, NOW)
        reasons += [event.reason for event in events_for(before, status, 1000)]
    assert reasons == ["Progress"] * 9


def test_a_run_in_which_a_site_missed_many_rounds_stays_degraded_and_has_one_event_for_it():
    status, events = RUNNING, []
    for phase, missed in (("Running", 3), ("Running", 4), ("Succeeded", 5)):
        absences = [
            Absence(site="b", details=f"gave no update in {missed} of 9 rounds: KeyError", is_serious=True),
            Absence(site="c", details="gave no update in 1 of 99 rounds: late", is_serious=False),
        ]
        found = seen(phase, "Training" if phase == "Running" else "RoundsCompleted").model_copy(
            update={"absences": absences}
        )
        before, status = status, next_status(status, 1, found, None, NOW)
        events += events_for(before, status, 9, missed_rounds(found))
    assert true_conditions(status) == ["Ready", "Complete", "Degraded"]
    assert (
        status.conditions[-1].message
        == "Site b has missed rounds: b gave no update in 5 of 9 rounds: KeyError"
    )
    assert [event.reason for event in events] == ["RoundsMissed", "Succeeded"]
