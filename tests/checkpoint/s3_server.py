"""moto's S3 server on loopback, behind a layer that logs requests and spoils chosen ones.

Run as a program, it prints its port and serves until its standard input closes.
"""

import io
import json
import logging
import re
import sys
import threading
import time

from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

s3, lock, faults, log = create_backend_app("s3"), threading.Lock(), [], []


def error(status):
    code = {403: "AccessDenied", 500: "InternalError", 503: "SlowDown"}[status]
    return Response(f"<Error><Code>{code}</Code><Message>{code}</Message></Error>", status)


def fault_for(line):
    """A fault has a `match`, and may have `skip`, `times`, `delay`, `status`, `lost` and `cut`."""
    with lock:
        for fault in faults:
            if re.search(fault["match"], line):
                fault["seen"] = fault.get("seen", 0) + 1
                if 0 < fault["seen"] - fault.get("skip", 0) <= fault.get("times", 1e9):
                    return fault
    return {}


@Request.application
def serve(request):
    body = request.get_data()  # This raises if the client dies halfway, so nothing is stored.
    if request.path == "/_faults":
        with lock:
            faults[:], seen, log[:] = json.loads(body), list(log), []
        return Response(json.dumps(seen))
    line = f"{request.method} {request.full_path.rstrip('?')}"
    fault = fault_for(line)
    time.sleep(fault.get("delay", 0))
    if "status" in fault:
        return error(fault["status"])
    with lock:  # moto is not safe for threads.
        environ = request.environ | {"wsgi.input": io.BytesIO(body)}
        response = Response.from_app(s3, environ, buffered=True)
        sent = len(response.get_data())
        log.append({"line": line, "range": request.headers.get("Range"), "sent": sent})
    if fault.get("cut"):
        response.response = [response.get_data()[: sent // 2]]
    return error(500) if fault.get("lost") else response


if __name__ == "__main__":
    logging.disable()
    server = make_server("127.0.0.1", 0, serve, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    sys.stdin.read()
