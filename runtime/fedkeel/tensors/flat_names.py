"""The names that the first release gave to the optimizer's tensors.

That release had no sections, so it sent the optimizer's state as part of the model, under a prefix. Three
things that it released still use those names: the wire protocol, a custom rule's arguments and stored format
1. They translate here, and no other code knows the prefix.
"""

from fedkeel.tensors.bundle import HAS_STEPPED
from fedkeel.tensors.layout import Section, TensorInfo

_FLAG = "fedkeel:optimizer"
_PREFIX = "fedkeel:optimizer/"


def flat_name(info: TensorInfo) -> str:
    if info.section is not Section.OPTIMIZER:
        return info.name
    if info.name == HAS_STEPPED:
        return _FLAG
    return _PREFIX + info.name


def from_flat_name(name: str) -> tuple[Section, str]:
    """Return the section that a name of the first release belongs to, and the name within it."""
    if name == _FLAG:
        return Section.OPTIMIZER, HAS_STEPPED
    if name.startswith(_PREFIX):
        return Section.OPTIMIZER, name.removeprefix(_PREFIX)
    return Section.MODEL, name
