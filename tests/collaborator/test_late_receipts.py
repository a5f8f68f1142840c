"""A receipt and an assignment travel on different calls, so either may come first."""

import asyncio
from types import SimpleNamespace

import pytest

from fedkeel.collaborator.policy import SitePolicy
from fedkeel.collaborator.process.ipc import Done, LearnerSource
from fedkeel.collaborator.session import _Session
from fedkeel.process import first_finished
from fedkeel.protocol.tasks import Kind, Order, Outcome, Report, Verdict
from fedkeel.spec.site_settings import SiteSettings
from fedkeel.transport.messages import Assignment, Receipt, Stop, Welcome

FIRST, SECOND = Order(Kind.EVALUATE, 1), Order(Kind.EVALUATE, 2)


@pytest.mark.timeout(30)
@pytest.mark.parametrize(
    ("moment", "wanted"),
    [("task", SECOND), ("upload", FIRST), ("upload", SECOND), ("later", FIRST), ("later", SECOND)],
)
async def test_after_a_late_receipt_a_site_does_what_it_is_asked_next(moment, wanted):
    directives, submitted = asyncio.Queue(), []

    def assign_if(now):
        if now == moment and not submitted:
            directives.put_nowait(Assignment((wanted,), "restarted"))

    async def join():
        yield Welcome(0, 1, 0, {}, SiteSettings())
        yield Assignment((FIRST,), "dead")
        while True:
            yield await directives.get()

    async def run(build, request, *_):
        assign_if("task")
        return Done(Report(request.order, Outcome.OK))

    async def submit(report, tensors):
        assign_if("upload")
        await asyncio.sleep(0)
        if submitted:
            directives.put_nowait(Stop(""))
        elif moment == "later":
            asyncio.get_running_loop().call_later(
                0.05, directives.put_nowait, Assignment((wanted,), "restarted")
            )
        submitted.append(report.order)
        return Receipt(Verdict.COUNTED if submitted[1:] else Verdict.LATE, "restarted")

    source = LearnerSource(site="a", entrypoint="", code=None, state_dir=None, cache_dir=None)
    site = _Session(
        SimpleNamespace(join=join, submit=submit, has_slow_link=False),
        SimpleNamespace(run=run, inboxes={"a": None}),
        source,
        SitePolicy(),
        renewer=None,
    )
    await first_finished(site.listen(), site.work())
    assert submitted == [FIRST, wanted]
