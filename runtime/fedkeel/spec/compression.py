"""The part of the schema that says how tensors are compressed when they are sent."""

from typing import Literal, Self

from pydantic import ConfigDict, Field, model_validator

from fedkeel.spec.fields import Parameters, Section, cel

_CODEC = Parameters(
    "codec", {"clusters": ("KC", "SKC"), "keep": ("STC", "SKC"), "threshold": ("SCR",), "bits": ("EDEN",)}
)


class Codec(Section):
    """A codec and its parameters compress what is sent in one direction."""

    model_config = ConfigDict(json_schema_extra=cel(*_CODEC.rules()))

    codec: Literal["Lossless", "Float16", "KC", "STC", "SKC", "SCR", "EDEN"] = Field(
        "Lossless", description="All but Lossless carry the change since the model before."
    )
    clusters: int | None = Field(
        None, ge=2, le=256, description="For KC and SKC: how many values a tensor may take. Default: 6."
    )
    keep: float | None = Field(
        None, gt=0, le=1, description="For STC and SKC: the share of values that is sent. Default: 0.1."
    )
    threshold: float | None = Field(
        None,
        ge=0,
        allow_inf_nan=False,
        description="For SCR: drop slices at most this strong, relative to the strongest. Default: 0.",
    )
    bits: int | None = Field(None, ge=1, le=8, description="For EDEN: bits per value. Default: 8.")

    @property
    def is_lossy(self) -> bool:
        return self.codec != "Lossless"

    @model_validator(mode="after")
    def _check_parameters(self) -> Self:
        _CODEC.check(self)
        return self


class Compression(Section):
    """`spec.compression` chooses a codec for uploads and one for downloads."""

    upload: Codec = Field(Codec(), description="From the sites to the aggregator.")
    download: Codec = Field(Codec(), description="From the aggregator to the sites.")
    error_feedback: bool | None = Field(
        None,
        description="Whether what a codec leaves out is added to the next change. Default: for all but EDEN.",
    )

    def feeds_back(self, codec: Codec) -> bool:
        """Return whether what this codec leaves out is added to the next change."""
        if not codec.is_lossy:
            return False
        if self.error_feedback is not None:
            return self.error_feedback
        # EDEN's errors average out by themselves, and feeding them back can only add to them.
        return codec.codec != "EDEN"

    @property
    def is_lossy(self) -> bool:
        return self.upload.is_lossy or self.download.is_lossy

    @property
    def keeps_site_state(self) -> bool:
        return self.feeds_back(self.upload)
