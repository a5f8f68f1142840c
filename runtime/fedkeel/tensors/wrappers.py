"""Matches tensors' names across the wrappers of torch: torch.compile, DataParallel and Opacus."""

from collections.abc import Collection

_WRAPPERS = ("_orig_mod", "module", "_module")
"""The attributes under which the wrappers hold a module. Each becomes a part of its tensors' names."""


def counterparts(names: Collection[str], others: Collection[str]) -> dict[str, str]:
    """Map each of `names` to its counterpart among `others`, if it has one.

    The counterpart is the same name or, failing that, the only name that differs just in wrappers. For
    example, `module.fc.weight` matches `fc.weight`.
    """
    same = set(names) & set(others)
    found = {name: name for name in same}
    ours = _by_plain_name([name for name in names if name not in same])
    theirs = _by_plain_name([name for name in others if name not in same])
    for plain in ours.keys() & theirs.keys():
        if len(ours[plain]) == len(theirs[plain]) == 1:
            found[ours[plain][0]] = theirs[plain][0]
    return found


def _by_plain_name(names: Collection[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name in names:
        plain = ".".join(part for part in name.split(".") if part not in _WRAPPERS)
        groups.setdefault(plain, []).append(name)
    return groups
