"""An event loop on which waiting takes no time, and processes that can die on it."""

import asyncio
import contextvars
import selectors

_life = contextvars.ContextVar("life", default=None)


class Died(BaseException):
    """Unwinds the code of a process that is no more."""


class Life:
    """One process. Whatever it starts belongs to it too."""

    def __init__(self, machine, activity):
        self.machine = machine
        self.dead = False
        self.frozen_until = 0
        context = contextvars.copy_context()
        context.run(_life.set, self)
        self.task = asyncio.get_running_loop().create_task(activity, context=context)
        self.on_death = []

    @staticmethod
    def current():
        return _life.get()

    def kill(self):
        """Unlike a real one it is still unwound, but from here on it cannot reach the disk or the network."""
        if not self.dead:
            self.dead, self.died_at = True, self.task.get_loop().time()
            self.task.cancel()
            for callback in self.on_death:
                callback()

    async def thawed(self):
        while (seconds := self.frozen_until - asyncio.get_running_loop().time()) > 1e-6:
            await asyncio.sleep(seconds)


class _Selector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every task waits for another"
        self.now += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self, delay):
        self._clock = _Selector()
        self._delay = delay
        self._busy_until = {}
        super().__init__(self._clock)

    def time(self):
        return self._clock.now

    def run_in_executor(self, executor, function, *arguments):
        """Work for a thread is done on the loop, some time later, and in order for each executor."""
        future, life = self.create_future(), Life.current()

        def work():
            if future.done():
                return
            try:
                if life.dead:
                    raise Died
                future.set_result(function(*arguments))
            except Died:
                future.cancel()
            except Exception as error:
                future.set_exception(error)

        start = max(self.time(), life.frozen_until, self._busy_until.get(executor, 0))
        self._busy_until[executor] = start + self._delay()
        self.call_at(self._busy_until[executor], work)
        return future
