"""Takes updates and sums through the sites' real encoders and the aggregator's real rules, with no site."""

import hashlib
from dataclasses import replace
from functools import cache

import numpy as np

from fedkeel.aggregation.masked import MaskedMean, MaskedSum
from fedkeel.aggregation.reducer import Context, Contribution
from fedkeel.aggregation.reduction import Reduction
from fedkeel.masking import changes, sums, vectors
from fedkeel.masking.masks import Masks, public_key_of
from fedkeel.protocol.cohorts import Cohort, Entry
from fedkeel.spec.site_settings import SiteSettings
from fedkeel.tensors.bundle import Bundle
from fedkeel.tensors.layout import Section
from fedkeel.tensors.stored import MemoryRegion, StoredBundle, StoredTensor
from tests.builders import federation, layout_of


def secure_spec(max_change=2**20, **options):
    return federation(sites="abc", secureAggregation={"maxChange": max_change}, **options).spec


def key_of(site):
    """A fixed X25519 key, so that every run of a test has the same masks."""
    return hashlib.sha256(site.encode()).hexdigest()


@cache
def entry_of(site, weight=1):
    return Entry(site=site, task="0" * 64, weight=weight, public_key=public_key_of(key_of(site)))


def cohort_of(weights, infos=()):
    return Cohort(tuple(entry_of(f"s{index:04}", weight) for index, weight in enumerate(weights)), infos)


def masks_of(cohort):
    return [Masks(site, key_of(site), cohort) for site in cohort.members]


def bundle_of(model, buffers=()):
    layout = layout_of(model, buffers)
    bundle = Bundle(layout, np.zeros(layout.nbytes, np.uint8))
    bundle.fill(Section.MODEL, model)
    return bundle


def masked_update(spec, received, trained, share, masks):
    """Return a site's upload. `received` is a Bundle, and `trained` a dict."""
    settings = SiteSettings.of(spec).secure_aggregation
    changes.require_encodable(
        received.layout.sections[Section.MODEL], trained, received[Section.MODEL], settings
    )
    result = Bundle(received.layout, np.zeros_like(received.buffer))
    result.fill(Section.MODEL, trained)
    words = np.empty(vectors.vector_info(received.layout, ()).size, np.uint64)
    vectors.encode_update(result, received, share, settings, masks, words)
    return words


def masked_updates(spec, received, models, weights):
    cohort = cohort_of(weights)
    return [
        masked_update(spec, received, model, changes.share_of(weight, cohort), masks)
        for model, weight, masks in zip(models, weights, masks_of(cohort), strict=True)
    ]


def mean_of(spec, received, uploads):
    """Return the next model as flat tensors. Floats are as the rule gives them, before they are narrowed."""
    # Like the aggregator, this gives the rule the fused layout.
    stored = StoredBundle(received.layout.fused, MemoryRegion(received.buffer))
    model = {tensor.info: tensor for tensor in stored.tensors()}
    reduction = Reduction("MaskedMean", 1, expected_count=len(uploads))
    rule = MaskedMean(Context(spec, reduction, model, list(model), {}, _allocate, None))
    reduced = _reduce(rule, vectors.vector_info(received.layout, ()), uploads)
    found = {}
    for unit in reduced.infos:
        values = np.empty(unit.size, unit.dtype if unit.dtype.kind in "iub" else np.float64)
        reduced.write(unit, values)
        for info in received.layout.covered_by(unit):
            found[info.name], values = np.split(values, [info.size])
    return found


def common_infos(answers):
    by_sum = zip(*map(sums.infos_of, answers), strict=True)
    return tuple(replace(infos[0], type=sums.widest([info.type for info in infos])) for infos in by_sum)


def masked_answer(answer, infos, masks):
    words = np.empty(sums.word_count(infos), np.uint64)
    sums.encode(answer, infos, masks, words)
    return words


def masked_answers(answers):
    """Return the cohort's sums, and each site's upload."""
    infos = common_infos(answers)
    pairs = zip(answers, masks_of(cohort_of([1] * len(answers), infos)), strict=True)
    return infos, [masked_answer(answer, infos, masks) for answer, masks in pairs]


def totals_of(infos, uploads):
    context = Context(_any_spec(), Reduction("MaskedSum", 1, sums=infos), {}, [], {}, _allocate, None)
    reduced = _reduce(MaskedSum(context), vectors.vector_info(None, infos), uploads)
    totals = {}
    for info in reduced.infos:
        totals[info.name] = np.empty(info.shape, info.dtype)
        reduced.write(info, totals[info.name].reshape(-1))
    return totals


_any_spec = cache(secure_spec)


def _allocate(nbytes):
    return MemoryRegion(np.full(nbytes, 0xA5, np.uint8))


def _reduce(rule, vector, uploads):
    for index, words in enumerate(uploads):
        rule.add(Contribution(f"s{index:04}", 0, {}, {vector: StoredTensor.wrap(vector, words)}))
    return rule.finish()
