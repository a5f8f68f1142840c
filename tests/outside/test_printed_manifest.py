from datetime import timedelta

import pytest
import yaml
from click.testing import CliRunner

from fedkeel.cli import main
from fedkeel.pki.authority import Authority
from fedkeel.pki.invites import Invite
from tests.stage import NOW


@pytest.fixture
def join(new_hospital):
    site_file = new_hospital().folder / "site.yaml"

    def join(*flags):
        invite = Invite.issue(Authority.create(NOW), "127.0.0.1:1", "zurich", 1, NOW, timedelta(days=1))
        return CliRunner().invoke(main, ["join", invite.to_text(), f"--site={site_file}", *flags])

    return join


def printed(join, *flags):
    return list(yaml.safe_load_all(join("--print-manifest", "--image=mine", *flags).stdout))


def test_another_run_gets_objects_of_its_own_by_name(join):
    objects = printed(join, "--name=second")
    assert [found["metadata"]["name"] for found in objects] == ["second"] * 3
    assert "fedkeel-zurich" not in str(objects)


def test_another_invite_changes_the_jobs_template_which_an_api_server_refuses(join):
    first, second = (printed(join)[-1] for _ in range(2))
    assert first["metadata"] == second["metadata"]
    assert first["spec"]["template"] != second["spec"]["template"]


@pytest.mark.parametrize(("flags", "ids"), [((), 3), (("--openshift",), 0)])
def test_openshift_is_left_to_choose_the_ids(join, flags, ids):
    context = printed(join, *flags)[-1]["spec"]["template"]["spec"]["securityContext"]
    assert len(context.keys() & {"runAsUser", "runAsGroup", "fsGroup"}) == ids
    assert context["runAsNonRoot"]


def test_these_flags_are_refused_where_they_would_do_nothing(join):
    assert "go with --print-manifest" in join("--name=second").stderr
