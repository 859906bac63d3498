"""What the simulator refuses before it starts. docs/simulator.md lists these."""

from .errors import PtxError

# A GPU's own, in bytes.
MAX_SHARED_BYTES = 227 << 10
MAX_LOCAL_BYTES = 512 << 10
MAX_CONSTANT_BYTES = 64 << 10
MAX_PARAMETER_BYTES = 32_764

# Past these, Python would run out of time, memory or stack.
MAX_TEXT = 16 << 20
MAX_STATEMENT_TEXT = 16 << 10
MAX_STATEMENTS = 250_000
MAX_BASIC_BLOCKS = 50_000
MAX_NESTING = 100
MAX_VARIABLE_BYTES = 1 << 30
MAX_ALIGNMENT = 1 << 20
MAX_LAUNCH_THREADS = 1 << 30
MAX_CHOSEN_BLOCKS = 1 << 22


def check_limit(amount: int, limit: int, what: str) -> None:
    if amount > limit:
        raise PtxError(f"the PTX is over the limit of {limit:,} {what}")
