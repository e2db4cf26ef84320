"""What both ends of the link between agent and coordinator agree on."""

from stallwatch.wire.endpoints import MAX_AGENT_MESSAGE_BYTES

MAX_COMMAND_BYTES = 1 << 20
MAX_OPEN_QUERIES = 16  # that one agent has passed on
KEEPALIVE_S = 10  # between pings, and again for the reply
GREETING_S = 30.0  # generous, because dropping many slow agents only makes them all reconnect
# gRPC's own threads answer pings even when Python is stuck, so an idle coordinator also sends an empty message.
IDLE_MESSAGE_S = 30.0
LEAVING_S = 10.0  # the longest that an agent waits for its ended ranks to be diagnosed

_REPORTS_PER_S = 1000  # from all nodes together, however often their ranks change state
_MIN_GAP_S, _MAX_GAP_S = 0.05, 5.0
_GAPS_PER_PERIOD = 10  # from one routine report to the next
_LONGEST_PERIOD_S = 20.0
_LONGEST_FIXED_PERIOD_S = 8.0  # for a coordinator that counts a node as lost after 15 s, however many there are

Options = list[tuple[str, int]]
_KEEPALIVE: Options = [
    ("grpc.keepalive_time_ms", KEEPALIVE_S * 1000),
    ("grpc.keepalive_timeout_ms", KEEPALIVE_S * 1000),
    ("grpc.http2.ping_timeout_ms", KEEPALIVE_S * 1000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.keepalive_permit_without_calls", 1),
]
AGENT_OPTIONS: Options = [
    *_KEEPALIVE,
    ("grpc.max_receive_message_length", MAX_COMMAND_BYTES),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),  # a shared connection would bring its own back-off
]
COORDINATOR_OPTIONS: Options = [
    *_KEEPALIVE,
    ("grpc.max_receive_message_length", MAX_AGENT_MESSAGE_BYTES),
    ("grpc.http2.min_ping_interval_without_data_ms", KEEPALIVE_S * 500),
    ("grpc.max_concurrent_streams", 8),
    ("grpc.max_connection_idle_ms", 60_000),
    ("grpc.server_handshake_timeout_ms", 30_000),
    # After a restart every agent calls at once, and gRPC would cancel all but the first thousand.
    ("grpc.server.max_pending_requests", 1 << 15),
    ("grpc.server.max_pending_requests_hard_limit", 1 << 16),
    # Measuring the link after each report would cost half as much again as the report. A fixed window does for dumps.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 1 << 20),
    ("grpc.enable_channelz", 0),
    ("grpc.so_reuseport", 0),  # or a second coordinator would silently take half of the agents
]


def report_gap_s(nodes: int) -> float:
    """The least time from an urgent report of one node to its next report."""
    return min(max(nodes / _REPORTS_PER_S, _MIN_GAP_S), _MAX_GAP_S)


def report_every_s(gap_s: float, allows_long_silence: bool = True) -> float:
    """How long after the gap a node reports although nothing has changed."""
    longest_s = _LONGEST_PERIOD_S if allows_long_silence else _LONGEST_FIXED_PERIOD_S
    return max(1.0, min(_GAPS_PER_PERIOD * gap_s, longest_s) - gap_s)


def allowed_silence_s(gap_s: float) -> float:
    """How long the coordinator must wait for the next report of a node that it has given this gap."""
    return 1.5 * (gap_s + report_every_s(gap_s))
