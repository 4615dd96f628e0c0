import os
import sys

# The Python inside Triton may run isolated, and then ignores this variable.
sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))

from cxr_server.steps.network import Network as TritonPythonModel  # noqa: E402, F401
