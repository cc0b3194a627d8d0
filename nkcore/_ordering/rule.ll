; The steps of `queue` in rule.py, which decides whatever is not plain. Python's own loops would be a
; fifth of a launch.
;
; A name after a dollar sign is an object's address, or where an object keeps that slot.

declare i64 @PySet_Size(ptr)
declare i32 @PyDict_SetItem(ptr, ptr, ptr)
declare i64 @PyLong_AsLongLong(ptr)
declare ptr @PyLong_FromLongLong(i64)
declare ptr @PyObject_CallNoArgs(ptr)
declare ptr @PyObject_CallOneArg(ptr, ptr)
declare ptr @PyObject_Vectorcall(ptr, ptr, i64, ptr)
declare void @PyErr_Fetch(ptr, ptr, ptr)
declare void @PyErr_Restore(ptr, ptr, ptr)
declare ptr @Py_NewRef(ptr)
declare void @Py_DecRef(ptr)

define internal i64 @number(ptr %object, i64 %offset) {
  %value = call ptr @slot(ptr %object, i64 %offset)
  %number = call i64 @PyLong_AsLongLong(ptr %value)
  ret i64 %number
}

; Calls the function with the first `count` of these.
define internal ptr @ask(i64 %callee, i64 %count, ptr %a, ptr %b, ptr %c, ptr %d) {
  %arguments = alloca [4 x ptr]
  %one = insertvalue [4 x ptr] zeroinitializer, ptr %a, 0
  %two = insertvalue [4 x ptr] %one, ptr %b, 1
  %three = insertvalue [4 x ptr] %two, ptr %c, 2
  %four = insertvalue [4 x ptr] %three, ptr %d, 3
  store [4 x ptr] %four, ptr %arguments
  %function = inttoptr i64 %callee to ptr
  %result = call ptr @PyObject_Vectorcall(ptr %function, ptr %arguments, i64 %count, ptr null)
  ret ptr %result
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

define internal i32 @gives(i64 %callee, i64 %id) {
  %function = inttoptr i64 %callee to ptr
  %result = call ptr @PyObject_CallNoArgs(ptr %function)
  %answer = call i32 @gave(ptr %result, i64 %id)
  ret i32 %answer
}

; For a call without a mode: 1 to go on, 2 to go on strictly, 0 to refuse, or -1 if Python raised.
define internal i32 @admit(ptr %stream) {
entry:
  %slow_path = inttoptr i64 $slow_path to ptr
  %reasons = call i64 @PySet_Size(ptr %slow_path)
  switch i64 %reasons, label %unusual [ i64 0, label %setting ]
setting:
  %has.none = call i32 @gives(i64 $setting, i64 $None)
  switch i32 %has.none, label %unusual [ i32 1, label %captures  i32 -1, label %raised ]
unusual:
  %is.strict = call i32 @gives(i64 $is_only_strict, i64 $True)
  switch i32 %is.strict, label %refused [ i32 1, label %captures  i32 -1, label %raised ]
captures:
  %how = phi i32 [ 1, %setting ], [ 2, %unusual ]
  %probe = call ptr @slot(ptr %stream, i64 $StreamState.captured_handle)
  %has.no.probe = call i1 @is(ptr %probe, i64 $None)
  br i1 %has.no.probe, label %admitted, label %ask
ask:
  %handle = call ptr @PyObject_CallNoArgs(ptr %probe)
  %is.free = call i32 @gave(ptr %handle, i64 $zero)
  switch i32 %is.free, label %refused [ i32 1, label %admitted  i32 -1, label %raised ]
admitted:
  ret i32 %how
refused:
  ret i32 0
raised:
  ret i32 -1
}

; Whether the stream owns every history, once it has taken the unused ones, or -1 if Python raised.
define internal i32 @owns(ptr %stream, ptr %accesses) {
entry:
  %length = call i64 @length(ptr %accesses)
  br label %next
next:
  %i = phi i64 [ 0, %entry ], [ %i.next, %one ], [ %i.next, %take ]
  %is.left = icmp ult i64 %i, %length
  br i1 %is.left, label %one, label %done
one:
  %i.next = add i64 %i, 1
  %access = call ptr @item(ptr %accesses, i64 %i)
  %allocation = call ptr @item(ptr %access, i64 0)
  %history = call ptr @slot(ptr %allocation, i64 $Allocation.history)
  %owner = call ptr @slot(ptr %history, i64 $History.owner)
  %is.owner = icmp eq ptr %owner, %stream
  br i1 %is.owner, label %next, label %other
other:
  %unused = inttoptr i64 $unused to ptr
  %is.unused = icmp eq ptr %history, %unused
  br i1 %is.unused, label %take, label %done
take:
  %answer = call ptr @ask(i64 $take_unused, i64 2, ptr %allocation, ptr %stream, ptr null, ptr null)
  %is.taken = call i32 @gave(ptr %answer, i64 $True)
  switch i32 %is.taken, label %done [ i32 1, label %next ]
done:
  %result = phi i32 [ 1, %next ], [ 0, %other ], [ %is.taken, %take ]
  ret i32 %result
}

; Stores the position in each history's logs. Whether one is now crowded, or -1 if Python raised.
define internal i32 @note(ptr %accesses, ptr %position) {
entry:
  %length = call i64 @length(ptr %accesses)
  br label %next
next:
  %i = phi i64 [ 0, %entry ], [ %i.next, %tensors ], [ %i.next, %count ]
  %crowded = phi i32 [ 0, %entry ], [ %crowded.next, %tensors ], [ %crowded.next, %count ]
  %is.left = icmp ult i64 %i, %length
  br i1 %is.left, label %one, label %done
one:
  %i.next = add i64 %i, 1
  %access = call ptr @item(ptr %accesses, i64 %i)
  %allocation = call ptr @item(ptr %access, i64 0)
  %span = call ptr @item(ptr %access, i64 1)
  %write = call ptr @item(ptr %access, i64 2)
  %is.write = call i1 @is(ptr %write, i64 $True)
  %history = call ptr @slot(ptr %allocation, i64 $Allocation.history)
  %logs = call ptr @slot(ptr %history, i64 $History.logs)
  %index = zext i1 %is.write to i64
  %log = call ptr @item(ptr %logs, i64 %index)
  %error = call i32 @PyDict_SetItem(ptr %log, ptr %span, ptr %position)
  switch i32 %error, label %raised [ i32 0, label %measure ]
measure:
  %entries = call i64 @length(ptr %log)
  %is.short = icmp sle i64 %entries, $short
  br i1 %is.short, label %tensors, label %long
long:
  %limit = call i64 @number(ptr %history, i64 $History.limit)
  %is.crowded = icmp sgt i64 %entries, %limit
  %with.this = select i1 %is.crowded, i32 1, i32 %crowded
  br label %tensors
tensors:
  %crowded.next = phi i32 [ %crowded, %measure ], [ %with.this, %long ]
  %given = call ptr @slot(ptr %allocation, i64 $Allocation.tensors)
  %has.no.tensors = call i1 @is(ptr %given, i64 $None)
  %tells.autograd = select i1 %has.no.tensors, i1 false, i1 %is.write
  br i1 %tells.autograd, label %count, label %next
count:
  %counted = call ptr @ask(i64 $count_write, i64 2, ptr %allocation, ptr %span, ptr null, ptr null)
  %is.counted = call i32 @gave(ptr %counted, i64 $None)
  switch i32 %is.counted, label %next [ i32 -1, label %raised ]
done:
  ret i32 %crowded
raised:
  ret i32 -1
}

; All that follows the waits. The stream's new position, or null if Python raised.
define internal ptr @run([4 x ptr] %given, ptr %others, i1 %is.strict) {
entry:
  %stream = extractvalue [4 x ptr] %given, 0
  %accesses = extractvalue [4 x ptr] %given, 1
  %last = call i64 @number(ptr %stream, i64 $StreamState.position)
  %next = add i64 %last, 1
  %position = call ptr @PyLong_FromLongLong(i64 %next)
  %is.made = icmp ne ptr %position, null
  br i1 %is.made, label %advance, label %raised
advance:
  %old = call ptr @slot(ptr %stream, i64 $StreamState.position)
  %new = call ptr @Py_NewRef(ptr %position)
  call void @set(ptr %stream, i64 $StreamState.position, ptr %new)
  call void @Py_DecRef(ptr %old)
  br i1 %is.strict, label %stamp, label %plain
stamp:
  %stamped = call ptr @ask(i64 $stamp, i64 2, ptr %stream, ptr %position, ptr null, ptr null)
  %is.stamped = icmp ne ptr %stamped, null
  br i1 %is.stamped, label %note, label %raised
plain:
  %same = call ptr @Py_NewRef(ptr %position)
  br label %note
note:
  %noted = phi ptr [ %stamped, %stamp ], [ %same, %plain ]
  %crowded = call i32 @note(ptr %accesses, ptr %noted)
  call void @Py_DecRef(ptr %noted)
  switch i32 %crowded, label %issue [ i32 -1, label %raised ]
issue:
  %function = extractvalue [4 x ptr] %given, 2
  %argument = extractvalue [4 x ptr] %given, 3
  %status = call ptr @PyObject_CallOneArg(ptr %function, ptr %argument)
  %has.status = icmp ne ptr %status, null
  br i1 %has.status, label %judge, label %raised
judge:
  %is.zero = call i1 @is(ptr %status, i64 $zero)
  %is.none = call i1 @is(ptr %status, i64 $None)
  %is.good = or i1 %is.zero, %is.none
  %waiting = call i64 @length(ptr %others)
  %crowded.64 = zext i32 %crowded to i64
  %chores = or i64 %waiting, %crowded.64
  %has.no.chore = icmp eq i64 %chores, 0
  %is.over = and i1 %is.good, %has.no.chore
  br i1 %is.over, label %done, label %finish
finish:
  %finished = call ptr @ask(i64 $finish, i64 4, ptr %stream, ptr %accesses, ptr %others, ptr %status)
  %is.finished = call i32 @gave(ptr %finished, i64 $None)
  switch i32 %is.finished, label %done [ i32 -1, label %discard ]
done:
  call void @Py_DecRef(ptr %status)
  ret ptr %position
discard:
  call void @Py_DecRef(ptr %status)
  br label %raised
raised:
  call void @Py_DecRef(ptr %position)
  ret ptr null
}

define internal ptr @under_lock([4 x ptr] %given, ptr %others, ptr %mode, i1 %is.strict) {
entry:
  %stream = extractvalue [4 x ptr] %given, 0
  %accesses = extractvalue [4 x ptr] %given, 1
  %has.no.mode = call i1 @is(ptr %mode, i64 $None)
  %position = call i64 @number(ptr %stream, i64 $StreamState.position)
  %full_at = call i64 @number(ptr %stream, i64 $StreamState.full_at)
  %may.be.full = icmp sge i64 %position, %full_at
  %must.look = and i1 %may.be.full, %has.no.mode
  br i1 %must.look, label %room, label %owners
room:
  %found = call ptr @ask(i64 $find_room, i64 1, ptr %stream, ptr null, ptr null, ptr null)
  %has.room = call i32 @gave(ptr %found, i64 $True)
  switch i32 %has.room, label %owners [ i32 0, label %refused  i32 -1, label %raised ]
owners:
  %owns = call i32 @owns(ptr %stream, ptr %accesses)
  switch i32 %owns, label %contested [ i32 1, label %libraries  i32 -1, label %raised ]
libraries:
  %count = call i64 @length(ptr %others)
  switch i64 %count, label %contested [ i64 0, label %alone ]
alone:
  %at.once = call ptr @run([4 x ptr] %given, ptr %others, i1 %is.strict)
  ret ptr %at.once
contested:
  %is.unchecked = and i1 %is.strict, %has.no.mode  ; `enqueue` must look for a missing wait.
  br i1 %is.unchecked, label %refused, label %wait
wait:
  %waiting = call ptr @ask(i64 $wait, i64 4, ptr %stream, ptr %accesses, ptr %others, ptr %mode)
  %has.raised = icmp eq ptr %waiting, null
  br i1 %has.raised, label %raised, label %answered
answered:
  %is.declined = call i1 @is(ptr %waiting, i64 $None)
  br i1 %is.declined, label %declined, label %waited
waited:
  %after.waits = call ptr @run([4 x ptr] %given, ptr %waiting, i1 %is.strict)
  call void @Py_DecRef(ptr %waiting)
  ret ptr %after.waits
declined:
  call void @Py_DecRef(ptr %waiting)
  br label %refused
refused:
  %zero = call ptr @PyLong_FromLongLong(i64 0)
  ret ptr %zero
raised:
  ret ptr null
}

define internal ptr @argument_or(ptr %arguments, i64 %count, i64 %index, ptr %default) {
  %is.given = icmp ult i64 %index, %count
  br i1 %is.given, label %given, label %absent
given:
  %at = getelementptr ptr, ptr %arguments, i64 %index
  %argument = load ptr, ptr %at
  ret ptr %argument
absent:
  ret ptr %default
}

define ptr @nk_queue(ptr %self, ptr %arguments, i64 %count) {
entry:
  %kind.at = alloca ptr
  %value.at = alloca ptr
  %traceback.at = alloca ptr
  %given = load [4 x ptr], ptr %arguments
  %no_others = inttoptr i64 $no_others to ptr
  %others = call ptr @argument_or(ptr %arguments, i64 %count, i64 4, ptr %no_others)
  %mode = call ptr @argument_or(ptr %arguments, i64 %count, i64 5, ptr inttoptr (i64 $None to ptr))
  %strict = inttoptr i64 $strict to ptr
  %is.told.strict = icmp eq ptr %mode, %strict
  %has.no.mode = call i1 @is(ptr %mode, i64 $None)
  br i1 %has.no.mode, label %admit, label %lock
admit:
  %stream = extractvalue [4 x ptr] %given, 0
  %how = call i32 @admit(ptr %stream)
  %is.found.strict = icmp eq i32 %how, 2
  switch i32 %how, label %lock [ i32 0, label %refused  i32 -1, label %failed ]
lock:
  %is.strict = phi i1 [ %is.told.strict, %entry ], [ %is.found.strict, %admit ]
  %locked = call i32 @gives(i64 $acquire, i64 $True)
  switch i32 %locked, label %inside [ i32 -1, label %failed ]
inside:
  %result = call ptr @under_lock([4 x ptr] %given, ptr %others, ptr %mode, i1 %is.strict)
  %has.raised = icmp eq ptr %result, null
  br i1 %has.raised, label %raised, label %done
done:
  call i32 @gives(i64 $release, i64 $None)
  ret ptr %result
raised:
  call void @PyErr_Fetch(ptr %kind.at, ptr %value.at, ptr %traceback.at)
  call i32 @gives(i64 $release, i64 $None)
  %kind = load ptr, ptr %kind.at
  %value = load ptr, ptr %value.at
  %traceback = load ptr, ptr %traceback.at
  call void @PyErr_Restore(ptr %kind, ptr %value, ptr %traceback)
  br label %failed
failed:
  ret ptr null
refused:
  %zero = call ptr @PyLong_FromLongLong(i64 0)
  ret ptr %zero
}
