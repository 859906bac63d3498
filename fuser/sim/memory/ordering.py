"""Which accesses happen before which.

Threads run in lockstep here, so a missing barrier would give the right answer. Races are found from the
synchronization that the kernel performed instead.

Each access has a *stamp*: the time, then the thread, then whether it is strong, in one integer. Each warp
has a row of *clocks*, which are stamps too. Threads that synchronize take the maximum of their rows:

- `seen`, for each warp of the cluster: its earlier accesses happen before what this warp does next.
- `fenced`, for each warp of the cluster: its earlier accesses are known to be behind a device-wide fence.
- OBSERVED: the latest strong read. ACQUIRED: the latest one that a fence followed.

A strong write *publishes* what its warp knows to be fenced. Another block may touch that after acquiring
later than the publication.
"""

from collections.abc import Callable

import numpy as np

from ..geometry import Geometry
from ..values import WARP, Array
from .access import Access, distinct

TICK = 1 << 32
IN_FLIGHT = 1 << 62  # added to the stamp of an asynchronous write until it is waited for
OBSERVED, ACQUIRED = -2, -1


def thread_of(stamps: Array) -> Array:
    return (stamps & TICK - 1) >> 1


class Ordering:
    def __init__(self, geometry: Geometry, locate: Callable[[object], str]) -> None:
        self.geometry, self._locate = geometry, locate
        self.team = geometry.width * geometry.cluster_size // WARP  # warps in a cluster
        self.now = 0
        self.statement: object = None  # the one being executed
        self._statements: list[object] = [None]  # by time
        self._published: list[tuple[Array, Array]] = []  # keys (warp, fenced up to), and when
        self._published_sorted = True

    def start_batch(self, first_block: int, count: int) -> None:
        self.first_thread = first_block * self.geometry.width
        self.all_lanes = np.arange(count * self.geometry.width)
        self._threads = self.all_lanes + self.first_thread << 1
        self.clocks = np.zeros((count * self.geometry.width // WARP, 2 * self.team + 2), np.int64)
        self.seen, self.fenced = self.clocks[:, : self.team], self.clocks[:, self.team : OBSERVED]
        self.settled = TICK  # older shared-memory accesses are behind a barrier that everyone passed
        self._any_fence = False
        self._past_proxy_fence = np.zeros(len(self.clocks), np.int64)  # for each warp's writes
        self._flags: Array | None = None  # clocks offered by warp, posted by cluster, received by warp

    def tick(self) -> int:
        self._statements.append(self.statement)
        self.now += TICK
        return self.now

    def stamps(self, access: Access, now: int) -> Array:
        threads = self._threads if access.lanes is self.all_lanes else self._threads[access.lanes]
        return threads + (now + access.strong)

    def name(self, lane: int) -> str:
        return self.geometry.thread_name(self.first_thread + lane)

    def history(self, stamp: int) -> tuple[str, str]:
        """Who made an earlier access, and where."""
        statement = self._statements[stamp % IN_FLIGHT // TICK]
        return self.geometry.thread_name(stamp % TICK >> 1), self._locate(statement)

    def recall(self, stamp: int) -> str:
        """Make an earlier access the one that a fault is located at, and name its thread."""
        self.statement = self._statements[stamp // TICK]
        return self.history(stamp)[0]

    # Synchronization

    def see(self, warps: Array, others: Array) -> None:
        """Each warp comes after all that the one beside it has done so far."""
        self.seen[warps, others % self.team] = self.tick()

    def release(self, warps: Array) -> Array:
        """The clocks that these warps hand to whoever synchronizes with them."""
        rows = self.clocks[warps]
        rows[np.arange(len(warps)), warps % self.team] = self.tick()
        return rows

    def offered(self, warps: Array) -> Array:
        """What a relaxed arrival hands over: the clocks at the last fence."""
        return np.zeros_like(self.clocks[warps]) if self._flags is None else self._flags[0, warps]

    def settle(self) -> None:
        self.settled = max(self.settled, int(self.seen.min()))

    def acquire(self, warps: Array, rows: Array) -> None:
        self.clocks[warps] = np.maximum(self.clocks[warps], rows)

    def sync_blocks(self, blocks: Array, is_everyone: bool) -> None:
        per_block = self.geometry.width // WARP
        by_block = self.clocks.reshape(-1, per_block, self.clocks.shape[1])
        joined = by_block[blocks].max(1)
        own = (blocks[:, None] * per_block + np.arange(per_block)) % self.team
        np.put_along_axis(joined, own, self.tick(), 1)
        by_block[blocks] = joined[:, None]
        if is_everyone and self.geometry.cluster_size == 1:
            self.settled = self.now

    def fence(self, warps: Array, scope: str, releases: bool = True, acquires: bool = True) -> None:
        is_nearby = scope in ("cta", "cluster")
        if is_nearby or self.geometry.cluster_size > 1:
            self._fence_nearby(warps, releases, acquires)
        if is_nearby:
            return
        if releases:
            self.fenced[warps] = np.maximum(self.fenced[warps], self.release(warps)[:, : self.team])
            self._any_fence = True
        if acquires:
            self.clocks[warps, ACQUIRED] = self.clocks[warps, OBSERVED]

    def _fence_nearby(self, warps: Array, releases: bool, acquires: bool) -> None:
        """A fence of block or cluster scope, around a flag. It hands over clocks as a barrier would."""
        if self._flags is None:
            self._flags = np.zeros((3, *self.clocks.shape), np.int64)
        offered, _, received = self._flags
        if acquires:
            self.acquire(warps, received[warps])
        if releases:
            offered[warps] = self.release(warps)

    def fence_proxies(self, warps: Array) -> None:
        by_cluster = self._past_proxy_fence.reshape(-1, self.team)
        np.maximum.at(by_cluster, warps // self.team, self.release(warps)[:, : self.team])

    def observe(self, access: Access) -> None:
        if self._flags is not None:
            _, posted, received = self._flags
            received[access.lanes // WARP] = posted[access.lanes // WARP // self.team]
        self.clocks[access.lanes // WARP, OBSERVED] = self.stamps(access, self.now)

    def publish(self, access: Access) -> None:
        if self._flags is not None:
            offered, posted, _ = self._flags
            warps = distinct(access.lanes // WARP)
            np.maximum.at(posted, warps // self.team, offered[warps])
        if self._any_fence:
            warps, first = np.unique(access.lanes // WARP, return_index=True)
            row, column = np.nonzero(self.fenced[warps])
            writers = self.first_thread // WARP + warps[row] // self.team * self.team + column
            keys = writers * TICK + self.fenced[warps[row], column] // TICK
            self._published.append((keys, self.stamps(access, self.now)[first[row]]))
            self._published_sorted = False

    # Queries

    def lacks_proxy_fence(self, writes: Array) -> Array:
        """Which writes to shared memory the asynchronous units may not see yet. They see their own."""
        warps = (thread_of(writes) - self.first_thread) // WARP
        return (writes & 1 == 0) & (writes >= self._past_proxy_fence[warps])

    def _publication_times(self, earlier: Array) -> Array:
        """When each access was first published; IN_FLIGHT for never."""
        if not self._published_sorted:
            keys, times = (np.concatenate(column) for column in zip(*self._published))
            order = np.lexsort((times, keys))
            self._published, self._published_sorted = [(keys[order], times[order])], True
        if not self._published or not len(self._published[0][0]):
            return np.full(len(earlier), IN_FLIGHT)
        (keys, times), writers = self._published[0], thread_of(earlier) // WARP
        index = np.searchsorted(keys, writers * TICK + earlier // TICK, "right")
        found = (index < len(keys)) & (keys.take(index, mode="clip") // TICK == writers)
        return np.where(found, times.take(index, mode="clip"), IN_FLIGHT)

    def concurrent(self, earlier: Array, lanes: Array, access: Access) -> Array:
        """For each stamp, whether it races with `access` by the lane beside it."""
        warps, other = lanes // WARP, thread_of(earlier) - self.first_thread
        other_warps = other // WARP
        ordered = (other == lanes) | (earlier == 0)
        ordered |= (other_warps // self.team == warps // self.team) & (
            earlier < self.seen[warps, other_warps % self.team]
        )
        is_write = access.verb != "reads"
        if access.strong and not access.in_flight:
            ordered |= earlier & 1 == 1
        elif is_write:  # such as resetting a counter after taking its last ticket
            ordered |= (earlier & 1 == 1) & (earlier <= self.clocks[warps, OBSERVED])
        rest = np.flatnonzero(~ordered)
        if len(rest):
            clock = OBSERVED if is_write or access.strong or access.uncached else ACQUIRED
            ordered[rest] = self._publication_times(earlier[rest]) < self.clocks[warps[rest], clock]
        return ~ordered | (earlier >= IN_FLIGHT)
