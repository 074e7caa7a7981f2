"""Reading the Ingress's one line for each request."""

import json
import re

from loadtest.harness.servers import wait_for

_LINE = re.compile(r'^INFO (\S+ \S+) .*? -- (\{"event": "request".*\})$', re.MULTILINE)


def request_lines(server):
    """From every replica, oldest first."""
    return [json.loads(line) for _, line in sorted(_LINE.findall(server.replica_logs("Ingress")))]


def line_of(server, response):
    def found():
        wanted = response.headers["x-request-id"]
        return [line for line in request_lines(server) if line["id"] == wanted]

    (line,) = wait_for(found, 20, "the request's log line")
    return line
