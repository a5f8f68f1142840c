"""When a real aggregator seals a cohort, and what it does afterwards. The sites are played by hand."""

import numpy as np

from fedkeel.masking.masks import new_private_key, public_key_of
from fedkeel.protocol.cohorts import Entry, Offer
from fedkeel.protocol.tasks import Kind, Outcome, Report

MODEL = {"w": np.zeros(2)}
TRAINERS = [{"name": name, "tasks": ["Train"]} for name in "abcd"]
HURRIED = {
    "sites": TRAINERS,
    "secureAggregation": {"minSites": 3},
    "participation": {"deadlineSeconds": 0.01},
}


async def offer(site, members=()):
    entry = Entry(site=site.name, task="t", weight=1, public_key=public_key_of(new_private_key()))
    order = await site.order(Kind.TRAIN, 1)
    return await site.client.submit(Report(order, Outcome.OK, 1, offer=Offer(entry, members=members)))


def seals(stage):
    return list(stage.folder.glob("store/seals/*"))


async def test_a_deadline_shrinks_the_cohort_before_the_seal_and_not_after_it(stage):
    await stage.start(MODEL, **HURRIED)
    sites = [stage.a, stage.site("b"), stage.site("c")]
    for site in sites:
        await offer(site)
    await stage.a.order(Kind.MASK, 1)
    assert len(seals(stage)) == 1
    await sites[2].client.close()
    status = await stage.status_when(lambda status: status.reason == "WaitingForSites")
    assert status.message == (
        "Round 1 of 2: waiting for c to connect; the cohort is sealed, so no deadline applies. "
        "If it is gone for good, set spec.secureAggregation.abandonRound to 1"
    )
    status = await stage.status_when(lambda status: status.collaborators.connected == 2)
    assert [site.task for site in status.collaborators.sites] == ["mask", "mask", "mask", None]


async def test_past_its_deadline_a_round_waits_for_a_site_that_a_member_requires(stage):
    await stage.start(MODEL, **HURRIED)
    await stage.status_when(lambda status: "the deadline has passed" in status.message)
    for site in (stage.a, stage.site("b"), stage.site("c")):
        await offer(site, members=tuple("abcd"))
    await stage.status_when(lambda status: "waiting for d to connect" in status.message)
    assert seals(stage) == []
    late = stage.site("d")
    await offer(late)
    await late.order(Kind.MASK, 1)


async def test_an_update_in_clear_is_not_counted(stage):
    await stage.start(MODEL, **HURRIED)
    receipt = await stage.a.train(1, MODEL)
    assert "a result needs an offer" in receipt.refusal
