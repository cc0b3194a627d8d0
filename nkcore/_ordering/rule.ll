; queue(stream, accesses, issue, argument, ...) for a stream that owns every history, so that there
; is nothing to decide. Any other call goes to `_queue` in rule.py, before anything is noted.
;
; A name after a dollar sign is where an object keeps that slot.

%State = type [10 x ptr]

declare ptr @PyBytes_AsString(ptr)
declare i64 @PySet_Size(ptr)
declare i64 @PyTuple_Size(ptr)
declare ptr @PyTuple_GetItem(ptr, i64)
declare i64 @PyDict_Size(ptr)
declare i32 @PyDict_SetItem(ptr, ptr, ptr)
declare i64 @PyLong_AsLongLong(ptr)
declare ptr @PyLong_FromLongLong(i64)
declare i32 @PyObject_SetAttr(ptr, ptr, ptr)
declare i32 @PyObject_IsTrue(ptr)
declare ptr @PyObject_CallNoArgs(ptr)
declare ptr @PyObject_CallOneArg(ptr, ptr)
declare ptr @PyObject_Vectorcall(ptr, ptr, i64, ptr)
declare ptr @PyObject_CallFunctionObjArgs(ptr, ...)
declare void @PyErr_Fetch(ptr, ptr, ptr)
declare void @PyErr_Restore(ptr, ptr, ptr)
declare void @Py_DecRef(ptr)

define internal ptr @slot(ptr %object, i64 %offset) {
  %at = getelementptr i8, ptr %object, i64 %offset
  %value = load ptr, ptr %at
  ret ptr %value
}

define internal i64 @number(ptr %object, i64 %offset) {
  %value = call ptr @slot(ptr %object, i64 %offset)
  %number = call i64 @PyLong_AsLongLong(ptr %value)
  ret i64 %number
}

; Whether a call's result is true, or -1 if it raised.
define internal i32 @truth(ptr %result) {
  %raised = icmp eq ptr %result, null
  br i1 %raised, label %failed, label %answered
answered:
  %truth = call i32 @PyObject_IsTrue(ptr %result)
  call void @Py_DecRef(ptr %result)
  ret i32 %truth
failed:
  ret i32 -1
}

define internal i32 @ask(ptr %function) {
  %result = call ptr @PyObject_CallNoArgs(ptr %function)
  %truth = call i32 @truth(ptr %result)
  ret i32 %truth
}

; It keeps any exception that is on its way.
define internal void @unlock(ptr %release) {
  %kind.at = alloca ptr
  %value.at = alloca ptr
  %traceback.at = alloca ptr
  call void @PyErr_Fetch(ptr %kind.at, ptr %value.at, ptr %traceback.at)
  %none = call ptr @PyObject_CallNoArgs(ptr %release)
  call void @Py_DecRef(ptr %none)
  %kind = load ptr, ptr %kind.at
  %value = load ptr, ptr %value.at
  %traceback = load ptr, ptr %traceback.at
  call void @PyErr_Restore(ptr %kind, ptr %value, ptr %traceback)
  ret void
}

; The log in which the access is noted, or null if that is not all there is to do.
define internal ptr @log_of(ptr %access, ptr %stream, ptr %None, ptr %True) {
  %allocation = call ptr @PyTuple_GetItem(ptr %access, i64 0)
  %write = call ptr @PyTuple_GetItem(ptr %access, i64 2)
  %history = call ptr @slot(ptr %allocation, i64 $history)
  %owner = call ptr @slot(ptr %history, i64 $owner)
  %logs = call ptr @slot(ptr %history, i64 $logs)
  %tensors = call ptr @slot(ptr %allocation, i64 $tensors)
  %is.write = icmp eq ptr %write, %True
  %index = zext i1 %is.write to i64
  %log = call ptr @PyTuple_GetItem(ptr %logs, i64 %index)
  %length = call i64 @PyDict_Size(ptr %log)
  %limit = call i64 @number(ptr %history, i64 $limit)
  %is.contested = icmp ne ptr %owner, %stream
  %is.crowded = icmp sgt i64 %length, %limit
  %has.tensors = icmp ne ptr %tensors, %None
  %tells.autograd = and i1 %is.write, %has.tensors
  %has.chores = or i1 %is.crowded, %tells.autograd
  %is.unusual = or i1 %is.contested, %has.chores
  %result = select i1 %is.unusual, ptr null, ptr %log
  ret ptr %result
}

define ptr @nk_queue(ptr %self, ptr %arguments, i64 %count) {
  %logs = alloca [64 x ptr]
  %state.at = call ptr @PyBytes_AsString(ptr %self)
  %state = load %State, ptr %state.at, align 8
  %general = extractvalue %State %state, 0
  %launch_failed = extractvalue %State %state, 1
  %slow_path = extractvalue %State %state, 2
  %setting = extractvalue %State %state, 3
  %acquire = extractvalue %State %state, 4
  %release = extractvalue %State %state, 5
  %position.name = extractvalue %State %state, 6
  %None = extractvalue %State %state, 7
  %True = extractvalue %State %state, 8
  %take_unused = extractvalue %State %state, 9
  %is.plain = icmp eq i64 %count, 4
  br i1 %is.plain, label %read, label %delegate
read:
  %given = load [4 x ptr], ptr %arguments
  %stream = extractvalue [4 x ptr] %given, 0
  %accesses = extractvalue [4 x ptr] %given, 1
  %issue = extractvalue [4 x ptr] %given, 2
  %argument = extractvalue [4 x ptr] %given, 3
  %length = call i64 @PyTuple_Size(ptr %accesses)
  %reasons = call i64 @PySet_Size(ptr %slow_path)
  %fits = icmp ule i64 %length, 64
  %has.no.reason = icmp eq i64 %reasons, 0
  %may.go = and i1 %fits, %has.no.reason
  br i1 %may.go, label %modes, label %delegate
modes:
  %has.mode = call i32 @ask(ptr %setting)
  switch i32 %has.mode, label %delegate [ i32 0, label %lock  i32 -1, label %failed ]
lock:
  %locked = call i32 @ask(ptr %acquire)
  switch i32 %locked, label %room [ i32 -1, label %failed ]
room:
  %last = call i64 @number(ptr %stream, i64 $position)
  %full_at = call i64 @number(ptr %stream, i64 $full_at)
  %has.room = icmp slt i64 %last, %full_at
  br i1 %has.room, label %check, label %give.up
check:
  %i = phi i64 [ 0, %room ], [ %i.next, %check.one ], [ %i, %is.first.use ]
  %is.checked = icmp eq i64 %i, %length
  br i1 %is.checked, label %captures, label %check.one
check.one:
  %checked = call ptr @PyTuple_GetItem(ptr %accesses, i64 %i)
  %found = call ptr @log_of(ptr %checked, ptr %stream, ptr %None, ptr %True)
  %found.at = getelementptr ptr, ptr %logs, i64 %i
  store ptr %found, ptr %found.at
  %i.next = add i64 %i, 1
  %is.usual = icmp ne ptr %found, null
  br i1 %is.usual, label %check, label %is.first.use
is.first.use:
  %allocation = call ptr @PyTuple_GetItem(ptr %checked, i64 0)
  %answer = call ptr (ptr, ...) @PyObject_CallFunctionObjArgs(ptr %take_unused, ptr %allocation, ptr %stream, ptr null)
  %is.taken = call i32 @truth(ptr %answer)
  switch i32 %is.taken, label %check [ i32 0, label %give.up  i32 -1, label %raised ]
captures:
  %probe = call ptr @slot(ptr %stream, i64 $captured_handle)
  %has.probe = icmp ne ptr %probe, %None
  br i1 %has.probe, label %ask.libraries, label %advance
ask.libraries:
  %is.captured = call i32 @ask(ptr %probe)
  switch i32 %is.captured, label %give.up [ i32 0, label %advance  i32 -1, label %raised ]
advance:
  %next = add i64 %last, 1
  %position = call ptr @PyLong_FromLongLong(i64 %next)
  %is.made = icmp ne ptr %position, null
  br i1 %is.made, label %store, label %raised
store:
  call i32 @PyObject_SetAttr(ptr %stream, ptr %position.name, ptr %position)
  br label %note
note:
  %j = phi i64 [ 0, %store ], [ %j.next, %note.one ]
  %is.noted = icmp eq i64 %j, %length
  br i1 %is.noted, label %run, label %note.one
note.one:
  %noted = call ptr @PyTuple_GetItem(ptr %accesses, i64 %j)
  %span = call ptr @PyTuple_GetItem(ptr %noted, i64 1)
  %log.at = getelementptr ptr, ptr %logs, i64 %j
  %log = load ptr, ptr %log.at
  %error = call i32 @PyDict_SetItem(ptr %log, ptr %span, ptr %position)
  %j.next = add i64 %j, 1
  %is.stored = icmp eq i32 %error, 0
  br i1 %is.stored, label %note, label %discard
run:
  %status = call ptr @PyObject_CallOneArg(ptr %issue, ptr %argument)
  %has.status = icmp ne ptr %status, null
  br i1 %has.status, label %finish, label %discard
finish:
  call void @unlock(ptr %release)
  %is.bad = call i32 @PyObject_IsTrue(ptr %status)
  switch i32 %is.bad, label %report [ i32 0, label %done ]
done:
  call void @Py_DecRef(ptr %status)
  ret ptr %position
report:  ; This call raises.
  call ptr (ptr, ...) @PyObject_CallFunctionObjArgs(ptr %launch_failed, ptr %stream, ptr %status, ptr null)
  call void @Py_DecRef(ptr %status)
  call void @Py_DecRef(ptr %position)
  ret ptr null
discard:
  call void @Py_DecRef(ptr %position)
  br label %raised
raised:
  call void @unlock(ptr %release)
  br label %failed
failed:
  ret ptr null
give.up:
  call void @unlock(ptr %release)
  br label %delegate
delegate:
  %result = call ptr @PyObject_Vectorcall(ptr %general, ptr %arguments, i64 %count, ptr null)
  ret ptr %result
}
