"""Python imports this as it starts, so that every child process is under the stand-in as well."""

from tools.standin import aten, library

library.connect()
aten.run_on_cpu()
