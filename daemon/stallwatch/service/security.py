"""Chooses the TLS settings and the token for the connection between an agent and its coordinator.

An address other than loopback needs both encryption and authentication, unless the user has passed --insecure.
"""

from stallwatch.settings.schema import Settings, is_loopback, split_address
from stallwatch.wire.credentials import BadCredentials, Credentials

_OR_INSECURE = "On a network that you trust, you can pass --insecure instead."


def coordinator_credentials(settings: Settings) -> Credentials:
    """What the coordinator listens with. Raises BadCredentials if the settings are incomplete or unsafe."""
    credentials = _credentials(settings, use_tls=settings.tls_cert is not None)
    if settings.tls_ca and not settings.tls_cert:
        raise BadCredentials("a coordinator with tls_ca needs tls_cert and tls_key too")
    if _must_be_safe(settings, settings.listen) and not (
        credentials.use_tls and (credentials.token_file or credentials.authority)
    ):
        raise BadCredentials(
            f"other machines can reach {settings.listen}, so the coordinator needs TLS and a way to check agents.\n"
            f"Set tls_cert and tls_key, and also either agent_token_file or tls_ca.\n{_OR_INSECURE}"
        )
    return credentials


def agent_credentials(settings: Settings, address: str) -> Credentials:
    """What an agent connects to `address` with. Raises BadCredentials if the settings are incomplete or unsafe."""
    must_be_safe = _must_be_safe(settings, address)
    if must_be_safe and not (settings.agent_token_file or settings.tls_cert):
        raise BadCredentials(
            f"the coordinator's address, {address}, is not loopback, so this agent must prove who it is.\n"
            "Set either agent_token_file, or tls_cert and tls_key. Also set tls_ca, unless a public authority signed "
            f"the coordinator's certificate.\n{_OR_INSECURE}"
        )
    return _credentials(settings, use_tls=must_be_safe or bool(settings.tls_ca or settings.tls_cert))


def _must_be_safe(settings: Settings, address: str) -> bool:
    return not (settings.insecure or is_loopback(split_address(address)[0]))


def _credentials(settings: Settings, use_tls: bool) -> Credentials:
    if (settings.tls_cert is None) != (settings.tls_key is None):
        raise BadCredentials("tls_cert and tls_key go together: set both or neither")
    credentials = Credentials(use_tls, settings.tls_cert, settings.tls_key, settings.tls_ca, settings.agent_token_file)
    credentials.check()
    return credentials
