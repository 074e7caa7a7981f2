"""An MCP server on standard input and output, with one tool that looks up a ticket."""

import json
import sys

TOOL = {
    "name": "find_ticket",
    "description": "Looks up a ticket.",
    "inputSchema": {
        "type": "object",
        "properties": {"number": {"type": "integer"}},
        "required": ["number"],
    },
    "annotations": {"readOnlyHint": True},
}


def result(method, parameters):
    if method == "initialize":
        return {
            "protocolVersion": parameters["protocolVersion"],
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "tracker", "version": "1"},
        }
    if method == "tools/list":
        return {"tools": [TOOL]}
    if method == "tools/call":
        text = f"Ticket {parameters['arguments']['number']} is about the lighthouse."
        return {"content": [{"type": "text", "text": text}]}
    return None


for line in sys.stdin:
    request = json.loads(line)
    if "id" in request:
        found = result(request["method"], request.get("params", {}))
        unknown = {"error": {"code": -32601, "message": "Method not found"}}
        reply = {"result": found} if found else unknown
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"]} | reply), flush=True)
