"""`python -m tools.standin ARGUMENTS` is `python ARGUMENTS` under the stand-in."""

import os
import sys

from tools.standin.build import environment, why_unavailable

if reason := why_unavailable():
    sys.exit(reason)
os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment())
