"""What travels with an order or a report: named sections of tensors, one after another in one buffer."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from fedkeel.tensors.dtypes import Array, Bytes, Model, TensorError
from fedkeel.tensors.layout import Layout, Section, TensorInfo

HAS_STEPPED = "fedkeel:stepped"
"""A flag in the optimizer's section.

It is false in model 0, whose optimizer tensors are only placeholders.
"""


class BundleLayout:
    """The layout of each section of a bundle. A section with no tensors is left out."""

    def __init__(self, sections: Mapping[Section, Layout]) -> None:
        self.sections = dict(sections)
        self.nbytes = 0
        self._starts: dict[Section, int] = {}
        for section, layout in sections.items():
            self._starts[section] = self.nbytes
            self.nbytes += layout.nbytes

    @classmethod
    def of(cls, infos: Iterable[TensorInfo]) -> Self:
        by_section: dict[Section, list[TensorInfo]] = {}
        for info in infos:
            by_section.setdefault(info.section, []).append(info)
        return cls({section: Layout(found) for section, found in by_section.items()})

    @classmethod
    def from_text(cls, text: str) -> Self:
        rows_by_section = {Section(name): rows for name, rows in json.loads(text).items()}
        return cls({section: Layout.from_rows(rows, section) for section, rows in rows_by_section.items()})

    @cached_property
    def text(self) -> str:
        """The layout as JSON. One string is quicker to send and to compare than a row for each tensor."""
        return json.dumps({section: layout.rows() for section, layout in self.sections.items()})

    def __iter__(self) -> Iterator[TensorInfo]:
        for layout in self.sections.values():
            yield from layout

    def __len__(self) -> int:
        return sum(map(len, self.sections.values()))

    def offset_of(self, info: TensorInfo) -> int:
        return self._starts[info.section] + self.sections[info.section].offsets[info.name]

    @cached_property
    def fused(self) -> "BundleLayout":
        """The same buffer with each section fused. See `Layout.fused`."""
        return BundleLayout({section: layout.fused for section, layout in self.sections.items()})

    def only(self, section: Section) -> "BundleLayout":
        return BundleLayout({section: self.sections[section]})

    def covered_by(self, unit: TensorInfo) -> Sequence[TensorInfo]:
        return self.sections[unit.section].covered_by(unit)

    def part(self, buffer: Bytes, section: Section) -> Bytes:
        """The bytes of one section."""
        start = self._starts[section]
        return buffer[start : start + self.sections[section].nbytes]

    def require_same(self, other: "BundleLayout") -> None:
        if other.sections.keys() != self.sections.keys():
            raise TensorError(f"it has the sections {_listed(other)}, and should have {_listed(self)}")
        for section, layout in self.sections.items():
            layout.require_same(other.sections[section])


@dataclass(frozen=True)
class Bundle:
    """A bundle in memory. Its tensors are views of its buffer."""

    layout: BundleLayout
    buffer: Bytes

    @classmethod
    def of(cls, section: Section, tensors: Mapping[str, Array]) -> Self:
        """Copy some tensors into a new bundle of one section."""
        layout = Layout.of(tensors, section=section)
        buffer = layout.gather(tensors, np.zeros(layout.nbytes, np.uint8))
        return cls(BundleLayout({section: layout}), buffer)

    def __getitem__(self, section: Section) -> Model:
        """The tensors of a section. There are none if the bundle lacks it."""
        if section not in self.layout.sections:
            return {}
        return self.layout.sections[section].views(self.layout.part(self.buffer, section))

    def fill(self, section: Section, tensors: Mapping[str, Array]) -> None:
        """Copy in the values of a section, which have to fit its layout."""
        self.layout.sections[section].gather(tensors, self.layout.part(self.buffer, section))

    def arrays(self) -> dict[TensorInfo, Array]:
        """The tensors of all sections."""
        found: dict[TensorInfo, Array] = {}
        for section, layout in self.layout.sections.items():
            found.update(zip(layout, self[section].values(), strict=True))
        return found


def _listed(layout: BundleLayout) -> str:
    return " and ".join(layout.sections)
