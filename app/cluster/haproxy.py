"""Having HAProxy pass each client's address on. This module must import nothing of Serve's.

Serve has no setting for that. It does write its variable for the balancing algorithm at the end of
HAProxy's `defaults` section, so one more line can follow the value.
"""

import os

CLIENT_HEADER = "x-kimi-client"  # HAProxy appends it, so the last one is never the client's own
_VARIABLE = "RAY_SERVE_HAPROXY_BALANCE_ALGORITHM"
_LINE = f"\n    option forwardfor header {CLIENT_HEADER}"


def name_clients() -> None:
    os.environ[_VARIABLE] = os.environ.get(_VARIABLE, "leastconn").removesuffix(_LINE) + _LINE


def hides_clients() -> bool:
    """In a replica, which has the variables with which Serve started HAProxy."""
    is_on = os.environ.get("RAY_SERVE_ENABLE_HA_PROXY") == "1"
    return is_on and not os.environ.get(_VARIABLE, "").endswith(_LINE)
