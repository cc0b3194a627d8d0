; Driver calls in one context, as Python builtins that give the CUresult.
;
; submit(command) takes the byte string described in _backends/__init__.py; its parameters go to the
; driver as they lie. A handle with bit 0 set may start early, and one with bit 1 is cooperative;
; none has both. See `CudaBackend.load`.
; call(function, ...) takes a function's address and up to four integers.
; is_capturing(stream) is False only if the stream is certainly not being captured.

%Command = type { i64, ptr, [6 x i32], i32, i32, [0 x i8] }
; context, cuLaunchKernelEx, cuCtxGetCurrent, push, pop, the ring of recent.py,
; cuThreadExchangeStreamCaptureMode, cuStreamIsCapturing
%State = type { ptr, ptr, ptr, ptr, ptr, ptr, ptr, ptr }
%Ring = type { i64, [64 x ptr] }
%Config = type { [6 x i32], i32, ptr, ptr, i32 }  ; CUlaunchConfig
%Attribute = type { i32, i32, i32, [60 x i8] }  ; CUlaunchAttribute: which, padding, value, padding

; CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, on
@early = internal constant %Attribute { i32 6, i32 0, i32 1, [60 x i8] zeroinitializer }, align 8
; CU_LAUNCH_ATTRIBUTE_COOPERATIVE, on
@together = internal constant %Attribute { i32 2, i32 0, i32 1, [60 x i8] zeroinitializer }, align 8

declare ptr @PyLong_FromLong(i64)
declare ptr @PyBool_FromLong(i64)
declare i64 @PyLong_AsUnsignedLongLong(ptr)
declare ptr @PyErr_Occurred()
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)

define internal i32 @launch(ptr %cuLaunchKernelEx, ptr %bytes, i64 %length) {
  %config = alloca %Config
  %extra = alloca [5 x ptr]
  %size = alloca i64
  %command = load %Command, ptr %bytes, align 8
  %handle = extractvalue %Command %command, 0
  %stream = extractvalue %Command %command, 1
  %sizes = extractvalue %Command %command, 2
  %shared = extractvalue %Command %command, 3
  %function = and i64 %handle, -4
  %flags = and i64 %handle, 3
  %has.attribute = icmp ne i64 %flags, 0
  %attributes = zext i1 %has.attribute to i32
  %is.cooperative = icmp eq i64 %flags, 2
  %attribute = select i1 %is.cooperative, ptr @together, ptr @early
  %config.0 = insertvalue %Config zeroinitializer, [6 x i32] %sizes, 0
  %config.1 = insertvalue %Config %config.0, i32 %shared, 1
  %config.2 = insertvalue %Config %config.1, ptr %stream, 2
  %config.3 = insertvalue %Config %config.2, ptr %attribute, 3
  %config.4 = insertvalue %Config %config.3, i32 %attributes, 4
  store %Config %config.4, ptr %config
  %parameters = getelementptr %Command, ptr %bytes, i32 0, i32 5
  %parameter.bytes = sub i64 %length, 48
  store i64 %parameter.bytes, ptr %size
  ; CU_LAUNCH_PARAM_BUFFER_POINTER, parameters, CU_LAUNCH_PARAM_BUFFER_SIZE, size, end
  %extra.0 = insertvalue [5 x ptr] zeroinitializer, ptr inttoptr (i64 1 to ptr), 0
  %extra.1 = insertvalue [5 x ptr] %extra.0, ptr %parameters, 1
  %extra.2 = insertvalue [5 x ptr] %extra.1, ptr inttoptr (i64 2 to ptr), 2
  %extra.3 = insertvalue [5 x ptr] %extra.2, ptr %size, 3
  store [5 x ptr] %extra.3, ptr %extra
  %none = icmp eq i64 %parameter.bytes, 0
  %passed = select i1 %none, ptr null, ptr %extra
  %status = call i32 %cuLaunchKernelEx(ptr %config, i64 %function, ptr null, ptr %passed)
  ret i32 %status
}

define internal void @remember(ptr %ring, ptr %bytes) {
  %function = load ptr, ptr %bytes, align 8
  %count = load i64, ptr %ring
  %index = and i64 %count, 63
  %entry = getelementptr %Ring, ptr %ring, i32 0, i32 1, i64 %index
  store ptr %function, ptr %entry
  %more = add i64 %count, 1
  store i64 %more, ptr %ring
  ret void
}

; Gives up the GIL, because a full queue blocks, and makes the context current. Returns the thread's
; state and whether the context was pushed.
define internal { ptr, i1 } @enter(%State %state) {
  %current.at = alloca ptr
  %context = extractvalue %State %state, 0
  %cuCtxGetCurrent = extractvalue %State %state, 2
  %thread = call ptr @PyEval_SaveThread()
  store ptr null, ptr %current.at
  call i32 %cuCtxGetCurrent(ptr %current.at)
  %current = load ptr, ptr %current.at
  %is.other = icmp ne ptr %current, %context
  br i1 %is.other, label %switch, label %done
switch:
  %push = extractvalue %State %state, 3
  call i32 %push(ptr %context)
  br label %done
done:
  %visit.1 = insertvalue { ptr, i1 } zeroinitializer, ptr %thread, 0
  %visit.2 = insertvalue { ptr, i1 } %visit.1, i1 %is.other, 1
  ret { ptr, i1 } %visit.2
}

define internal void @restore(%State %state, { ptr, i1 } %visit) {
  %popped = alloca ptr
  %thread = extractvalue { ptr, i1 } %visit, 0
  %was.pushed = extractvalue { ptr, i1 } %visit, 1
  br i1 %was.pushed, label %switch, label %done
switch:
  %pop = extractvalue %State %state, 4
  call i32 %pop(ptr %popped)
  br label %done
done:
  call void @PyEval_RestoreThread(ptr %thread)
  ret void
}

define internal ptr @leave(%State %state, { ptr, i1 } %visit, i32 %status) {
  call void @restore(%State %state, { ptr, i1 } %visit)
  %wide = zext i32 %status to i64
  %result = call ptr @PyLong_FromLong(i64 %wide)
  ret ptr %result
}

define ptr @nk_submit(ptr %self, ptr %command) {
  %state.at = call ptr @contents(ptr %self)
  %state = load %State, ptr %state.at, align 8
  %cuLaunchKernelEx = extractvalue %State %state, 1
  %bytes = call ptr @contents(ptr %command)
  %length = call i64 @length(ptr %command)
  %ring = extractvalue %State %state, 5
  call void @remember(ptr %ring, ptr %bytes)
  %visit = call { ptr, i1 } @enter(%State %state)
  %status = call i32 @launch(ptr %cuLaunchKernelEx, ptr %bytes, i64 %length)
  %result = call ptr @leave(%State %state, { ptr, i1 } %visit, i32 %status)
  ret ptr %result
}

define internal i64 @integer(ptr %arguments, i64 %count, i64 %index) {
  %is.given = icmp ult i64 %index, %count
  br i1 %is.given, label %given, label %absent
given:
  %at = getelementptr ptr, ptr %arguments, i64 %index
  %object = load ptr, ptr %at
  %value = call i64 @PyLong_AsUnsignedLongLong(ptr %object)
  ret i64 %value
absent:
  ret i64 0
}

; Four integers travel in registers, so a function that takes fewer does not see the rest.
; Outside the relaxed mode, a mere query would spoil any library's capture on any stream.
define ptr @nk_call(ptr %self, ptr %arguments, i64 %count) {
  %mode = alloca i32
  %address = call i64 @integer(ptr %arguments, i64 %count, i64 0)
  %a = call i64 @integer(ptr %arguments, i64 %count, i64 1)
  %b = call i64 @integer(ptr %arguments, i64 %count, i64 2)
  %c = call i64 @integer(ptr %arguments, i64 %count, i64 3)
  %d = call i64 @integer(ptr %arguments, i64 %count, i64 4)
  %error = call ptr @PyErr_Occurred()
  %are.integers = icmp eq ptr %error, null
  br i1 %are.integers, label %ask, label %failed
ask:
  %state.at = call ptr @contents(ptr %self)
  %state = load %State, ptr %state.at, align 8
  %function = inttoptr i64 %address to ptr
  %visit = call { ptr, i1 } @enter(%State %state)
  %exchange = extractvalue %State %state, 6
  store i32 2, ptr %mode  ; CU_STREAM_CAPTURE_MODE_RELAXED
  call i32 %exchange(ptr %mode)
  %status = call i32 %function(i64 %a, i64 %b, i64 %c, i64 %d)
  call i32 %exchange(ptr %mode)
  %result = call ptr @leave(%State %state, { ptr, i1 } %visit, i32 %status)
  ret ptr %result
failed:
  ret ptr null
}

; The legacy stream answers with an error while a blocking stream is being captured.
define ptr @nk_is_capturing(ptr %self, ptr %handle) {
  %capture.at = alloca i32
  %stream = call i64 @PyLong_AsUnsignedLongLong(ptr %handle)
  %state.at = call ptr @contents(ptr %self)
  %state = load %State, ptr %state.at, align 8
  %cuStreamIsCapturing = extractvalue %State %state, 7
  store i32 0, ptr %capture.at
  %visit = call { ptr, i1 } @enter(%State %state)
  %status = call i32 %cuStreamIsCapturing(i64 %stream, ptr %capture.at)
  %capture = load i32, ptr %capture.at
  %is.implicit = icmp eq i32 %status, 906
  %answer = select i1 %is.implicit, i32 1, i32 %capture
  call void @restore(%State %state, { ptr, i1 } %visit)
  %wide = zext i32 %answer to i64
  %result = call ptr @PyBool_FromLong(i64 %wide)
  ret ptr %result
}

; A graph calls this as it goes, on a thread of the driver's.
define void @nk_raise_flag(ptr %flag) {
  store atomic i32 1, ptr %flag release, align 4
  ret void
}
