; captured_handle() gives the stream on which a graph is being captured, or 0. Every launch asks.
;
; Its state is a tuple: a stream's own handle, or 0; `is_capturing`; the device's index; a list of
; the functions that give each library's current stream, as a handle or an object; and "ptr".

declare ptr @PyList_GetItem(ptr, i64)
declare ptr @PyObject_GetAttr(ptr, ptr)
declare ptr @PyObject_Vectorcall(ptr, ptr, i64, ptr)
declare ptr @PyObject_CallOneArg(ptr, ptr)
declare i32 @PyObject_RichCompareBool(ptr, ptr, i32)
declare ptr @Py_NewRef(ptr)
declare void @Py_DecRef(ptr)

define internal ptr @current_handle(ptr %state, ptr %function) {
  %items = call ptr @items(ptr %state)
  %index.at = getelementptr ptr, ptr %items, i64 2
  %stream = call ptr @PyObject_Vectorcall(ptr %function, ptr %index.at, i64 1, ptr null)
  %raised = icmp eq ptr %stream, null
  br i1 %raised, label %done, label %given
given:
  %is.handle = call i1 @is_a(ptr %stream, i64 $int)
  br i1 %is.handle, label %done, label %open
open:
  %name = call ptr @item(ptr %state, i64 4)
  %handle = call ptr @PyObject_GetAttr(ptr %stream, ptr %name)
  call void @Py_DecRef(ptr %stream)
  ret ptr %handle
done:
  ret ptr %stream
}

; 1 or 0, or -1 if Python raised. 0 is the default stream, which cannot be captured.
define internal i32 @is_captured(ptr %state, ptr %handle, i1 %is.a.librarys) {
  %is.default = call i1 @is(ptr %handle, i64 $zero)
  br i1 %is.default, label %no, label %other
other:
  br i1 %is.a.librarys, label %compare, label %ask
compare:
  %own = call ptr @item(ptr %state, i64 0)
  %was.asked = call i32 @PyObject_RichCompareBool(ptr %handle, ptr %own, i32 2)  ; Py_EQ
  switch i32 %was.asked, label %no [ i32 0, label %ask ]
ask:
  %is_capturing = call ptr @item(ptr %state, i64 1)
  %answer = call ptr @PyObject_CallOneArg(ptr %is_capturing, ptr %handle)
  %raised = icmp eq ptr %answer, null
  %is.yes = call i1 @is(ptr %answer, i64 $True)
  call void @Py_DecRef(ptr %answer)
  %truth = zext i1 %is.yes to i32
  %result = select i1 %raised, i32 -1, i32 %truth
  ret i32 %result
no:
  ret i32 0
}

define ptr @nk_captured_handle(ptr %state, ptr %arguments, i64 %count) {
entry:
  %own = call ptr @item(ptr %state, i64 0)
  %functions = call ptr @item(ptr %state, i64 3)
  %length = call i64 @length(ptr %functions)  ; The list only grows.
  %own.answer = call i32 @is_captured(ptr %state, ptr %own, i1 false)
  switch i32 %own.answer, label %constant [ i32 0, label %next  i32 -1, label %failed ]
next:
  %i = phi i64 [ 0, %entry ], [ %i.next, %drop ]
  %is.left = icmp slt i64 %i, %length
  br i1 %is.left, label %library, label %constant
library:
  %i.next = add i64 %i, 1
  %function = call ptr @PyList_GetItem(ptr %functions, i64 %i)
  %handle = call ptr @current_handle(ptr %state, ptr %function)
  %raised = icmp eq ptr %handle, null
  br i1 %raised, label %failed, label %ask
ask:
  %answer = call i32 @is_captured(ptr %state, ptr %handle, i1 true)
  switch i32 %answer, label %drop [ i32 1, label %found ]
drop:
  call void @Py_DecRef(ptr %handle)
  switch i32 %answer, label %failed [ i32 0, label %next ]
found:
  ret ptr %handle
constant:
  %known = phi ptr [ %own, %entry ], [ inttoptr (i64 $zero to ptr), %next ]
  %result = call ptr @Py_NewRef(ptr %known)
  ret ptr %result
failed:
  ret ptr null
}
