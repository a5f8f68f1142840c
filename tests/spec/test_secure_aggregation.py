"""secureAggregation in `fedkeel validate`, and in site.yaml as people type it."""

import pytest
import yaml
from click.testing import CliRunner

from fedkeel.cli import main
from fedkeel.spec.changes import frozen_changes
from fedkeel.spec.loader import ManifestError, parse_federation
from fedkeel.spec.site_file import load_site_file
from tests.spec.cases import masked

KEY = f"sha256:{'ab' * 32}"
SITE = f"""\
name: zurich
entrypoint: heart:build
secureAggregation:
  peers:
    basel: {KEY}
    zurich: {KEY}
  abandonRound: 3
"""
PEERS = f"    basel: {KEY}\n    zurich: {KEY}\n"


@pytest.mark.parametrize(
    ("document", "code", "shown"),
    [
        (masked(), 0, "each total needs every site that has the task Train"),
        (masked({"minSites": 3}), 0, "each total needs at least 3 sites"),
        (masked({"abandonRound": 2}), 0, "Warning: abandonRound is 2. Giving up a sealed round exposes"),
        (masked(workflow={"type": "Evaluate"}, rounds=None), 0, "Warning: secureAggregation masks nothing"),
        (masked(aggregation={"method": "Median"}), 2, "remove aggregation.method"),
        (masked(secureAggregation=None), 2, "spec.secureAggregation: it is blank; write {}"),
    ],
)
def test_validate_says_what_is_masked_or_why_nothing_can_be(tmp_path, document, code, shown):
    (path := tmp_path / "federation.yaml").write_text(yaml.safe_dump(document))
    result = CliRunner().invoke(main, ["validate", str(path)])
    assert result.exit_code == code
    assert shown in result.output


def test_a_stored_run_allows_only_another_round_to_give_up():
    def changes(document):
        before, after = (parse_federation(each).spec.for_storing() for each in (masked(), document))
        return list(frozen_changes(before, after))

    assert changes(masked({"abandonRound": 2})) == []
    assert changes(masked({"minSites": 3})) == ["spec.secureAggregation.minSites was unset and is now 3"]
    assert changes(masked({"maxChange": 2})) == ["spec.secureAggregation.maxChange was 1048576 and is now 2"]
    assert "is now unset" in changes(masked(secureAggregation=None))[0]


@pytest.fixture
def load_site(tmp_path):
    def load_site(text):
        (path := tmp_path / "site.yaml").write_text(text)
        return load_site_file(path)

    return load_site


@pytest.mark.parametrize(("typed", "rounds"), [("3", [3]), ("[3, 7]", [3, 7]), ("", [])])
def test_a_site_gives_up_one_round_or_several(load_site, typed, rounds):
    masking = load_site(SITE.replace("Round: 3", f"Round: {typed}")).secure_aggregation
    assert masking.abandon_round == rounds
    assert masking.peers_of("zurich") == {"basel": KEY}


@pytest.mark.parametrize(
    ("right", "slip", "message"),
    [
        (KEY, KEY[:-1], "peers.basel: expected sha256: and 64 hexadecimal digits"),
        (KEY, KEY.removeprefix("sha256:"), "peers.basel: expected sha256: and 64 hexadecimal digits"),
        (PEERS, PEERS.replace("    ", "    - "), "it is a list; write NAME: sha256:... with no dashes"),
        (PEERS, PEERS.replace("    ", "  "), "peers: it is blank; indent the peers below it"),
        ("  abandonRound", "    abandonRound", "it is no site; indent it as far as peers"),
        (f"    basel: {KEY}\n", "", "peers names no other site"),
        ("abandonRound: 3", "minPeers: 2", "minPeers is above the 1 other peers"),
        ("abandonRound: 3", "study: 2026", "put the value in quotes"),
        (f"  peers:\n{PEERS}  abandonRound: 3\n", "", "secureAggregation: it is blank"),
    ],
    ids=range(9),
)
def test_a_slip_in_site_yaml_is_named(load_site, right, slip, message):
    with pytest.raises(ManifestError) as refusal:
        load_site(SITE.replace(right, slip))
    assert message in str(refusal.value)
