"""The site's real executor, asked as an aggregator that cannot be trusted might ask."""

import numpy as np
import pytest

from fedkeel.collaborator.executor import Executor
from fedkeel.collaborator.outbox import Outbox
from fedkeel.collaborator.process.ipc import Build, LearnerSource, Run
from fedkeel.collaborator.site import Signals
from fedkeel.protocol.references import Reference
from fedkeel.protocol.tasks import Kind, Order, Outcome
from fedkeel.spec.site_settings import SiteSettings
from fedkeel.tensors.bundle import BundleLayout
from fedkeel.tensors.layout import Layout
from fedkeel.tensors.shared_buffer import SharedBuffer
from tests.privacy.gaussian import assert_standard_normal, assert_unrelated

SIZE = 70_000
LAYOUT = Layout.of({"w": np.zeros(SIZE, np.float32), "steps": np.array(0)})
LOUD = {"mode": "Local", "clipNorm": 3, "noiseMultiplier": 2}


@pytest.fixture
def ask(tmp_path):
    """Each call is a new process's. It returns the report, and the change to the model that would be sent."""
    inbox, outbox = SharedBuffer.create(), SharedBuffer.create()

    def ask(round, start=0.0, step=0.0, kind=Kind.TRAIN, privacy=LOUD, upload=None, **fields):
        source = LearnerSource(
            site="a", entrypoint="tests.learners:Counter", code=None, state_dir=tmp_path, cache_dir=tmp_path
        )
        settings = SiteSettings.model_validate({"privacy": privacy, "compression": {"upload": upload}})
        config = {"size": SIZE, "step": step, "weight": 500}
        build = Build(source=source, index=0, count=1, seed=0, config=config, settings=settings)
        LAYOUT.gather({"w": np.full(SIZE, start), "steps": np.array(7)}, inbox.view(LAYOUT.nbytes))
        request = Run("a", Order(kind, round, **fields), BundleLayout.of(LAYOUT).text)
        done = Executor(build, inbox, outbox).run(
            request, Signals(lambda: False, lambda: False, lambda: None)
        )
        if upload:
            sent = Outbox(outbox, BundleLayout.of(LAYOUT), "a", round).upload(done.deltas)[0]
            return done.report, sent.payload[-2 * SIZE :].tobytes()
        sent = LAYOUT.views(inbox.view(LAYOUT.nbytes))
        assert sent["steps"] == 7 or kind is not Kind.TRAIN
        return done.report, sent["w"].astype(float) - start

    yield ask
    inbox.close()
    outbox.close()


def test_an_update_is_clipped_and_carries_neither_buffers_nor_a_weight(ask):
    report, change = ask(1, step=100, privacy=LOUD | {"noiseMultiplier": 0.001})
    assert change.mean() == pytest.approx(3 / SIZE**0.5, rel=0.01)
    assert (report.weight, report.saved_state) == (1, True)


@pytest.mark.parametrize("step", [0, np.nan])
def test_every_coordinate_gets_new_noise_in_each_round(ask, step):
    first, second = (ask(round, step=step)[1] / (2 * 3) for round in (1, 2))
    assert_standard_normal(first)
    assert_unrelated(first, second)


def test_a_repeated_task_sends_the_same_draw_whatever_its_attempt_or_model(ask):
    _, first = ask(1, step=1)
    np.testing.assert_array_equal(ask(1, step=1, attempt=2)[1], first)
    np.testing.assert_allclose(ask(1, start=5, step=-9, input=Reference(0, 1))[1], first, atol=1e-5)


def test_the_codec_sees_only_the_noised_update(ask):
    _, payload = ask(1, step=1, upload={"codec": "Float16"})
    sent = np.frombuffer(payload, np.float16).astype(float)
    assert_standard_normal(sent / sent.std())
    assert ask(1, step=1, upload={"codec": "Float16"})[1] == payload


def test_a_round_whose_draw_is_gone_is_not_drawn_again(ask):
    for round in (1, 2, 3):
        ask(round)
    assert "does not go back to 1" in ask(1)[0].message


@pytest.mark.parametrize("round", [0, 100_000_000])
def test_a_round_whose_file_would_escape_the_count_is_refused(ask, round):
    assert "no run has a round" in ask(round)[0].message


def test_the_site_keeps_its_own_count_even_if_the_noise_is_changed(ask):
    capped = LOUD | {"noiseMultiplier": 1, "maxEpsilon": 4.8}
    assert ask(1, privacy=capped)[0].outcome is Outcome.OK
    assert "past epsilon 4.8" in ask(2, privacy=capped | {"noiseMultiplier": 3})[0].message


@pytest.mark.parametrize("kind", [Kind.INITIALIZE, Kind.SUBMIT])
def test_no_other_task_lets_a_trained_model_out(ask, kind):
    ask(1)
    assert "would send a model with no noise" in ask(1, kind=kind)[0].message
