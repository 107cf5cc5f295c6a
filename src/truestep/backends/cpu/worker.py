"""The loop that each thread runs: take the next task, and make its calls.

Tasks are taken in order, so one that waits for earlier ones waits only for threads at work.

A slot whose strides differ from its parameter's is gathered into scratch memory for the call and
scattered after it, so a kernel sees only dense runs, and touches no byte between the elements.
"""

from functools import cache

from truestep.backends.cpu.jit import Module, require_symbol
from truestep.backends.cpu.tables import CHUNK, Call, Context, Task, Use, Walk, read

SCRATCH_FOR_A_SLOT = CHUNK * 8 + 17 * 64  # spare lines, so that the slots fall on other cache sets
ENVIRONMENT_BYTES = 512  # more than any `fenv_t`

# Hands `move` as many whole lines at a time as lie evenly spaced, and else a part of one. Whole
# planes of such lines follow one another without being located, for they may be as small as 3 x 3.
_TRANSFER = f"""
define internal void @transfer(
    ptr %walk, ptr %base, ptr %dense, i64 %start, i64 %count, ptr %move) {{
entry:
  {read("item", "%walk", Walk.ITEM_SIZE)}
  {read("dimensions", "%walk", Walk.DIMENSIONS)}
  {read("shape", "%walk", Walk.SHAPE, "ptr")}
  {read("every", "%walk", Walk.STEP)}
  {read("first", "%walk", Walk.FIRST)}
  {read("inner", "%shape", 0)}
  {read("inner.stride", "%shape", 1)}
  {read("plane", "%shape", 2)}
  {read("line.stride", "%shape", 3)}
  {read("stack", "%shape", 4)}
  {read("plane.stride", "%shape", 5)}
  %plane.bytes = mul i64 %plane.stride, %item
  %stride = mul i64 %inner.stride, %every
  br label %line
line:
  %done = phi i64 [0, %entry], [%done.next, %moved.all]
  %nth = add i64 %start, %done
  %skipped = mul i64 %nth, %every
  %place = add i64 %skipped, %first
  br label %locate
locate:
  %d = phi i64 [0, %line], [%d.next, %locate]
  %rest = phi i64 [%place, %line], [%rest.next, %locate]
  %offset = phi i64 [0, %line], [%offset.next, %locate]
  %size.at = getelementptr [2 x i64], ptr %shape, i64 %d, i64 0
  %step.at = getelementptr [2 x i64], ptr %shape, i64 %d, i64 1
  %size = load i64, ptr %size.at
  %step = load i64, ptr %step.at
  %index = urem i64 %rest, %size
  %rest.next = udiv i64 %rest, %size
  %term = mul i64 %index, %step
  %offset.next = add i64 %offset, %term
  %d.next = add i64 %d, 1
  %outer = icmp slt i64 %d.next, %dimensions
  br i1 %outer, label %locate, label %located
located:
  %along = urem i64 %place, %inner
  %after = sub i64 %inner, %along
  %after.up = add i64 %after, %every
  %after.less = sub i64 %after.up, 1
  %in.line = udiv i64 %after.less, %every
  %in.chunk = sub i64 %count, %done
  %length = call i64 @llvm.smin.i64(i64 %in.line, i64 %in.chunk)
  %is.whole = icmp eq i64 %length, %inner
  %is.every = icmp eq i64 %every, 1
  %are.even = and i1 %is.whole, %is.every
  %line.number = udiv i64 %place, %inner
  %in.plane = urem i64 %line.number, %plane
  %plane.rest = sub i64 %plane, %in.plane
  %chunk.rest = udiv i64 %in.chunk, %inner
  %most = call i64 @llvm.smin.i64(i64 %plane.rest, i64 %chunk.rest)
  %lines = select i1 %are.even, i64 %most, i64 1
  %strided.bytes = mul i64 %offset.next, %item
  %origin = getelementptr i8, ptr %base, i64 %strided.bytes
  %moved = mul i64 %length, %lines
  %plane.size = mul i64 %inner, %plane
  %is.plane = icmp eq i64 %moved, %plane.size
  %plane.number = udiv i64 %line.number, %plane
  %in.stack = urem i64 %plane.number, %stack
  %stack.rest = sub i64 %stack, %in.stack
  %chunk.planes = udiv i64 %chunk.rest, %plane
  %most.planes = call i64 @llvm.smin.i64(i64 %stack.rest, i64 %chunk.planes)
  %are.planes = and i1 %is.plane, %are.even
  %planes = select i1 %are.planes, i64 %most.planes, i64 1
  br label %each
each:
  %n = phi i64 [0, %located], [%n.next, %each]
  %at = phi i64 [%done, %located], [%done.next, %each]
  %strided = phi ptr [%origin, %located], [%strided.next, %each]
  %packed.bytes = mul i64 %at, %item
  %packed = getelementptr i8, ptr %dense, i64 %packed.bytes
  call void %move(ptr %strided, ptr %packed, i64 %length, i64 %lines, i64 %stride, i64 %line.stride)
  %done.next = add i64 %at, %moved
  %strided.next = getelementptr i8, ptr %strided, i64 %plane.bytes
  %n.next = add i64 %n, 1
  %more.planes = icmp slt i64 %n.next, %planes
  br i1 %more.planes, label %each, label %moved.all
moved.all:
  %more = icmp slt i64 %done.next, %count
  br i1 %more, label %line, label %exit
exit:
  ret void
}}
"""

# Points `staged` at a chunk's scratch memory, and gathers or scatters what its function uses.
_STAGE = f"""
define internal void @stage(
    ptr %context, ptr %call, ptr %member, ptr %staged, ptr %scratch, i1 %back) {{
entry:
  {read("walks", "%context", Context.WALKS, "ptr")}
  {read("uses", "%call", Call.USES, "ptr")}
  {read("band", "%call", Call.BAND)}
  %wanted = select i1 %back, i64 {Use.SCATTER.value}, i64 {Use.GATHER.value}
  {read("first", "%call", Call.FIRST_WALK)}
  {read("end", "%call", Call.END_WALK)}
  {read("start", "%call", Call.START)}
  {read("count", "%call", Call.COUNT)}
  br label %each
each:
  %w = phi i64 [%first, %entry], [%w.next, %next]
  %walk = getelementptr [{Walk.SIZE.value} x i64], ptr %walks, i64 %w
  {read("slot", "%walk", Walk.SLOT)}
  {read("item", "%walk", Walk.ITEM_SIZE)}
  %base.at = getelementptr ptr, ptr %member, i64 %slot
  %base = load ptr, ptr %base.at
  %nth = sub i64 %w, %first
  %dense = getelementptr [{SCRATCH_FOR_A_SLOT} x i8], ptr %scratch, i64 %nth
  %skipped = mul i64 %start, %item
  %rewind = sub i64 0, %skipped
  %origin = getelementptr i8, ptr %dense, i64 %rewind
  %staged.at = getelementptr ptr, ptr %staged, i64 %slot
  store ptr %origin, ptr %staged.at
  %use.at = getelementptr i64, ptr %uses, i64 %slot
  %use = load i64, ptr %use.at
  %needed = and i64 %use, %wanted
  %idle = icmp eq i64 %needed, 0
  br i1 %idle, label %next, label %move
move:
  {read("gather", "%walk", Walk.GATHER, "ptr")}
  {read("scatter", "%walk", Walk.SCATTER, "ptr")}
  {read("copies", "%walk", Walk.COPIES, "ptr")}
  {read("copy.bytes", "%walk", Walk.COPY_BYTES)}
  %how = select i1 %back, ptr %scatter, ptr %gather
  %copy.by = mul i64 %band, %copy.bytes
  %copy = getelementptr i8, ptr %copies, i64 %copy.by
  %is.own = icmp eq ptr %copies, null
  %where = select i1 %is.own, ptr %base, ptr %copy
  call void @transfer(ptr %walk, ptr %where, ptr %dense, i64 %start, i64 %count, ptr %how)
  br label %next
next:
  %w.next = add i64 %w, 1
  %more = icmp slt i64 %w.next, %end
  br i1 %more, label %each, label %exit
exit:
  ret void
}}
"""

# A thread takes on the caller's floating-point modes, because `torch.set_flush_denormal` sets them
# on one thread only, and the result would depend on which thread took a chunk.
_WORK = f"""
declare i32 @fegetenv(ptr)
declare i32 @fesetenv(ptr)

define void @work(ptr %context) {{
entry:
  %own.modes = alloca [{ENVIRONMENT_BYTES} x i8], align 16
  call i32 @fegetenv(ptr %own.modes)
  {read("modes", "%context", Context.ENVIRONMENT, "ptr")}
  call i32 @fesetenv(ptr %modes)
  {read("yield", "%context", Context.YIELD, "ptr")}
  {read("calls", "%context", Context.CALLS, "ptr")}
  {read("tasks", "%context", Context.TASKS, "ptr")}
  {read("task.count", "%context", Context.TASK_COUNT)}
  {read("pointers", "%context", Context.POINTERS, "ptr")}
  {read("slots", "%context", Context.SLOT_COUNT)}
  {read("pool", "%context", Context.SCRATCH, "ptr")}
  {read("share", "%context", Context.SCRATCH_BYTES)}
  %counter = getelementptr i64, ptr %context, i64 {Context.NEXT_TASK.value}
  %done = getelementptr i64, ptr %context, i64 {Context.TASKS_DONE.value}
  %threads = getelementptr i64, ptr %context, i64 {Context.NEXT_THREAD.value}
  %thread = atomicrmw add ptr %threads, i64 1 monotonic
  %mine = mul i64 %thread, %share
  %staged = getelementptr i8, ptr %pool, i64 %mine
  %unaligned = getelementptr ptr, ptr %staged, i64 %slots
  %beyond = getelementptr i8, ptr %unaligned, i64 63
  %scratch = call ptr @llvm.ptrmask.p0.i64(ptr %beyond, i64 -64)
  br label %take
take:
  %taken = atomicrmw add ptr %counter, i64 1 monotonic
  %left = icmp slt i64 %taken, %task.count
  br i1 %left, label %begin, label %exit
begin:
  %task = getelementptr [{Task.SIZE.value} x i64], ptr %tasks, i64 %taken
  {read("first", "%task", Task.FIRST_CALL)}
  {read("end", "%task", Task.END_CALL)}
  {read("after", "%task", Task.AFTER)}
  br label %look
look:
  %so.far = load atomic i64, ptr %done acquire, align 8
  %early = icmp slt i64 %so.far, %after
  br i1 %early, label %wait, label %each
wait:
  call i32 %yield()
  br label %look
each:
  %index = phi i64 [%first, %look], [%index.next, %next]
  %call = getelementptr [{Call.SIZE.value} x i64], ptr %calls, i64 %index
  {read("function", "%call", Call.FUNCTION, "ptr")}
  {read("number", "%call", Call.MEMBER)}
  {read("first.walk", "%call", Call.FIRST_WALK)}
  {read("end.walk", "%call", Call.END_WALK)}
  %member.by = mul i64 %number, %slots
  %member = getelementptr ptr, ptr %pointers, i64 %member.by
  %is.dense = icmp eq i64 %first.walk, %end.walk
  br i1 %is.dense, label %direct, label %alias
direct:
  call void %function(ptr %context, ptr %call, ptr %member)
  br label %next
alias:
  %slot = phi i64 [0, %each], [%slot.next, %alias]
  %own.at = getelementptr ptr, ptr %member, i64 %slot
  %own = load ptr, ptr %own.at
  %alias.at = getelementptr ptr, ptr %staged, i64 %slot
  store ptr %own, ptr %alias.at
  %slot.next = add i64 %slot, 1
  %more.slots = icmp slt i64 %slot.next, %slots
  br i1 %more.slots, label %alias, label %indirect
indirect:
  call void @stage(ptr %context, ptr %call, ptr %member, ptr %staged, ptr %scratch, i1 false)
  call void %function(ptr %context, ptr %call, ptr %staged)
  call void @stage(ptr %context, ptr %call, ptr %member, ptr %staged, ptr %scratch, i1 true)
  br label %next
next:
  %index.next = add i64 %index, 1
  %more = icmp slt i64 %index.next, %end
  br i1 %more, label %each, label %finished
finished:
  atomicrmw add ptr %done, i64 1 release
  br label %take
exit:
  call i32 @fesetenv(ptr %own.modes)
  ret void
}}
"""


@cache
def _module() -> Module:
    require_symbol("fegetenv")
    require_symbol("fesetenv")
    return Module(_TRANSFER + _STAGE + _WORK)


@cache
def worker() -> int:
    """The address of `void work(int64 *context)`."""
    return _module().address("work")
