# A preStop hook for vLLM, which aborts its requests on SIGTERM. It takes the metrics port and path.
import sys
import time
from http.client import HTTPConnection

GAUGES = ("vllm:num_requests_running{", "vllm:num_requests_waiting{")
idle_readings = 0
# One reading is not enough, since the routers take a moment to stop sending.
while idle_readings < 3:
    time.sleep(1)
    server = HTTPConnection("127.0.0.1", int(sys.argv[1]))
    server.request("GET", sys.argv[2])
    lines = server.getresponse().read().decode().splitlines()
    is_busy = any(float(line.split()[-1]) for line in lines if line.startswith(GAUGES))
    idle_readings = 0 if is_busy else idle_readings + 1
