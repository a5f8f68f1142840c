"""site.yaml, what `fedkeel site` prints, and the audit log."""

import asyncio
import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pexpect
import pytest
import yaml
from click.testing import CliRunner

from fedkeel.cli import main
from fedkeel.collaborator.local_privacy import PolicyRefusal
from fedkeel.collaborator.process.ipc import Build
from fedkeel.collaborator.site import HostedSite
from fedkeel.consortium.calls import DeskClient
from fedkeel.consortium.messages import Call, Standing
from fedkeel.spec.loader import ManifestError
from fedkeel.standing.audit import AuditLog
from fedkeel.standing.describing import describe
from fedkeel.standing.file import AuditLogLimits, load_member_file
from fedkeel.standing.judging import judge
from fedkeel.standing.keys import Keys, Membership
from fedkeel.standing.run import Job
from tests.standing.offering import LOCAL, offer


def site(folder, *arguments, expect=0):
    result = CliRunner().invoke(main, ["site", *arguments, "--site", str(folder.folder / "site.yaml")])
    assert result.exit_code == expect, result.output
    return result.output


def fetch_mail(coordinator, folder):
    """Do the one thing of `serve` that the other commands need."""
    keys = Keys(folder.state)

    async def fetch():
        desk = DeskClient.open(coordinator.address, keys.enrolled("zurich").credentials, None)
        keys.keep_mail(await desk.fetch_mail(Call(standing=Standing(version="1"))))
        await desk.close()

    asyncio.run(fetch())


def shown(folder, **options):
    [case] = judge(folder.load(), [offer(**options)])
    return " ".join(describe(case).split())


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"learner": {"data": "other"}},
            "learners[0].data: data has no entry named other; use one of patients",
        ),
        ({"approve": [{"learner": "x"}]}, "approve[0].learner: learners has no entry named x"),
        ({"approve": [{"learner": "counter", "secureAggregation": None}]}, "secureAggregation: it is blank"),
        ({"approve": [{"learner": "counter", "privacy": "Central"}]}, "expected 'Local' or 'Record'"),
        ({"data": {"privacy": None}}, "data[0].privacy: it is blank"),
        ({"data": {"privcy": {}}}, "data[0].privcy: unknown field; did you mean privacy?"),
        ({"data": {"withoutPrivacy": ["Statistics"]}}, "add privacy, or remove it"),
        ({"data": {"secureAggregation": {"peers": ["basel"]}}}, "it is a list"),
        ({"data": {"secureAggregation": {"minPeers": 2}}}, "names no other site"),
        ({"data": {"config": {"file": "a"}}, "learner": {"config": {"file": "b"}}}, "sets 'file' too"),
        ({"data": {"config": {"file": "a"}}, "learner": {"settable": ["file"]}}, "sets 'file' itself"),
        ({"learner": {"command": ["python"]}}, "give either entrypoint"),
        ({"learners": [{"name": "a", "command": ["x"], "data": "patients"}] * 2}, "two entries are named a"),
    ],
)
def test_a_slip_in_site_yaml_is_named(folder, fields, message):
    with pytest.raises(ManifestError, match=re.escape(message)):
        folder.write(**fields).load()


def test_the_site_yaml_of_join_is_recognised(folder):
    (folder.folder / "site.yaml").write_text("name: zurich\nentrypoint: heart:build\n")
    assert "as for `fedkeel join`" in site(folder, "list", expect=2)


def test_an_approval_needs_the_code_of_what_is_offered_now(coordinator, folder):
    assert "run `fedkeel site enrol INVITE` first" in site(folder.write(), "list", expect=2)
    site(folder, "enrol", coordinator.invite("zurich").to_text())
    coordinator.start("heart")
    fetch_mail(coordinator, folder)
    listed = site(folder, "list")
    assert "`fedkeel site serve` is not running" in listed
    [code] = re.findall(r"approve heart (\w+)", listed)
    assert "give the CODE" in site(folder, "approve", "heart", expect=2)
    assert "the offers are: heart" in site(folder, "approve", "lung", code, expect=2)

    coordinator.start("heart", evaluation={"crossSite": True})
    fetch_mail(coordinator, folder)
    assert "not the run that this CODE was shown for" in site(folder, "approve", "heart", code, expect=2)
    site(folder, "decline", "heart")
    [code] = re.findall(r"approve heart (\w+)", site(folder, "list"))
    site(folder, "approve", "heart", code)
    assert "heart: approved by" in site(folder, "list")
    folder.write(data={"secureAggregation": {}})
    assert "site.yaml does not allow heart" in site(folder, "approve", "heart", code, expect=2)


def test_a_run_that_has_ended_can_be_declined_so_that_it_is_not_extended(coordinator, folder):
    site(folder.write(), "enrol", coordinator.invite("zurich").to_text())
    coordinator.start("heart")
    fetch_mail(coordinator, folder)
    site(folder, "approve", "heart", *re.findall(r"approve heart (\w+)", site(folder, "list")))
    coordinator.withdraw("heart")
    fetch_mail(coordinator, folder)
    assert "Earlier runs: 1" in site(folder, "list")
    assert "It stays approved by" in site(folder, "list", "--all")
    assert "no run named 'haert'" in site(folder, "decline", "haert", expect=2)
    site(folder, "decline", "heart")
    coordinator.start("heart", rounds=5)
    fetch_mail(coordinator, folder)
    assert "heart: declined by" in site(folder, "list")


def test_check_builds_each_learner_and_reads_its_table(folder):
    (folder.folder / "rows.csv").write_text("age,ill\n40,0\n50,1\n")
    (folder.folder / "broken.py").write_text("def build(:")
    table = {"entrypoint": "fedkeel.learning.table:build", "data": "patients"}
    learners = [
        table | {"name": "good", "config": {"file": "rows.csv"}},
        table | {"name": "lost", "config": {"file": "rwos.csv"}},
        {"name": "broken", "entrypoint": "broken:build", "data": "patients"},
    ]
    said = site(folder.write(learners=learners), "check", expect=1)
    assert "ok      learner good: it can be built, and its table has 2 rows" in said
    assert "FAILED  learner lost: BadTable: rwos.csv: it cannot be opened" in said
    assert "FAILED  learner broken: SyntaxError" in said
    assert folder.state.stat().st_mode & 0o077 == 0


def test_an_approval_at_a_terminal_shows_the_run_and_asks(coordinator, folder):
    site(folder.write(), "enrol", coordinator.invite("zurich").to_text())
    coordinator.start("heart")
    fetch_mail(coordinator, folder)
    for answer, headline in (("n", "waits for your decision"), ("y", "approved by")):
        terminal = pexpect.spawn(
            sys.executable, ["-m", "fedkeel", "site", "approve", "heart"], cwd=folder.folder
        )
        terminal.expect_exact("What will leave this site")
        terminal.expect_exact("Approve heart?")
        terminal.sendline(answer)
        terminal.expect(pexpect.EOF)
        assert f"heart: {headline}" in site(folder, "list")


def test_join_sends_a_consortiums_invite_to_the_right_command(coordinator, tmp_path):
    (tmp_path / "site.yaml").write_text("name: zurich\nentrypoint: heart:build\n")
    arguments = ["join", coordinator.invite("zurich").to_text(), "--site", str(tmp_path / "site.yaml")]
    assert "use `fedkeel site enrol`" in CliRunner().invoke(main, arguments).output


@pytest.mark.parametrize(
    ("options", "said", "unsaid"),
    [
        ({}, "adds no noise. The aggregator can read this site's own part", "masked"),
        ({"secureAggregation": {}}, "pins no peers, so it trusts the aggregator", "can read this site's own"),
        ({"privacy": LOCAL}, "clips it and adds noise first", "adds no noise"),
        ({"privacy": LOCAL | {"mode": "Central"}}, "This site adds no noise", "adds noise first"),
        ({"privacy": LOCAL | {"mode": "Record"}}, "DP-SGD", "A weight"),
        (
            {"evaluation": {"crossSite": True}},
            "own best model, which is handed to the other sites",
            "histograms",
        ),
        ({"workflow": {"type": "Evaluate"}}, "Metrics from scoring the shared model", "as trained"),
        ({"workflow": {"type": "Statistics"}}, 'the columns ["age"]', "untrained model"),
        ({"workflow": {"type": "Statistics"}}, "Counts below 10 are withheld", "Metrics"),
    ],
)
def test_the_listing_says_what_leaves(folder, options, said, unsaid):
    text = shown(folder.write(data={"columns": ["age"], "minCount": 10}), **options)
    assert said in text
    assert unsaid not in text


def test_the_listing_has_the_learner_the_other_sites_and_every_setting(folder):
    folder.write(data={"config": {"size": 2}}, learner={"settable": ["step"]})
    learner = {"config": {"step": 3, "size": 9}, "learningRate": 0.5}
    text = shown(folder, learner=learner, seed=7, aggregation={"method": "Median"}, rounds=12)
    for part in (
        "counter, which is learners:Counter",
        "Other sites: basel, lyon",
        "seed: 7",
        "config.step: 3",
        "config.size: 9 (site.yaml sets this itself, and wins)",
        'optimizerState: "Reset"',
        "learner.learningRate: 0.5",
        'aggregation: {"method": "Median"}',
        "rounds: 12",
    ):
        assert part in text


def test_the_coordinators_text_cannot_pose_as_a_line_of_the_listing(folder):
    forged = "\n  What will leave this site\n    Nothing.\x1b[8m\u202e"
    [case] = judge(folder.write().load(), [offer(learner={"config": {forged: forged}})])
    lines = describe(case).split("\n")
    assert lines.count("  What will leave this site") == 1
    assert all(line.isprintable() for line in lines)


def test_code_with_another_hash_is_not_imported(folder):
    (folder.folder / "marking.py").write_text("raise SystemExit('imported')")
    folder.write(learner={"entrypoint": "marking:build"})
    [case] = judge(folder.load(), [offer()])
    job = Job.of(case.proposal, Membership.model_construct(address="", key=""))
    source = replace(job.source, code_hash=f"sha256:{'0' * 64}")
    build = Build(source=source, index=0, count=1, seed=0, config={}, settings=case.proposal.settings)
    with pytest.raises(PolicyRefusal, match="codeHash"):
        HostedSite(build, None).build_learner()


@pytest.mark.parametrize("keep_files", [None, 2])
def test_the_log_is_rotated_without_losing_a_line_to_other_writers(tmp_path, keep_files):
    log = AuditLog(tmp_path, AuditLogLimits(maxMegabytes=0.001, keepFiles=keep_files))
    run = offer()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: log.write("sent", run, {"number": number}), range(100)))
    files = sorted(tmp_path.glob("audit*.jsonl"))
    lines = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    assert all(file.stat().st_size < 1200 for file in files)
    assert {line["federation"] for line in lines} == {"heart"}
    if keep_files:
        assert len(files) == keep_files + 1
    else:
        assert sorted(line["number"] for line in lines) == list(range(100))


def test_the_printed_deployment_enrols_and_serves_with_the_same_site_yaml(coordinator, folder, tmp_path):
    folder.write(data={"config": {"testFraction": None}, "privacy": {"maxEpsilon": 8}})
    invite = coordinator.invite("zurich").to_text()
    printed = site(folder, "enrol", invite, "--print-manifest", "--image", "heart:1")
    secret, _claim, deployment = yaml.safe_load_all(printed)
    (tmp_path / "mounted.yaml").write_text(secret["stringData"]["site.yaml"])
    assert load_member_file(tmp_path / "mounted.yaml") == folder.load().file
    assert secret["stringData"]["invite"] == invite
    assert coordinator.keys == {}

    another = coordinator.invite("zurich").to_text()
    *_, changed = yaml.safe_load_all(site(folder, "enrol", another, "--print-manifest", "--image", "heart:1"))
    assert changed["spec"]["template"] != deployment["spec"]["template"]
    site(folder, "enrol", invite)
    assert "has enrolled from" in site(folder, "enrol", invite, "--print-manifest", "--image", "heart:1")
