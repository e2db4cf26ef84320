"""The top-level settings, each with its type, limits, default and description.

`scripts/generate-reference` turns these and the sections' descriptions into docs/reference/settings.md.
"""

import ipaddress
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from stallwatch.model.vocabulary import OnIncident
from stallwatch.settings.checks import CheckSettings
from stallwatch.settings.gpu import GpuSettings
from stallwatch.settings.kubernetes import KubernetesSettings
from stallwatch.settings.recovery import RecoverySettings
from stallwatch.settings.slurm import SlurmSettings
from stallwatch.settings.types import ANY_CASE, Days, Location, Name, Number, Seconds

AGENT_HTTP = "127.0.0.1:9473"
COORDINATOR_HTTP = "127.0.0.1:9475"
DEFAULT_SAMPLE_EVERY_S = 55.0
DEFAULT_GATHER_ALL_UP_TO = 256


def split_address(address: str) -> tuple[str, int]:
    """Splits HOST:PORT. An empty host means all interfaces. Raises ValueError."""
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


def _check_address(address: str) -> str:
    split_address(address)
    return address


def _check_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not url.isprintable() or " " in url:
        raise ValueError("expected an http:// or https:// URL")
    return url


def _check_address_or_url(text: str) -> str:
    return _check_url(text) if "://" in text else _check_address(text)


Address = Annotated[Name, AfterValidator(_check_address)]
Url = Annotated[str, AfterValidator(_check_url)]


class Settings(BaseModel):
    """All settings of an agent, a coordinator or a command. Each process reads those that apply to it."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    state_dir: Location = Field(
        default=Path(".stallwatch"),
        description="The state folder, where incidents, snapshots and warnings are saved. Two coordinators must not "
        "share one.",
    )
    stall_after: Seconds | None = Field(
        default=None,
        gt=0,
        description="Seconds for which a rank may show no sign of work, while other ranks wait for it, before it is "
        "reported as stalled. If unset, 60. Setting it also lets `on_incident: abort` act on verdicts "
        "that are not proven.",
    )
    hard_limit: Seconds | None = Field(
        default=None,
        gt=0,
        description="Seconds for which a job, or a rank that others wait for, may call no collective. After that it "
        "is reported even if it is working or in an allowed wait, and `on_incident: abort` ends it. If unset, such a "
        "wait is reported at 90% of the process group's timeout.",
    )
    on_incident: Annotated[OnIncident, ANY_CASE] = Field(
        default=OnIncident.REPORT,
        description="What to do about an incident. `report` only reports it. `abort` saves the evidence, sends "
        "SIGTERM to the job's ranks, and SIGKILL after `recovery.grace`. It always acts on a proven verdict. It "
        "acts on other verdicts only if `stall_after` is set and the job has still not moved once the "
        "evidence is saved. `recover` carries out the incident's action: stop, retry or replace the node.",
    )
    socket: Location | None = Field(
        default=None,
        description="The unix socket on which the agent listens for ranks. If unset, `/run/stallwatch/agent.sock` for "
        "root and `/tmp/stallwatch-<uid>/agent.sock` for other users.",
    )
    share_hook: bool = Field(
        default=False,
        description="Have `stallwatch agent` put a copy of the hook into the folder of its socket. A container that "
        "mounts that folder, and has it on Python's path, then needs no stallwatch in its image.",
    )
    http: Annotated[Name, AfterValidator(_check_address_or_url)] | None = Field(
        default=None,
        description="The HOST:PORT on which to serve `/metrics`, the web pages and the API. If unset, an agent uses "
        "`127.0.0.1:9473`, a coordinator uses `127.0.0.1:9475`, and `stallwatch run` opens no port. For "
        "commands such as `status`, it is the agent or coordinator to ask, and may also be a URL.",
    )
    node: Name | None = Field(
        default=None,
        min_length=1,
        max_length=253,
        description="This node's name in incidents and metrics. If unset, the host name. On Kubernetes it must be the "
        "name of the Node.",
    )
    sample_every: Seconds = Field(
        default=DEFAULT_SAMPLE_EVERY_S,
        ge=0,
        description="Seconds between two comparisons of the ranks' recent Flight Recorder entries while a job runs. "
        "They find mismatched collectives that do not cause a hang. After a job's first minute, the gap grows so "
        "that reading takes 0.01% of the time by default: to about 3 minutes for a full buffer of 2,000 entries. "
        "0 turns them off.",
    )
    sample_legacy_nccl: bool = Field(
        default=False,
        description="Also make those comparisons on legacy NCCL (torch's ordinary `nccl` backend). Reading its Flight "
        "Recorder while the job runs can harm the job.",
    )
    gather_all_up_to: int = Field(
        default=DEFAULT_GATHER_ALL_UP_TO,
        ge=0,
        description="The largest number of ranks for which all dumps are collected into an incident. For a larger "
        "job, the incident gets at most 64: those of the culprits and of a few other ranks. The rest stay "
        "on their nodes, and `stallwatch incidents fetch` collects them.",
    )
    max_state_mb: Number = Field(
        default=2048.0,
        gt=0,
        description="The size limit of the state folder, in MB. Above it, the oldest incidents and snapshots are "
        "deleted, except open incidents of running jobs. `stallwatch incidents fetch` adds at most half "
        "of this size to an incident.",
    )
    max_state_days: Days = Field(
        default=30.0,
        gt=0,
        description="Days after which incidents and snapshots are deleted, except open incidents of running jobs.",
    )
    coordinator: Address | None = Field(
        default=None,
        description="The HOST:PORT of the coordinator that this agent, or `stallwatch run`, reports to. If unset, the "
        "agent runs a coordinator inside its own process, which sees only this node.",
    )
    listen: Address = Field(
        default="127.0.0.1:9474",
        description="The HOST:PORT on which the coordinator accepts agents. An address other than loopback needs "
        "`tls_cert` and `tls_key`, and also `agent_token_file` or `tls_ca`.",
    )
    tls_cert: Location | None = Field(
        default=None,
        description="A PEM file with this process's certificate chain, for the connection between agent and "
        "coordinator. A coordinator's certificate must be valid for the name that agents use to reach it. "
        "An agent may use a certificate instead of a token. Needs `tls_key`.",
    )
    tls_key: Location | None = Field(default=None, description="A PEM file with the private key of `tls_cert`.")
    tls_ca: Location | None = Field(
        default=None,
        description="A PEM file with the certificate authority that signed the other side's certificate. If unset, an "
        "agent trusts the public authorities. A coordinator that has `tls_ca` and no `agent_token_file` "
        "requires a certificate from every agent. Commands that are given an `https://` URL trust it in "
        "addition to the public authorities.",
    )
    agent_token_file: Location | None = Field(
        default=None,
        description="A file with the token that agents send to the coordinator. A token has at least 16 ASCII "
        "characters. An agent sends the first line, and a coordinator accepts any line. The file is read "
        "again for each new connection, so you can replace a token without a restart.",
    )
    http_token_file: Location | None = Field(
        default=None,
        description="A file with the token for the web pages and the API. Servers and commands both read it. Without "
        "it, the pages and the API answer only on loopback, where each user sees their own jobs. `/healthz` never "
        "needs a token.",
    )
    metrics_need_token: bool = Field(
        default=False,
        description="Whether `/metrics` needs the token too. Its labels name jobs, teams, nodes and lines of code. "
        "Needs `http_token_file`.",
    )
    insecure: bool = Field(
        default=False,
        description="Allow agents' connections, the web pages and the API on addresses other than loopback without "
        "TLS or tokens. A token or certificate that is set is still required.",
    )
    webhook_url: Url | None = Field(
        default=None,
        repr=False,
        description="The URL to which each incident is posted, when it opens, is acted on, and is resolved. A "
        "failed post is retried for a day. The URL is never logged.",
    )
    webhook_format: Annotated[Literal["json", "slack", "alertmanager"], ANY_CASE] = Field(
        default="json",
        description="The format of those posts: `json` for your own receiver, `slack` for a Slack incoming webhook, "
        "or `alertmanager` for Alertmanager's `/api/v2/alerts`.",
    )
    external_url: Url | None = Field(
        default=None,
        description="The URL at which people reach the web pages, such as that of a proxy. Links in webhook posts "
        "start with it. If unset, they use the `http` address.",
    )
    log_level: Annotated[Literal["debug", "info", "warning", "error"] | None, ANY_CASE] = Field(
        default=None,
        description="How much stallwatch logs. `debug` says why each suspected hang did or did not become an incident. "
        "If unset, `info` for an agent or a coordinator, and `warning` under `stallwatch run`.",
    )
    recovery: RecoverySettings = RecoverySettings()
    slurm: SlurmSettings = SlurmSettings()
    gpu: GpuSettings = GpuSettings()
    checks: CheckSettings = CheckSettings()
    kubernetes: KubernetesSettings = KubernetesSettings()

    @property
    def faults_folder(self) -> Path:
        return self.gpu.faults_dir or self.state_dir / "nodes"
