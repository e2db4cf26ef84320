"""Every setting, with its type, its limits and its default."""

import ipaddress
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from stallwatch.model.vocabulary import OnIncident
from stallwatch.settings.checks import CheckSettings
from stallwatch.settings.gpu import GpuSettings
from stallwatch.settings.kubernetes import KubernetesSettings

AGENT_HTTP = "127.0.0.1:9473"
COORDINATOR_HTTP = "127.0.0.1:9475"
DEFAULT_SAMPLE_EVERY_S = 55.0
DEFAULT_GATHER_ALL_UP_TO = 256


def split_address(address: str) -> tuple[str, int]:
    host, colon, port = address.rpartition(":")
    if not colon or not port.isdecimal() or int(port) > 65535 or "/" in host:
        raise ValueError("expected HOST:PORT, such as 127.0.0.1:9473")
    return host.strip("[]") or "0.0.0.0", int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _address(address: str) -> str:
    split_address(address)
    return address


def _url(url: str) -> str:
    try:
        parts = urlsplit(url)
        is_sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_sound = False
    if not is_sound or not url.isprintable() or " " in url:
        raise ValueError("expected an http:// or https:// URL")
    return url


def _address_or_url(text: str) -> str:
    return _url(text) if "://" in text else _address(text)


def _word(word: object) -> str:
    return str(word).strip().lower()


def _not_a_switch(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


Address = Annotated[str, AfterValidator(_address)]
Url = Annotated[str, AfterValidator(_url)]
Number = Annotated[float, BeforeValidator(_not_a_switch)]
Location = Annotated[Path, AfterValidator(Path.expanduser)]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    state_dir: Location = Field(default=Path(".stallwatch"), description="Where incidents and warnings are kept.")
    stall_after: Number | None = Field(
        default=None,
        gt=0,
        description="Seconds without a sign of work before a late rank is called stalled; 60 if unset.",
    )
    on_incident: Annotated[OnIncident, BeforeValidator(_word)] = Field(
        default=OnIncident.REPORT, description="`report`, or `abort` to end the job's ranks once the evidence is saved."
    )
    socket: Location | None = Field(default=None, description="The agent's unix socket.")
    http: Annotated[str, AfterValidator(_address_or_url)] | None = Field(
        default=None, description="HOST:PORT for /metrics, the pages and the API. Commands that ask also take a URL."
    )
    node: str | None = Field(
        default=None, min_length=1, max_length=253, description="This node's name; the host name if unset."
    )
    sample_every: Number = Field(
        default=DEFAULT_SAMPLE_EVERY_S,
        ge=0,
        description="Seconds between samples of entries, which catch mismatches that do not hang; 0 turns them off.",
    )
    sample_legacy_nccl: bool = Field(
        default=False, description="Sample legacy NCCL too, where reading a moving job is unsafe."
    )
    gather_all_up_to: int = Field(
        default=DEFAULT_GATHER_ALL_UP_TO,
        ge=0,
        description="The largest job whose dumps are all gathered into the incident.",
    )
    max_state_mb: Number = Field(default=2048.0, gt=0, description="The size cap of the state folder.")
    max_state_days: Number = Field(default=30.0, gt=0, description="The age cap of the state folder.")
    coordinator: Address | None = Field(
        default=None, description="HOST:PORT of the coordinator that the agent reports to; its own if unset."
    )
    listen: Address = Field(default="127.0.0.1:9474", description="HOST:PORT at which the coordinator accepts agents.")
    tls_cert: Location | None = Field(default=None, description="This process's certificate chain for gRPC, as PEM.")
    tls_key: Location | None = Field(default=None, description="The private key of `tls_cert`, as PEM.")
    tls_ca: Location | None = Field(
        default=None,
        description="The authority that signed the other end's certificate. A coordinator that has it, and no "
        "`agent_token_file`, demands a certificate of every agent.",
    )
    agent_token_file: Location | None = Field(default=None, description="The token that agents show the coordinator.")
    http_token_file: Location | None = Field(default=None, description="The token for the pages and the API.")
    insecure: bool = Field(default=False, description="Allow gRPC, pages and API off loopback without TLS or tokens.")
    webhook_url: Url | None = Field(
        default=None, repr=False, description="Where each incident and its resolution are posted."
    )
    webhook_format: Annotated[Literal["json", "slack"], BeforeValidator(_word)] = Field(
        default="json", description="`json`, or `slack` for an incoming webhook."
    )
    external_url: Url | None = Field(default=None, description="Where people reach the pages, for links.")
    log_level: Annotated[Literal["debug", "info", "warning", "error"] | None, BeforeValidator(_word)] = Field(
        default=None,
        description="How much stallwatch logs. `debug` says why each suspected hang did or did not become an incident. "
        "If unset, `info` for an agent or a coordinator, and `warning` under `stallwatch run`.",
    )
    gpu: GpuSettings = GpuSettings()
    checks: CheckSettings = CheckSettings()
    kubernetes: KubernetesSettings = KubernetesSettings()
