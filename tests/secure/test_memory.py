"""A real aggregator's memory for uploads does not grow with the cohort. The sites are played by hand."""

import asyncio
import tracemalloc
from contextlib import AsyncExitStack

import numpy as np

from fedkeel.masking import vectors
from fedkeel.masking.masks import new_private_key, public_key_of
from fedkeel.protocol.cohorts import Entry, Offer
from fedkeel.protocol.tasks import Kind, Outcome, Report
from fedkeel.tensors.bundle import Bundle
from fedkeel.tensors.key import trained_key
from fedkeel.tensors.stored import StoredBundle
from fedkeel.transport.chunks import Parcel
from fedkeel.transport.site_transfers import Outgoing
from tests.builders import layout_of
from tests.stage import Stage

MODEL = {"w": np.zeros(2**18, np.float32)}
UPLOAD_BYTES = 8 * MODEL["w"].size
WORD_FOR_A_CHANGE_OF_1 = 2**42


def upload_that_adds_1():
    """Return an upload with no masks. The aggregator cannot tell, and 100 sites' masks would take seconds."""
    layout = vectors.layout_of(vectors.vector_info(layout_of(MODEL), ()))
    upload = Bundle(layout, np.zeros(layout.nbytes, np.uint8))
    (words,) = upload.arrays().values()
    words[:-1] = WORD_FOR_A_CHANGE_OF_1
    words[-1] = words[:-1].sum()
    return Parcel.of_bundle(StoredBundle.wrap(upload), trained_key("masked", 1))


async def offer(site):
    entry = Entry(site=site.name, task="t", weight=1, public_key=public_key_of(new_private_key()))
    order = await site.order(Kind.TRAIN, 1)
    await site.client.submit(Report(order, Outcome.OK, 1, offer=Offer(entry)))
    return await site.order(Kind.MASK, 1)


async def peak_of_the_uploads(folder, count):
    """Return the most bytes that Python and numpy held while this many sites uploaded at once."""
    folder.mkdir()
    names = ["a", *(f"s{number}" for number in range(1, count))]
    trainers = [{"name": name, "tasks": ["Train"]} for name in names]
    parcel = upload_that_adds_1()
    async with AsyncExitStack() as stack:
        stage = Stage(folder, stack)
        # The budget has room for every upload, so it is not what keeps them out of memory.
        await stage.start(MODEL, staging_bytes=2**30, sites=trainers, secureAggregation={})
        sites = [stage.a, *map(stage.site, names[1:])]
        orders = await asyncio.gather(*map(offer, sites))
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        await asyncio.gather(
            *(
                site.client.submit(Report(order, Outcome.OK), Outgoing(parcel))
                for site, order in zip(sites, orders, strict=True)
            )
        )
        model = await stage.model_after(1)
        _, peak = tracemalloc.get_traced_memory()
    assert (model["w"] == count).all()
    return peak


async def test_memory_for_uploads_is_flat_from_10_to_100_sites(tmp_path):
    few = await peak_of_the_uploads(tmp_path / "few", 10)
    many = await peak_of_the_uploads(tmp_path / "many", 100)
    # The sites share this process, so their chunks count too. Keeping every upload would add 90.
    assert many - few < 15 * UPLOAD_BYTES
