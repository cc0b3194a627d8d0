; The CPU device's streams. Native threads run them, so queued work never needs the GIL.
; A stream's thread runs commands in order, with one set of workers (workers.ll) for all streams.

%Queue = type { i64, i64, ptr, ptr }  ; completed, submitted, oldest node, newest node

declare i32 @clock_gettime(i32, ptr)
declare ptr @malloc(i64)
declare void @free(ptr)
declare ptr @PyBytes_AsString(ptr)
declare i64 @PyBytes_Size(ptr)
declare ptr @PyLong_FromLong(i64)

define internal void @publish(ptr %counter, i64 %value) {
  store atomic i64 %value, ptr %counter seq_cst, align 8
  call void @wake(ptr %counter, i64 2147483647)
  ret void
}

; A node is a pointer to the next node, then (at 16 bytes) a command. The oldest has already run.
define ptr @nk_stream_thread(ptr %queue) {
entry:
  %submitted = getelementptr %Queue, ptr %queue, i32 0, i32 1
  %oldest.at = getelementptr %Queue, ptr %queue, i32 0, i32 2
  br label %next
next:
  %number = phi i64 [ 1, %entry ], [ %following, %next ]
  call void @await(ptr %submitted, i64 %number, i64 -1)
  %oldest = load ptr, ptr %oldest.at
  %node = load ptr, ptr %oldest
  store ptr %node, ptr %oldest.at
  call void @free(ptr %oldest)
  %command = getelementptr i8, ptr %node, i64 16
  call void @run(ptr %command)
  call void @publish(ptr %queue, i64 %number)
  %following = add i64 %number, 1
  br label %next
}

; submit(command: bytes) -> 0, or 1 without memory. One thread at a time calls this.
define ptr @nk_submit(ptr %self, ptr %bytes) {
  %source = call ptr @PyBytes_AsString(ptr %bytes)
  %size = call i64 @PyBytes_Size(ptr %bytes)
  %node.size = add i64 %size, 16
  %node = call ptr @malloc(i64 %node.size)
  %failed = icmp eq ptr %node, null
  br i1 %failed, label %done, label %append
append:
  %command = getelementptr i8, ptr %node, i64 16
  call ptr @memcpy(ptr %command, ptr %source, i64 %size)
  %queue.at = getelementptr %Command, ptr %command, i32 0, i32 1
  %queue = load ptr, ptr %queue.at
  %submitted.at = getelementptr %Queue, ptr %queue, i32 0, i32 1
  %newest.at = getelementptr %Queue, ptr %queue, i32 0, i32 3
  %newest = load ptr, ptr %newest.at
  store ptr %node, ptr %newest
  store ptr %node, ptr %newest.at
  %submitted = load i64, ptr %submitted.at
  %number = add i64 %submitted, 1
  call void @publish(ptr %submitted.at, i64 %number)
  br label %done
done:
  %status = zext i1 %failed to i64
  %result = call ptr @PyLong_FromLong(i64 %status)
  ret ptr %result
}

; (counter, value, nanoseconds between looks): a counter that is set by a plain store wakes nobody.
define void @nk_wait(ptr %command, i64 %begin, i64 %end) {
  %counter = call ptr @address(ptr %command, i64 0)
  %value = call i64 @number(ptr %command, i64 1)
  %nanoseconds = call i64 @number(ptr %command, i64 2)
  call void @await(ptr %counter, i64 %value, i64 %nanoseconds)
  ret void
}

; (counter, value)
define void @nk_signal(ptr %command, i64 %begin, i64 %end) {
  %counter = call ptr @address(ptr %command, i64 0)
  %value = call i64 @number(ptr %command, i64 1)
  call void @publish(ptr %counter, i64 %value)
  ret void
}

; (timespec)
define void @nk_stamp(ptr %command, i64 %begin, i64 %end) {
  %timespec = call ptr @address(ptr %command, i64 0)
  call i32 @clock_gettime(i32 1, ptr %timespec)
  ret void
}
