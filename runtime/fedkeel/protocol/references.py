"""How an order names the content that its task starts from."""

from dataclasses import dataclass

OFFERED = "fedkeel:offered"
"""The owner of the values that `initialModel` offers for model 0."""
QUESTION = "fedkeel:question"
"""The owner of a workflow's question."""


@dataclass(frozen=True)
class Reference:
    """Names a model or a question by its content, so that it means the same after a restart."""

    round: int
    crc32: int
    owner: str = ""
    """Empty for a round's global model. Otherwise a site, GLOBAL_BEST, GLOBAL_LAST, OFFERED or QUESTION."""

    @property
    def id(self) -> str:
        """The key by which a site asks for the download. The first release fixed its form."""
        content = f"{self.round}-{self.crc32:08x}"
        if self.owner == OFFERED:
            return f"offered-{content}"
        if self.owner:
            return f"{self.owner}/{content}"
        return content

    def follows(self, other: "Reference") -> bool:
        """Whether both are global models, and this is the next one. Only then can it come as a delta."""
        return not self.owner and not other.owner and self.round == other.round + 1
