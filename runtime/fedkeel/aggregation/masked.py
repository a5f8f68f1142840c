"""The rules of secure aggregation: they add the cohort's vectors modulo 2^64, and decode the total.

They keep no upload, and take them in any order.
"""

from itertools import accumulate

import numpy as np

from fedkeel.aggregation.private_mean import noised_mean
from fedkeel.aggregation.reducer import Context, Contribution, Reduced, Sink
from fedkeel.aggregation.running_sums import RunningSums
from fedkeel.aggregation.sum import CannotAdd
from fedkeel.masking import changes, sums, vectors
from fedkeel.masking.masks import WORD_BITS
from fedkeel.spec.site_settings import SiteSettings
from fedkeel.tensors.bundle import BundleLayout
from fedkeel.tensors.dtypes import Array
from fedkeel.tensors.layout import Section, TensorInfo
from fedkeel.tensors.stored import places


class MasksDidNotCancel(Exception):
    """The total of the uploads is noise, so the run fails."""

    def __init__(self, round: int) -> None:
        super().__init__(
            f"nothing of round {round} was committed. Check that all sites run the same fedkeel, and the "
            "memory of their machines; continuing the run has them upload again"
        )


class _MaskedTotal:
    """The total of the vectors so far."""

    def __init__(self, context: Context) -> None:
        self._context = context
        model = BundleLayout.of(context.model) if context.model else None
        self._vector = vectors.vector_info(model, context.reduction.sums)
        self._sums = RunningSums([self._vector], context.allocate, "uint64")

    def add(self, contribution: Contribution) -> None:
        self._sums.add(lambda info, place: contribution.tensors[info][place])

    def _words(self, start: int, stop: int) -> Array:
        return self._sums.block(self._vector, slice(start, stop))


class MaskedMean(_MaskedTotal):
    """Adds the sites' mean change to the model. Under Central privacy, it adds noise too."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        settings = SiteSettings.of(context.spec).secure_aggregation
        if settings is None:
            raise RuntimeError("MaskedMean needs spec.secureAggregation")
        self._settings = settings
        starts = accumulate((info.size for info in context.model), initial=0)
        self._starts = dict(zip(context.model, starts, strict=False))

    def finish(self) -> Reduced:
        last = self._vector.size - 1
        total = sum(int(self._words(place.start, place.stop).sum()) for place in places(last))
        if total % 2**WORD_BITS != int(self._words(last, last + 1)[0]):
            raise MasksDidNotCancel(self._context.reduction.round)
        return Reduced(self._context.combined, self._write)

    def _write(self, info: TensorInfo, into: Sink) -> None:
        context = self._context
        start = self._starts[info]
        for place, before in context.model[info].blocks():
            change = changes.decode(self._words(start + place.start, start + place.stop), self._settings)
            if privacy := context.spec.central_privacy:
                into[place] = noised_mean(before, change, privacy, context.reduction.expected_count)
            else:
                into[place] = changes.changed(before, change)


class MaskedSum(_MaskedTotal):
    """Gives the totals of the sites' sums, in the types that the rule Sum gives."""

    def finish(self) -> Reduced:
        reduction = self._context.reduction
        words = np.array(self._words(0, self._vector.size))
        if not sums.masks_have_cancelled(reduction.sums, words):
            raise MasksDidNotCancel(reduction.round)
        try:
            totals = sums.decode(reduction.sums, words)
        except sums.TotalTooLarge as error:
            raise CannotAdd(str(error)) from None

        def write(info: TensorInfo, into: Sink) -> None:
            into[0 : info.size] = totals[info.name].reshape(-1)

        infos = [
            TensorInfo(name, total.dtype.name, total.shape, section=Section.SUMS)
            for name, total in sorted(totals.items())
        ]
        return Reduced(infos, write)
