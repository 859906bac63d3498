"""Descriptions of GPUs. Schedulers see one of these, never a live device."""

from __future__ import annotations

from dataclasses import dataclass

KIB = 1024
WARP = 32
MAX_THREADS = 1024
MAX_BLOCK = (1024, 1024, 64)
MAX_GRID = (2**31 - 1, 65535, 65535)
VECTOR_BYTES = 16
THREADS_AT_FULL_REGISTERS = 256  # an SM has 65,536 registers, and a thread at most 255


@dataclass(frozen=True)
class Gpu:
    """What scheduling needs to know of a GPU. `shared_bytes` is a block's limit after opting in."""

    capability: int
    sms: int
    shared_bytes: int
    threads_per_sm: int = 2048

    @property
    def arch(self) -> str:
        return f"sm_{self.capability}"

    def has_registers_to_spare(self, threads: int, shared_bytes: int) -> bool:
        """Whether shared memory admits so few of such blocks that each thread may take all registers."""
        return self.shared_bytes // max(shared_bytes, 1) * threads <= THREADS_AT_FULL_REGISTERS

    @property
    def max_cluster(self) -> int:
        """Eight blocks are portable. Only whole data-centre GPUs are sure to place sixteen."""
        if self.capability < 90:
            return 1
        return 16 if self.capability < 110 and self.sms >= 128 else min(8, max(self.sms // 2, 1))


# A typical card of each architecture, for `explain` and the simulator.
GPUS = {
    gpu.arch: gpu
    for gpu in (
        Gpu(75, 40, 64 * KIB, 1024),  # T4
        Gpu(80, 108, 163 * KIB),  # A100
        Gpu(86, 82, 99 * KIB, 1536),  # RTX 3090
        Gpu(87, 16, 163 * KIB, 1536),  # Jetson AGX Orin
        Gpu(89, 128, 99 * KIB, 1536),  # RTX 4090
        Gpu(90, 132, 227 * KIB),  # H100
        Gpu(100, 148, 227 * KIB),  # B200
        Gpu(103, 148, 227 * KIB),  # B300
        Gpu(110, 20, 227 * KIB, 1536),  # Jetson Thor
        Gpu(120, 170, 99 * KIB, 1536),  # RTX 5090
    )
}
