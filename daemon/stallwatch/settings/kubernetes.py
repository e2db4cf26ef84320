"""The `kubernetes:` section of the settings."""

import os
import re
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from stallwatch.settings.types import Location, Name

_NAME = r"[a-z0-9][a-z0-9.-]{0,252}"


class KubernetesSettings(BaseModel):
    """How the agent and the coordinator use the Kubernetes API server."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    enabled: bool = Field(
        default=False,
        description="Use the Kubernetes API server. An agent then looks up each rank's pod, and a coordinator writes "
        "each incident as an Event. The Helm chart turns it on.",
    )
    node_condition: bool = Field(
        default=False,
        description="Have the agent keep the condition `StallwatchGpuFault` on its Node. Needs `enabled`.",
    )
    pod_conditions: bool = Field(
        default=True,
        description="Under `recover`, have the coordinator set the condition `StallwatchStop` or `StallwatchRetry` on "
        "a job's pods before it ends their ranks. It has no effect without `enabled`.",
    )
    taint: bool = Field(
        default=False,
        description="Under `recover`, have the coordinator put the taint `stallwatch.io/unfit` on a node that a job "
        "must leave out, until the node is fit again. Needs `enabled`.",
    )
    api_server: str | None = Field(
        default=None,
        description="The `https://` URL of the API server. If unset, that of the cluster in which the pod runs.",
    )
    credentials: Location = Field(
        default=Path("/var/run/secrets/kubernetes.io/serviceaccount"),
        description="The folder with the files `token` and `ca.crt` for the API server. The default is that of the "
        "pod's ServiceAccount.",
    )
    own_pod: str | None = Field(
        default=None,
        description="For an agent that runs as a sidecar: its pod, as `NAMESPACE/NAME/UID`. All its ranks then belong "
        "to that pod, and no pod is looked up.",
    )
    own_workload: Name = Field(
        default="",
        max_length=320,
        description="For an agent that runs as a sidecar: the workload that owns its pod, such as `Job/train`.",
    )

    @property
    def server(self) -> str:
        """The API server's URL, or an empty string if it is not known."""
        if self.api_server:
            return self.api_server.rstrip("/")
        host, port = os.environ.get("KUBERNETES_SERVICE_HOST", ""), os.environ.get("KUBERNETES_SERVICE_PORT", "443")
        return host and f"https://{f'[{host}]' if ':' in host else host}:{port}"

    @field_validator("api_server")
    @classmethod
    def _require_https(cls, url: str | None) -> str | None:
        """Every request carries the token, so it must be encrypted."""
        if url is not None and not re.fullmatch(r"(?i:https)://[^/\s]+(/\S*)?", url):
            raise ValueError("expected an https:// URL")
        return url

    @field_validator("own_pod")
    @classmethod
    def _check_own_pod(cls, pod: str | None) -> str | None:
        if pod is not None and not re.fullmatch(f"{_NAME}/{_NAME}/{_NAME}", pod):
            raise ValueError("expected NAMESPACE/NAME/UID")
        return pod

    @model_validator(mode="after")
    def _check_combination(self) -> "KubernetesSettings":
        for name in ("node_condition", "taint"):
            if getattr(self, name) and not self.enabled:
                raise ValueError(f"{name} needs `enabled: true` in the same section")
        if self.enabled and not self.server:
            raise ValueError("set api_server, because this process is not in a pod (KUBERNETES_SERVICE_HOST is unset)")
        return self
