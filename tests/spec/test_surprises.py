"""Warnings where YAML changes what was typed in a config."""

import pytest
from click.testing import CliRunner

from fedkeel.cli import main
from fedkeel.spec.site_file import load_site_file

MANIFEST = """
apiVersion: fedkeel.io/v1alpha1
kind: Federation
metadata: {name: t}
spec:
  rounds: 010
  suspend: no
  learner: {entrypoint: "a:b", config: %s}
  collaborators:
    - {name: a, config: %s}
"""


@pytest.fixture
def validate(tmp_path):
    def validate(shared="{}", own="{}", *flags):
        (path := tmp_path / "f.yaml").write_text(MANIFEST % (shared, own))
        done = CliRunner().invoke(main, ["validate", str(path), *flags])
        assert done.exit_code == 0, done.output
        return [line for line in done.output.splitlines() if line.startswith("Warning")]

    return validate


@pytest.mark.parametrize(
    ("config", "warning"),
    [
        ("{columns: {on: visit}}", "line 8: spec.learner.config.columns: YAML reads the key on as true"),
        ("{007: agent}", "the key 007 as 7"),
        ("{countries: [SE, NO]}", "config.countries[1]: YAML reads NO as false"),
        ("{ward: 0042}", "YAML reads 0042 as 34"),
        ("{ward: 089}", "YAML reads 089 as 89"),
        ("{phone: +4412345}", "YAML reads +4412345 as 4412345"),
        ("{python: 3.10}", "YAML reads 3.10 as 3.1"),
        ("{batch: 2024_01}", "YAML reads 2024_01 as 202401"),
        ("{subsample: 1.0}", "YAML reads 1.0 as 1; the learner gets an int"),
    ],
)
def test_a_changed_key_or_value_is_named(validate, config, warning):
    (found,) = validate(config)
    assert warning in found


def test_what_means_what_it_says_gets_no_warning(validate):
    config = """{"y": "01234", 'n': 0, 3: true, a: False, b: 1e-3, c: 0.50, d: 10_000, e: null, f: yak}"""
    assert validate(config) == []


def test_a_sites_config_and_an_override_are_checked_too(validate):
    own, override = validate("{zip: x}", "{n: 5}", "--set=learner.config.zip=01234", "--set=seed=01")
    assert "line 10: spec.collaborators[0].config: YAML reads the key n as false" in own
    assert "--set spec.learner.config.zip: YAML reads 01234 as 668" in override


def test_many_are_cut_short(validate):
    found = validate(f"{{codes: [{', '.join(['01'] * 500)}]}}")
    assert len(found) == 21
    assert "480 more" in found[-1]


def test_site_yaml_is_checked_too(tmp_path):
    (path := tmp_path / "site.yaml").write_text("name: a\nentrypoint: a:b\nconfig: {y: died, 1: one}")
    warnings = []
    assert load_site_file(path, warnings.append).config == {"true": "died", "1": "one"}
    assert "line 3: config: YAML reads the key y as true" in warnings[0]
