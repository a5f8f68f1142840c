"""Plays whole rounds against a real aggregator."""

from fedkeel.protocol.tasks import Kind


class Rounds:
    def __init__(self, stage):
        self.stage, self.number = stage, 0

    async def start(self, model, count, **options):
        names = ["a", *(f"b{i:02}" for i in range(1, count))]
        await self.stage.start(model, sites=names, rounds=99, **options)
        self.sites, self.model = [self.stage.a, *map(self.stage.site, names[1:])], model
        return self

    async def rate(self):
        return (await self.sites[0].order(Kind.TRAIN, self.number + 1)).learning_rate

    async def play(self, models, weights=None):
        """Return the model that the round made."""
        self.number += 1
        for site, model, weight in zip(self.sites, models, weights or [1] * len(models), strict=True):
            await site.evaluate(self.number - 1)
            await site.train(self.number, model, weight=weight)
        self.model = await self.stage.model_after(self.number)
        return self.model
