; `Launch.__call__` and `BoundLaunch.__call__` without a Python frame, which is up to a tenth of a
; launch. What is not plain goes to those methods.
;
; This is compiled as one with geometry.ll.

declare ptr @PyObject_GetAttr(ptr, ptr)
declare ptr @PyObject_Call(ptr, ptr, ptr)
declare ptr @PyObject_Vectorcall(ptr, ptr, i64, ptr)
declare ptr @PyObject_VectorcallMethod(ptr, ptr, i64, ptr)

; It takes over the reference to the object, which may be null after an exception.
define internal ptr @attribute(ptr %object, i64 %id) {
  %has.raised = icmp eq ptr %object, null
  br i1 %has.raised, label %failed, label %read
read:
  %name = inttoptr i64 %id to ptr
  %value = call ptr @PyObject_GetAttr(ptr %object, ptr %name)
  call void @Py_DecRef(ptr %object)
  ret ptr %value
failed:
  ret ptr null
}

define internal ptr @call_in_python(ptr %object, ptr %args, ptr %kwargs) {
  %held = call ptr @Py_NewRef(ptr %object)
  %method = call ptr @attribute(ptr %held, i64 $name.__call__)
  %is.found = icmp ne ptr %method, null
  br i1 %is.found, label %delegate, label %failed
delegate:
  %result = call ptr @PyObject_Call(ptr %method, ptr %args, ptr %kwargs)
  call void @Py_DecRef(ptr %method)
  ret ptr %result
failed:
  ret ptr null
}

define ptr @nk_call_launch(ptr %launch, ptr %args, ptr %kwargs) {
  %pair = alloca [2 x ptr]
  %kernel = call ptr @slot(ptr %launch, i64 $Launch._kernel)
  %is.whole = icmp ne ptr %kernel, null
  %has.no.names = icmp eq ptr %kwargs, null
  %is.plain = and i1 %is.whole, %has.no.names
  br i1 %is.plain, label %find, label %python
find:
  %held = call ptr @Py_NewRef(ptr %kernel)
  %state = call ptr @attribute(ptr %held, i64 $name._state)
  %launcher = call ptr @attribute(ptr %state, i64 $name.last_launcher)
  %is.found = icmp ne ptr %launcher, null
  br i1 %is.found, label %attempt, label %failed
attempt:
  %one = insertvalue [2 x ptr] zeroinitializer, ptr %launch, 0
  %both = insertvalue [2 x ptr] %one, ptr %args, 1
  store [2 x ptr] %both, ptr %pair
  %answer = call ptr @PyObject_Vectorcall(ptr %launcher, ptr %pair, i64 2, ptr null)
  %has.raised = icmp eq ptr %answer, null
  %is.unfit = call i1 @is(ptr %answer, i64 $True)
  call void @Py_DecRef(ptr %launcher)
  call void @Py_DecRef(ptr %answer)
  br i1 %has.raised, label %failed, label %judge
judge:
  br i1 %is.unfit, label %another, label %done
another:
  %result = call ptr @PyObject_VectorcallMethod(
    ptr inttoptr (i64 $name._call_another to ptr), ptr %pair, i64 2, ptr null
  )
  ret ptr %result
done:
  %none = call ptr @Py_NewRef(ptr inttoptr (i64 $None to ptr))
  ret ptr %none
python:
  %given = call ptr @call_in_python(ptr %launch, ptr %args, ptr %kwargs)
  ret ptr %given
failed:
  ret ptr null
}

define internal i1 @are_open(ptr %views) {
entry:
  %length = call i64 @length(ptr %views)
  br label %next
next:
  %i = phi i64 [ 0, %entry ], [ %i.next, %one ]
  %is.done = icmp eq i64 %i, %length
  br i1 %is.done, label %done, label %one
one:
  %i.next = add i64 %i, 1
  %view = call ptr @item(ptr %views, i64 %i)
  %ref = call ptr @slot(ptr %view, i64 $View.ref)
  %is.closed = call i1 @is(ptr %ref, i64 $None)
  br i1 %is.closed, label %done, label %next
done:
  ret i1 %is.done
}

define ptr @nk_call_bound(ptr %bound, ptr %args, ptr %kwargs) {
  %count = call i64 @length(ptr %args)
  %has.no.args = icmp eq i64 %count, 0
  %has.no.names = icmp eq ptr %kwargs, null
  %is.plain = and i1 %has.no.args, %has.no.names
  br i1 %is.plain, label %look, label %python
look:
  %watch = call ptr @slot(ptr %bound, i64 $BoundLaunch._watch)
  %check = call ptr @slot(ptr %watch, i64 $Watch.check)
  %has.no.check = call i1 @is(ptr %check, i64 $None)
  %views = call ptr @slot(ptr %bound, i64 $BoundLaunch._views)
  %are.open = call i1 @are_open(ptr %views)
  %may.go = and i1 %has.no.check, %are.open
  br i1 %may.go, label %find, label %python
find:
  %stream = call ptr @slot(ptr %bound, i64 $BoundLaunch._stream)
  %state = call ptr @PyObject_GetAttr(ptr %stream, ptr inttoptr (i64 $name._state to ptr))
  %is.found = icmp ne ptr %state, null
  %is.closed = call i1 @is(ptr %state, i64 $None)
  call void @Py_DecRef(ptr %state)
  br i1 %is.found, label %found, label %failed
found:
  br i1 %is.closed, label %python, label %queue
queue:
  %given = call ptr @slot(ptr %bound, i64 $BoundLaunch._given)
  %arguments = call ptr @items(ptr %given)
  %position = call ptr @PyObject_Vectorcall(ptr inttoptr (i64 $queue to ptr), ptr %arguments, i64 4, ptr null)
  %has.raised = icmp eq ptr %position, null
  %is.refused = call i1 @is(ptr %position, i64 $zero)
  call void @Py_DecRef(ptr %position)
  br i1 %has.raised, label %failed, label %judge
judge:
  br i1 %is.refused, label %python, label %done
done:
  %none = call ptr @Py_NewRef(ptr inttoptr (i64 $None to ptr))
  ret ptr %none
python:
  %result = call ptr @call_in_python(ptr %bound, ptr %args, ptr %kwargs)
  ret ptr %result
failed:
  ret ptr null
}
