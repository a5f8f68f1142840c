"""What the commands make of a manifest that names a consortium."""

import json

import pytest
from click.testing import CliRunner

import fedkeel
from fedkeel.cli import main
from fedkeel.spec.loader import parse_federation
from tests.spec.cases import OPERATORS_FIELDS, of_consortium


@pytest.fixture
def command(tmp_path):
    def command(verb, document):
        path = tmp_path / "federation.yaml"
        path.write_text(json.dumps(document))
        return CliRunner().invoke(main, [verb, str(path)], catch_exceptions=False)

    return command


def test_validate_says_that_the_members_take_part(command):
    privacy = {"mode": "Central", "clipNorm": 1, "noiseMultiplier": 1}
    done = command("validate", of_consortium(secureAggregation={}, privacy=privacy))
    assert done.exit_code == 0
    assert "is valid (sites: the members of hospitals, rounds: 2)" in done.output


@pytest.mark.parametrize(("document", "message"), OPERATORS_FIELDS.values(), ids=OPERATORS_FIELDS)
def test_validate_refuses_what_only_an_aggregator_may_be_given(command, document, message):
    parse_federation(document)
    done = command("validate", document)
    assert done.exit_code == 2
    assert message in done.output


def test_a_local_run_is_refused_with_the_fix(command):
    done = command("run", of_consortium())
    assert done.exit_code == 2
    assert "use kubectl apply" in done.output


def test_a_run_from_python_is_refused_with_the_fix():
    with pytest.raises(ValueError, match="use kubectl apply"):
        fedkeel.run(of_consortium())


def test_two_runs_that_differ_only_in_their_addresses_store_the_same_spec():
    def stored(address):
        return parse_federation(of_consortium(aggregator={"externalAddress": address})).spec.for_storing()

    assert stored("run-1.fl.example:443") == stored("run-2.fl.example:443")
