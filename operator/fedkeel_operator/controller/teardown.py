"""Deletes the Jobs that a Federation no longer wants."""

from fedkeel_operator.controller.children import Children
from fedkeel_operator.controller.states import has_ended, is_being_deleted
from fedkeel_operator.manifests.jobs import RUN_ANNOTATION
from fedkeel_operator.manifests.members_note import MembersNote
from fedkeel_operator.manifests.names import Object


async def delete_outdated_aggregator(
    children: Children, jobs: dict[str, Object], wanted: MembersNote | None
) -> bool:
    """Delete a consortium's aggregator unless it admits exactly the `wanted` members. Say whether it did.

    This does not wait for a valid replacement, because nothing may keep a revoked member in a run.
    """
    for job in jobs.values():
        note = MembersNote.on(job)
        if note and note != wanted and not (has_ended(job) or is_being_deleted(job)):
            await children.delete_job(job)
            return True
    return False


async def delete_jobs_of_earlier_runs(children: Children, jobs: dict[str, Object]) -> dict[str, Object]:
    """Delete the Jobs of another `runId`. Return the Jobs that exist then, even those still being deleted."""
    earlier = [job for job in jobs.values() if _run_id_of(job) != children.federation.spec.run_id]
    if not earlier:
        return jobs
    await delete_pods(children, earlier)
    return await children.jobs()


async def delete_pods(children: Children, jobs: list[Object]) -> None:
    """Delete these Jobs with their pods, and the pods that were kept for their logs."""
    if not jobs or not all(map(is_being_deleted, jobs)):
        await children.delete_kept_pods()
    for job in jobs:
        await children.delete_job(job)


def _run_id_of(job: Object) -> str | None:
    return job["metadata"].get("annotations", {}).get(RUN_ANNOTATION) or None
