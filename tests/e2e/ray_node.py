"""Starts a Ray worker node from start parameters in JSON.

`ray start` cannot be used: it refuses to join a cluster that listens only on loopback.
"""

import json
import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

if __name__ == "__main__":
    parameters = RayParams(**json.loads(sys.argv[1]), dashboard_agent_listen_port=0)
    node = Node(parameters, head=False, spawn_reaper=False)
    print("Joined as", parameters.node_ip_address, flush=True)
    signal.pause()
