; Helper threads that join in on a command with many blocks. Each file that is loaded with this one
; gets workers of its own.
;
; A command is the byte string described in _backends/__init__.py. Its function is called as
; function(command, begin, end) for ranges of the grid's blocks.

%Command = type { ptr, ptr, [3 x i32], [3 x i32], i32, i32, [3 x i64] }
%Job = type { ptr, i64, i64, i64 }  ; command, next block, blocks, blocks taken at a time

@workers.taken = internal global i64 0
@workers.job = internal global ptr null
@workers.calls = internal global i64 0
@workers.entered = internal global i64 0
@workers.left = internal global i64 0

declare i64 @syscall(i64, ...)
declare ptr @memcpy(ptr, ptr, i64)
declare i64 @llvm.umin.i64(i64, i64)
declare i64 @llvm.umax.i64(i64, i64)

define internal void @wake(ptr %counter, i64 %threads) {
  call i64 (i64, ...) @syscall(i64 $SYS_FUTEX, ptr %counter, i64 1, i64 %threads)
  ret void
}

; Returns whether the counter has reached the value. If not, first sleeps until it changes, or for
; the given nanoseconds (under a second; negative for no limit).
define i32 @nk_sleep_on(ptr %counter, i64 %value, i64 %nanoseconds) {
  %timespec = alloca [2 x i64]
  %seen = load atomic i64, ptr %counter seq_cst, align 8
  %reached = icmp uge i64 %seen, %value
  br i1 %reached, label %done, label %sleep
sleep:
  %span = insertvalue [2 x i64] zeroinitializer, i64 %nanoseconds, 1
  store [2 x i64] %span, ptr %timespec
  %unlimited = icmp slt i64 %nanoseconds, 0
  %limit = select i1 %unlimited, ptr null, ptr %timespec
  call i64 (i64, ...) @syscall(i64 $SYS_FUTEX, ptr %counter, i64 0, i64 %seen, ptr %limit)
  br label %done
done:
  %latest = load atomic i64, ptr %counter seq_cst, align 8
  %answer = icmp uge i64 %latest, %value
  %result = zext i1 %answer to i32
  ret i32 %result
}

define internal void @await(ptr %counter, i64 %value, i64 %nanoseconds) {
  br label %again
again:
  %result = call i32 @nk_sleep_on(ptr %counter, i64 %value, i64 %nanoseconds)
  %reached = icmp ne i32 %result, 0
  br i1 %reached, label %done, label %again
done:
  ret void
}

; Runs the job's next range of blocks; returns whether any are left after it.
define internal i1 @step(ptr %job) {
  %command = load ptr, ptr %job
  %next.at = getelementptr %Job, ptr %job, i32 0, i32 1
  %blocks.at = getelementptr %Job, ptr %job, i32 0, i32 2
  %share.at = getelementptr %Job, ptr %job, i32 0, i32 3
  %blocks = load i64, ptr %blocks.at
  %share = load i64, ptr %share.at
  %begin = atomicrmw add ptr %next.at, i64 %share monotonic
  %reach = add i64 %begin, %share
  %any = icmp ult i64 %begin, %blocks
  br i1 %any, label %work, label %done
work:
  %end = call i64 @llvm.umin.i64(i64 %reach, i64 %blocks)
  %function = load ptr, ptr %command
  call void %function(ptr %command, i64 %begin, i64 %end)
  br label %done
done:
  %more = icmp ult i64 %reach, %blocks
  ret i1 %more
}

define internal void @finish(ptr %job) {
  br label %again
again:
  %more = call i1 @step(ptr %job)
  br i1 %more, label %again, label %done
done:
  ret void
}

define internal void @finish_with_workers(ptr %job, i64 %helpers) {
entry:
  store atomic ptr %job, ptr @workers.job seq_cst, align 8
  atomicrmw add ptr @workers.calls, i64 1 seq_cst
  call void @wake(ptr @workers.calls, i64 %helpers)
  call void @finish(ptr %job)
  store atomic ptr null, ptr @workers.job seq_cst, align 8
  br label %count
count:  ; A helper that enters from now on finds no job, so only those inside matter.
  %looks = phi i64 [ 0, %entry ], [ %more.looks, %busy ], [ %looks, %wait ]
  %left = load atomic i64, ptr @workers.left seq_cst, align 8
  %entered = load atomic i64, ptr @workers.entered seq_cst, align 8
  %empty = icmp eq i64 %left, %entered
  br i1 %empty, label %done, label %busy
busy:
  %more.looks = add i64 %looks, 1
  %is.early = icmp ult i64 %looks, $LOOKS
  br i1 %is.early, label %count, label %wait
wait:
  %one.more = add i64 %left, 1
  call void @await(ptr @workers.left, i64 %one.more, i64 -1)
  br label %count
done:
  ret void
}

define ptr @nk_helper_thread(ptr %unused) {
entry:
  br label %idle
idle:
  %wanted = phi i64 [ 1, %entry ], [ %following, %leave ]
  call void @await(ptr @workers.calls, i64 %wanted, i64 -1)
  %call = load atomic i64, ptr @workers.calls seq_cst, align 8
  %following = add i64 %call, 1
  atomicrmw add ptr @workers.entered, i64 1 seq_cst
  %job = load atomic ptr, ptr @workers.job seq_cst, align 8
  %late = icmp eq ptr %job, null
  br i1 %late, label %leave, label %help
help:
  call void @finish(ptr %job)
  br label %leave
leave:
  atomicrmw add ptr @workers.left, i64 1 seq_cst
  call void @wake(ptr @workers.left, i64 1)
  br label %idle
}

define internal void @run(ptr %command) {
  %job = alloca %Job
  %cores.at = getelementptr %Command, ptr %command, i32 0, i32 5  ; the geometry's spare word
  store i32 $CORES, ptr %cores.at
  %grid.at = getelementptr %Command, ptr %command, i32 0, i32 2
  %grid = load <3 x i32>, ptr %grid.at, align 4
  %wide = zext <3 x i32> %grid to <3 x i64>
  %x = extractelement <3 x i64> %wide, i32 0
  %y = extractelement <3 x i64> %wide, i32 1
  %z = extractelement <3 x i64> %wide, i32 2
  %xy = mul i64 %x, %y
  %blocks = mul i64 %xy, %z
  %even = udiv i64 %blocks, $SHARES
  %share = call i64 @llvm.umax.i64(i64 %even, i64 1)
  %job.1 = insertvalue %Job zeroinitializer, ptr %command, 0
  %job.2 = insertvalue %Job %job.1, i64 %blocks, 2
  %job.3 = insertvalue %Job %job.2, i64 %share, 3
  store %Job %job.3, ptr %job
  %others = sub i64 %blocks, 1
  %helpers = call i64 @llvm.umin.i64(i64 %others, i64 $HELPERS)
  %solo = icmp eq i64 %helpers, 0
  br i1 %solo, label %alone, label %ask
ask:
  %busy = atomicrmw xchg ptr @workers.taken, i64 1 seq_cst
  %ours = icmp eq i64 %busy, 0
  br i1 %ours, label %together, label %meanwhile
meanwhile:  ; Another stream has the workers: do a share, then ask again.
  %more = call i1 @step(ptr %job)
  br i1 %more, label %ask, label %done
together:
  call void @finish_with_workers(ptr %job, i64 %helpers)
  store atomic i64 0, ptr @workers.taken seq_cst, align 8
  br label %done
alone:
  call void @finish(ptr %job)
  br label %done
done:
  ret void
}

; Our own commands take up to three 64-bit parameters.

define internal i64 @number(ptr %command, i64 %index) {
  %at = getelementptr %Command, ptr %command, i32 0, i32 6, i64 %index
  %value = load i64, ptr %at
  ret i64 %value
}

define internal ptr @address(ptr %command, i64 %index) {
  %value = call i64 @number(ptr %command, i64 %index)
  %pointer = inttoptr i64 %value to ptr
  ret ptr %pointer
}

; (destination, source, bytes), with one block for each COPY_BLOCK bytes
define internal void @copy_blocks(ptr %command, i64 %begin, i64 %end, ptr %copy) {
  %destination = call ptr @address(ptr %command, i64 0)
  %source = call ptr @address(ptr %command, i64 1)
  %bytes = call i64 @number(ptr %command, i64 2)
  %start = mul i64 %begin, $COPY_BLOCK
  %reach = mul i64 %end, $COPY_BLOCK
  %stop = call i64 @llvm.umin.i64(i64 %reach, i64 %bytes)
  %length = sub i64 %stop, %start
  %to = getelementptr i8, ptr %destination, i64 %start
  %from = getelementptr i8, ptr %source, i64 %start
  call ptr %copy(ptr %to, ptr %from, i64 %length)
  ret void
}

define void @nk_copy(ptr %command, i64 %begin, i64 %end) {
  call void @copy_blocks(ptr %command, i64 %begin, i64 %end, ptr @memcpy)
  ret void
}
