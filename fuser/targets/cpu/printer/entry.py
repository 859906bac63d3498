"""A kernel's entry point, which spreads its tasks over OpenMP's threads.

`i32 NAME(ptr arguments)` takes 8-byte slots: the HEADER, then the kernel's parameters. It returns a Status.
Each thread starts on a contiguous share of the tasks, as in torch's own kernels, so that it finds in its
cache what it wrote before. Then it helps with the others' shares, since tasks and cores can be unequal.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from string import Template

FOR_TASKS = ("tasks_along_x", "streaming_bits")
HEADER = ("threads", "parallel", "thread_number", "tasks", "workspace_bytes", *FOR_TASKS)
CHUNKS = 16  # in each share


class Status(IntEnum):
    DONE = 0
    BAD_INDEX = 1
    ZERO_DIVISOR = 2
    NO_MEMORY = 3


_ENTRY = Template("""\
define internal i32 @range(ptr %arguments, ptr %workspace, i64 %begin, i64 %end) noinline nounwind {
$parameters
  %status = call i32 @tasks($arguments)
  ret i32 %status
}

; A team is the arguments, a counter of the chunks taken from each share, and the status.
define internal void @work(ptr %team) noinline nounwind {
start:
  %arguments = load ptr, ptr %team
  %counters.at = getelementptr i64, ptr %team, i64 1
  %counters = load ptr, ptr %counters.at
  %status.at = getelementptr i64, ptr %team, i64 2
$header
  %allocated.bytes = add i64 %workspace_bytes, 64
  %allocated = call ptr @malloc(i64 %allocated.bytes)
  %address = ptrtoint ptr %allocated to i64
  %excess = and i64 %address, 63
  %skipped = sub i64 64, %excess
  %workspace = getelementptr i8, ptr %allocated, i64 %skipped
  %has_memory = icmp ne ptr %allocated, null
  br i1 %has_memory, label %count, label %fail
count:
  %is_alone = icmp eq i64 %threads, 1
  br i1 %is_alone, label %alone, label %join
alone:
  %status.alone = call i32 @range(ptr %arguments, ptr %workspace, i64 0, i64 %tasks)
  br label %fail
join:
  %get_number = inttoptr i64 %thread_number to ptr
  %number = call i32 %get_number()
  %own = zext i32 %number to i64
  %chunks = mul i64 %threads, $chunks
  br label %look
look:
  %visited = phi i64 [0, %join], [%visited, %run], [%visited.next, %move_on]
  %position = add i64 %own, %visited
  %share = urem i64 %position, %threads
  %counter = getelementptr [8 x i64], ptr %counters, i64 %share
  %seen = load atomic i64, ptr %counter monotonic, align 8
  %has_more = icmp ult i64 %seen, $chunks
  br i1 %has_more, label %take, label %move_on
take:
  %taken = atomicrmw add ptr %counter, i64 1 monotonic
  %got_one = icmp ult i64 %taken, $chunks
  br i1 %got_one, label %run, label %move_on
run:
  %first = mul i64 %share, $chunks
  %chunk = add i64 %first, %taken
  %low = mul i64 %chunk, %tasks
  %high = add i64 %low, %tasks
  %begin = udiv i64 %low, %chunks
  %end = udiv i64 %high, %chunks
  %status.chunk = call i32 @range(ptr %arguments, ptr %workspace, i64 %begin, i64 %end)
  %went_well = icmp eq i32 %status.chunk, 0
  br i1 %went_well, label %look, label %fail
move_on:
  %visited.next = add i64 %visited, 1
  %saw_all = icmp eq i64 %visited.next, %threads
  br i1 %saw_all, label %done, label %look
fail:
  %status = phi i32 [$no_memory, %start], [%status.alone, %alone], [%status.chunk, %run]
  store atomic i32 %status, ptr %status.at monotonic, align 4
  br label %done
done:
  call void @free(ptr %allocated)
  ret void
}

define i32 @$name(ptr %arguments) nounwind {
  %team = alloca [3 x i64], align 8
$header
  %counters = alloca [8 x i64], i64 %threads, align 64
  %counters.bytes = mul i64 %threads, 64
  call void @llvm.memset.p0.i64(ptr %counters, i8 0, i64 %counters.bytes, i1 false)
  %counters.at = getelementptr i64, ptr %team, i64 1
  %status.at = getelementptr i64, ptr %team, i64 2
  store ptr %arguments, ptr %team
  store ptr %counters, ptr %counters.at
  store i32 0, ptr %status.at
  %is_alone = icmp eq i64 %threads, 1
  br i1 %is_alone, label %alone, label %together
alone:
  call void @work(ptr %team)
  br label %done
together:
  %fork = inttoptr i64 %parallel to ptr
  %count = trunc i64 %threads to i32
  call void %fork(ptr @work, ptr %team, i32 %count, i32 0)
  br label %done
done:
  %status = load i32, ptr %status.at
  ret i32 %status
}

declare ptr @malloc(i64)
declare void @free(ptr)
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)
""")


def _loads(slots: Sequence[tuple[str, str]], first: int) -> str:
    return "\n".join(
        f"  {name}.at = getelementptr i64, ptr %arguments, i64 {k}\n  {name} = load {type}, ptr {name}.at"
        for k, (type, name) in enumerate(slots, first)
    )


def entry_point(name: str, parameters: Sequence[tuple[str, str]]) -> str:
    """For `i32 @tasks(ptr workspace, i64 begin, i64 end, FOR_TASKS, parameters)`, as types and names."""
    own = [*(("i64", f"%{field}") for field in FOR_TASKS), *parameters]
    given = [("ptr", "%workspace"), ("i64", "%begin"), ("i64", "%end"), *own]
    return _ENTRY.substitute(
        name=name,
        header=_loads([("i64", f"%{field}") for field in HEADER], 0),
        parameters=_loads(own, len(HEADER) - len(FOR_TASKS)),
        arguments=", ".join(map(" ".join, given)),
        chunks=CHUNKS,
        no_memory=int(Status.NO_MEMORY),
    )
