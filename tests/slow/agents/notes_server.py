"""An MCP server on standard input and output, with one tool. Codex starts it in test_codex.py."""

import json
import sys

FIND = {
    "name": "find",
    "description": "Find a note.",
    "inputSchema": {"type": "object", "properties": {"topic": {"type": "string"}}, "required": ["topic"]},
    # Codex asks for approval before it runs a tool that may change something.
    "annotations": {"readOnlyHint": True},
}


def answer(method, params):
    if method == "initialize":
        about = {"name": "notes", "version": "1"}
        return {"protocolVersion": params["protocolVersion"], "capabilities": {"tools": {}}, "serverInfo": about}
    if method == "tools/list":
        return {"tools": [FIND]}
    if method == "tools/call":
        return {"content": [{"type": "text", "text": f"The note on {params['arguments']['topic']} says: oolong."}]}
    return {}


for line in sys.stdin:
    request = json.loads(line)
    if "id" in request:
        result = answer(request["method"], request.get("params"))
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
