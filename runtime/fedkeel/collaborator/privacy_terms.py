"""How the `privacy` of an external site's site.yaml meets that of the federation."""

from collections.abc import Iterator

from fedkeel.spec.privacy import SHOWS_BATCHES
from fedkeel.spec.site_file import RequiredPrivacy
from fedkeel.spec.site_settings import SiteSettings


def objection(required: RequiredPrivacy | None, settings: SiteSettings) -> str | None:
    """Return why the site does not work under the federation's privacy, or None if it does."""
    record = settings.record_privacy
    if required and required.mode == "Local" and not settings.privacy:
        fix = "; to accept Record instead, add mode: Record to privacy in site.yaml" if record else ""
        return f"this site requires spec.privacy with mode Local{fix}"
    if required and required.mode == "Record" and not record:
        return "this site requires spec.privacy with mode Record"
    allowed = required.disclose if required else []
    # Withholding the count would not do. With a weight of 1 among counts, the site would all but vanish.
    if record and record.discloses("ExampleCount") and "ExampleCount" not in allowed:
        return (
            "the federation weighs sites by their number of examples, which this site keeps to itself; "
            "add ExampleCount to privacy.disclose in site.yaml, or remove it from spec.privacy.disclose"
        )
    return None


def applied(required: RequiredPrivacy | None, settings: SiteSettings) -> SiteSettings:
    """Return the settings with the site's own limit, and with only the disclosures that it allows."""
    if required and required.mode == "Local" and settings.privacy:
        limit = {"max_epsilon": required.max_epsilon, "delta": required.delta}
        settings = settings.model_copy(update={"privacy": settings.privacy.model_copy(update=limit)})
    record = settings.record_privacy
    if record is None:
        return settings
    allowed = required.disclose if required else []
    record = record.model_copy(update={"disclose": list(filter(record.discloses, allowed))})
    if required and required.sample_rate:
        record = record.model_copy(update={"sample_rate": required.sample_rate})
    return settings.model_copy(update={"record_privacy": record, "own_budget": required})


def summary(required: RequiredPrivacy | None, settings: SiteSettings) -> Iterator[str]:
    """Say, for `fedkeel join --check`, what Record privacy would mean at this site."""
    privacy = applied(required, settings).record_privacy
    if privacy is None:
        return
    if required:
        yield f"The site stops before epsilon {required.max_epsilon:g} at delta {required.delta:g}"
    else:
        limit = f"epsilon {privacy.max_epsilon:g}" if privacy.max_epsilon else "none"
        yield f"The site's limit is the federation's ({limit}); to set its own, add privacy to site.yaml"
    uncovered = ["the scores of evaluate", *(privacy.disclose or ())]
    yield f"These leave with no noise: {', '.join(uncovered)}"
    if privacy.sample_rate is None:
        yield SHOWS_BATCHES
