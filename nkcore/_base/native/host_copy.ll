; store(address, buffer) and load(address, buffer), as Python builtins that copy the whole buffer.

%Buffer = type { ptr, ptr, i64, [7 x i64] }  ; Py_buffer: data, owner, bytes, the rest

declare ptr @memmove(ptr, ptr, i64)
declare i32 @PyObject_GetBuffer(ptr, ptr, i32)
declare void @PyBuffer_Release(ptr)
declare ptr @PyLong_AsVoidPtr(ptr)
declare ptr @PyLong_FromLong(i64)
declare ptr @PyErr_Occurred()
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)

!0 = !{i32 1}

; memcpy for bytes that only a device will read: the lines are not fetched before they are written.
define internal ptr @copy_past_cache(ptr %to, ptr %from, i64 %bytes) {
entry:
  %address = ptrtoint ptr %to to i64
  %skew = and i64 %address, 63
  %is.aligned = icmp eq i64 %skew, 0
  %lines = and i64 %bytes, -64
  %end = select i1 %is.aligned, i64 %lines, i64 0
  br label %next
next:
  %at = phi i64 [ 0, %entry ], [ %following, %line ]
  %target = getelementptr i8, ptr %to, i64 %at
  %source = getelementptr i8, ptr %from, i64 %at
  %more = icmp ult i64 %at, %end
  br i1 %more, label %line, label %rest
line:
  %words = load <8 x i64>, ptr %source, align 1
  store <8 x i64> %words, ptr %target, align 64, !nontemporal !0
  %following = add i64 %at, 64
  br label %next
rest:
  %left = sub i64 %bytes, %at
  call ptr @memcpy(ptr %target, ptr %source, i64 %left)
  fence seq_cst
  ret ptr %to
}

define internal void @store_blocks(ptr %command, i64 %begin, i64 %end) {
  call void @copy_blocks(ptr %command, i64 %begin, i64 %end, ptr @copy_past_cache)
  ret void
}

define internal void @copy_with_workers(ptr %function, ptr %to, ptr %from, i64 %bytes) {
  %command = alloca %Command
  %last.byte = sub i64 %bytes, 1
  %last.block = udiv i64 %last.byte, $COPY_BLOCK
  %narrow = trunc i64 %last.block to i32
  %blocks = add i32 %narrow, 1
  %grid = insertvalue [3 x i32] [i32 0, i32 1, i32 1], i32 %blocks, 0
  %destination = ptrtoint ptr %to to i64
  %source = ptrtoint ptr %from to i64
  %command.1 = insertvalue %Command zeroinitializer, ptr %function, 0
  %command.2 = insertvalue %Command %command.1, [3 x i32] %grid, 2
  %command.3 = insertvalue %Command %command.2, i64 %destination, 6, 0
  %command.4 = insertvalue %Command %command.3, i64 %source, 6, 1
  %command.5 = insertvalue %Command %command.4, i64 %bytes, 6, 2
  store %Command %command.5, ptr %command
  %thread = call ptr @PyEval_SaveThread()
  call void @run(ptr %command)
  call void @PyEval_RestoreThread(ptr %thread)
  ret void
}

define internal ptr @move(ptr %arguments, i1 %into.buffer) {
  %buffer = alloca %Buffer
  %both = load [2 x ptr], ptr %arguments
  %number = extractvalue [2 x ptr] %both, 0
  %object = extractvalue [2 x ptr] %both, 1
  %address = call ptr @PyLong_AsVoidPtr(ptr %number)
  %error = call ptr @PyErr_Occurred()
  %is.address = icmp eq ptr %error, null
  br i1 %is.address, label %open, label %failed
open:
  %flags = zext i1 %into.buffer to i32  ; PyBUF_WRITABLE or PyBUF_SIMPLE: either is contiguous
  %status = call i32 @PyObject_GetBuffer(ptr %object, ptr %buffer, i32 %flags)
  %is.open = icmp eq i32 %status, 0
  br i1 %is.open, label %choose, label %failed
choose:
  %data = load ptr, ptr %buffer
  %bytes.at = getelementptr %Buffer, ptr %buffer, i32 0, i32 2
  %bytes = load i64, ptr %bytes.at
  %to = select i1 %into.buffer, ptr %data, ptr %address
  %from = select i1 %into.buffer, ptr %address, ptr %data
  %is.small = icmp ult i64 %bytes, $LARGE
  br i1 %is.small, label %alone, label %together
alone:
  %fits.cache = icmp ult i64 %bytes, $CACHED
  %is.plain = or i1 %into.buffer, %fits.cache
  %copy = select i1 %is.plain, ptr @memmove, ptr @copy_past_cache
  call ptr %copy(ptr %to, ptr %from, i64 %bytes)
  br label %done
together:
  %function = select i1 %into.buffer, ptr @nk_copy, ptr @store_blocks
  call void @copy_with_workers(ptr %function, ptr %to, ptr %from, i64 %bytes)
  br label %done
done:
  call void @PyBuffer_Release(ptr %buffer)
  %result = call ptr @PyLong_FromLong(i64 0)
  ret ptr %result
failed:  ; The exception is set.
  ret ptr null
}

define ptr @nk_store(ptr %self, ptr %arguments, i64 %count) {
  %result = call ptr @move(ptr %arguments, i1 false)
  ret ptr %result
}

define ptr @nk_load(ptr %self, ptr %arguments, i64 %count) {
  %result = call ptr @move(ptr %arguments, i1 true)
  ret ptr %result
}
