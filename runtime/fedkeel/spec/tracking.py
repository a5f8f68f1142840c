"""The `tracking` section of a Federation: where the aggregator reports the run."""

import re
from typing import Self

from pydantic import ConfigDict, Field, model_validator

from fedkeel.spec.fields import Section, cel

_URI = r"^https?://([-A-Za-z0-9_.]+|\[[0-9A-Fa-f:]+\])(:[0-9]{1,5})?(/[-A-Za-z0-9_.~%/]*)?$"
"""This is checked by a rule, because the error of a field's pattern would print a password in the value."""
_BAD_URI = (
    "uri has to be an http:// or https:// address with no user, password or query, such as "
    "http://mlflow:5000; put credentials in MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME and "
    "MLFLOW_TRACKING_PASSWORD"
)


class Mlflow(Section):
    """`spec.tracking.mlflow` names an MLflow server, and an experiment on it."""

    model_config = ConfigDict(json_schema_extra=cel((f"self.uri.matches(r'{_URI}')", _BAD_URI)))

    uri: str = Field(max_length=2048, description="The server's address, such as http://mlflow:5000.")
    experiment: str | None = Field(
        None,
        min_length=1,
        max_length=256,
        description="The experiment, which is created if it is missing. Default: the Federation's name.",
    )

    @model_validator(mode="after")
    def _check_uri(self) -> Self:
        if not re.fullmatch(_URI, self.uri):
            raise ValueError(_BAD_URI)
        return self


class Tracking(Section):
    """`spec.tracking` says where the run's metrics, settings and result files are sent."""

    mlflow: Mlflow = Field(description="An MLflow server. Its credentials are never in the manifest.")
