; queue(stream, accesses, issue, argument, ...) for a stream that owns every history, so that there
; is nothing to decide. Any other call goes to `_queue` in rule.py, before anything is noted.
;
; A name after a dollar sign is where an object keeps that slot.

%State = type [8 x ptr]

declare i64 @PySet_Size(ptr)
declare i32 @PyDict_SetItem(ptr, ptr, ptr)
declare i64 @PyLong_AsLongLong(ptr)
declare ptr @PyLong_FromLongLong(i64)
declare i32 @PyObject_SetAttr(ptr, ptr, ptr)
declare ptr @PyObject_CallNoArgs(ptr)
declare ptr @PyObject_CallOneArg(ptr, ptr)
declare ptr @PyObject_Vectorcall(ptr, ptr, i64, ptr)
declare ptr @PyObject_CallFunctionObjArgs(ptr, ...)
declare void @PyErr_Fetch(ptr, ptr, ptr)
declare void @PyErr_Restore(ptr, ptr, ptr)
declare void @Py_DecRef(ptr)

define internal i64 @number(ptr %object, i64 %offset) {
  %value = call ptr @slot(ptr %object, i64 %offset)
  %number = call i64 @PyLong_AsLongLong(ptr %value)
  ret i64 %number
}

; Whether a call's result is that very object, or -1 if it raised.
define internal i32 @gave(ptr %result, i64 %id) {
  %raised = icmp eq ptr %result, null
  %is = call i1 @is(ptr %result, i64 %id)
  call void @Py_DecRef(ptr %result)
  %truth = zext i1 %is to i32
  %answer = select i1 %raised, i32 -1, i32 %truth
  ret i32 %answer
}

define internal i32 @gives(ptr %function, i64 %id) {
  %result = call ptr @PyObject_CallNoArgs(ptr %function)
  %answer = call i32 @gave(ptr %result, i64 %id)
  ret i32 %answer
}

define internal void @unlock(ptr %release) {
  call i32 @gives(ptr %release, i64 $None)
  ret void
}

; The log in which the access is noted, or null if that is not all there is to do.
define internal ptr @log_of(ptr %access, ptr %stream) {
  %allocation = call ptr @item(ptr %access, i64 0)
  %write = call ptr @item(ptr %access, i64 2)
  %history = call ptr @slot(ptr %allocation, i64 $history)
  %owner = call ptr @slot(ptr %history, i64 $owner)
  %logs = call ptr @slot(ptr %history, i64 $logs)
  %tensors = call ptr @slot(ptr %allocation, i64 $tensors)
  %is.write = call i1 @is(ptr %write, i64 $True)
  %index = zext i1 %is.write to i64
  %log = call ptr @item(ptr %logs, i64 %index)
  %is.contested = icmp ne ptr %owner, %stream
  %has.no.tensors = call i1 @is(ptr %tensors, i64 $None)
  %tells.autograd = select i1 %has.no.tensors, i1 false, i1 %is.write
  %is.unusual = or i1 %is.contested, %tells.autograd
  %found = select i1 %is.unusual, ptr null, ptr %log
  %length = call i64 @length(ptr %log)
  %is.short = icmp sle i64 %length, $short
  br i1 %is.short, label %short, label %long
short:
  ret ptr %found
long:
  %limit = call i64 @number(ptr %history, i64 $limit)
  %is.crowded = icmp sgt i64 %length, %limit
  %result = select i1 %is.crowded, ptr null, ptr %found
  ret ptr %result
}

define ptr @nk_queue(ptr %self, ptr %arguments, i64 %count) {
  %logs = alloca [64 x ptr]
  %kind.at = alloca ptr
  %value.at = alloca ptr
  %traceback.at = alloca ptr
  %state.at = call ptr @items(ptr %self)
  %state = load %State, ptr %state.at
  %general = extractvalue %State %state, 0
  %launch_failed = extractvalue %State %state, 1
  %slow_path = extractvalue %State %state, 2
  %setting = extractvalue %State %state, 3
  %acquire = extractvalue %State %state, 4
  %release = extractvalue %State %state, 5
  %take_unused = extractvalue %State %state, 6
  %position.name = extractvalue %State %state, 7
  %is.plain = icmp eq i64 %count, 4
  br i1 %is.plain, label %read, label %delegate
read:
  %given = load [4 x ptr], ptr %arguments
  %stream = extractvalue [4 x ptr] %given, 0
  %accesses = extractvalue [4 x ptr] %given, 1
  %issue = extractvalue [4 x ptr] %given, 2
  %argument = extractvalue [4 x ptr] %given, 3
  %length = call i64 @length(ptr %accesses)
  %reasons = call i64 @PySet_Size(ptr %slow_path)
  %fits = icmp ule i64 %length, 64
  %has.no.reason = icmp eq i64 %reasons, 0
  %may.go = and i1 %fits, %has.no.reason
  br i1 %may.go, label %modes, label %delegate
modes:
  %has.no.mode = call i32 @gives(ptr %setting, i64 $None)
  switch i32 %has.no.mode, label %delegate [ i32 1, label %lock  i32 -1, label %failed ]
lock:
  %locked = call i32 @gives(ptr %acquire, i64 $True)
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
  %checked = call ptr @item(ptr %accesses, i64 %i)
  %found = call ptr @log_of(ptr %checked, ptr %stream)
  %found.at = getelementptr ptr, ptr %logs, i64 %i
  store ptr %found, ptr %found.at
  %i.next = add i64 %i, 1
  %is.usual = icmp ne ptr %found, null
  br i1 %is.usual, label %check, label %is.first.use
is.first.use:
  %allocation = call ptr @item(ptr %checked, i64 0)
  %answer = call ptr (ptr, ...) @PyObject_CallFunctionObjArgs(ptr %take_unused, ptr %allocation, ptr %stream, ptr null)
  %is.taken = call i32 @gave(ptr %answer, i64 $True)
  switch i32 %is.taken, label %check [ i32 0, label %give.up  i32 -1, label %raised ]
captures:
  %probe = call ptr @slot(ptr %stream, i64 $captured_handle)
  %has.no.probe = call i1 @is(ptr %probe, i64 $None)
  br i1 %has.no.probe, label %advance, label %ask.libraries
ask.libraries:
  %is.free = call i32 @gives(ptr %probe, i64 $zero)
  switch i32 %is.free, label %give.up [ i32 1, label %advance  i32 -1, label %raised ]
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
  %noted = call ptr @item(ptr %accesses, i64 %j)
  %span = call ptr @item(ptr %noted, i64 1)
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
  %is.zero = call i1 @is(ptr %status, i64 $zero)
  %is.none = call i1 @is(ptr %status, i64 $None)
  %is.good = or i1 %is.zero, %is.none
  br i1 %is.good, label %done, label %report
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
  call void @PyErr_Fetch(ptr %kind.at, ptr %value.at, ptr %traceback.at)
  call void @unlock(ptr %release)
  %kind = load ptr, ptr %kind.at
  %value = load ptr, ptr %value.at
  %traceback = load ptr, ptr %traceback.at
  call void @PyErr_Restore(ptr %kind, ptr %value, ptr %traceback)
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
