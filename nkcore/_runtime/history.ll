; scan(logs, span, write, asker, needs) raises each timeline's position in `needs` to its latest one
; that conflicts with the access. It gives the number of long logs that it went through.
; `logs` are a history's, by timeline. Python would take ten times as long for each entry.

declare i32 @PyDict_Next(ptr, ptr, ptr, ptr)
declare ptr @PyDict_GetItem(ptr, ptr)
declare i32 @PyDict_SetItem(ptr, ptr, ptr)
declare i32 @PyObject_RichCompareBool(ptr, ptr, i32)
declare ptr @PyLong_FromLongLong(i64)

; Of two ints, which cannot fail.
define internal i1 @is_less(ptr %a, ptr %b) {
  %answer = call i32 @PyObject_RichCompareBool(ptr %a, ptr %b, i32 0)  ; Py_LT
  %is = icmp eq i32 %answer, 1
  ret i1 %is
}

; The latest of `known` and the positions in the log whose spans overlap this one.
define internal ptr @latest(ptr %log, ptr %span, ptr %known) {
entry:
  %cursor = alloca i64
  %key.at = alloca ptr
  %value.at = alloca ptr
  store i64 0, ptr %cursor
  %low = call ptr @item(ptr %span, i64 0)
  %high = call ptr @item(ptr %span, i64 1)
  br label %next
next:
  %best = phi ptr [ %known, %entry ], [ %best, %start ], [ %best, %end ], [ %later, %overlaps ]
  %more = call i32 @PyDict_Next(ptr %log, ptr %cursor, ptr %key.at, ptr %value.at)
  switch i32 %more, label %start [ i32 0, label %done ]
start:
  %theirs = load ptr, ptr %key.at
  %their.low = call ptr @item(ptr %theirs, i64 0)
  %starts.before = call i1 @is_less(ptr %their.low, ptr %high)
  br i1 %starts.before, label %end, label %next
end:
  %their.high = call ptr @item(ptr %theirs, i64 1)
  %ends.after = call i1 @is_less(ptr %low, ptr %their.high)
  br i1 %ends.after, label %overlaps, label %next
overlaps:
  %position = load ptr, ptr %value.at
  %is.later = call i1 @is_less(ptr %best, ptr %position)
  %later = select i1 %is.later, ptr %position, ptr %best
  br label %next
done:
  ret ptr %best
}

define internal i64 @count_long(ptr %log, i64 %so.far) {
  %length = call i64 @length(ptr %log)
  %is.long = icmp sgt i64 %length, $few
  %one = zext i1 %is.long to i64
  %count = add i64 %so.far, %one
  ret i64 %count
}

define ptr @nk_scan(ptr %self, ptr %arguments, i64 %count) {
entry:
  %cursor = alloca i64
  %timeline.at = alloca ptr
  %logs.at = alloca ptr
  store i64 0, ptr %cursor
  %given = load [5 x ptr], ptr %arguments
  %all = extractvalue [5 x ptr] %given, 0
  %span = extractvalue [5 x ptr] %given, 1
  %write = extractvalue [5 x ptr] %given, 2
  %asker = extractvalue [5 x ptr] %given, 3
  %needs = extractvalue [5 x ptr] %given, 4
  %is.write = call i1 @is(ptr %write, i64 $True)
  br label %next
next:
  %long = phi i64 [ 0, %entry ], [ %long, %one ], [ %long.next, %judge ], [ %long.next, %store ]
  %more = call i32 @PyDict_Next(ptr %all, ptr %cursor, ptr %timeline.at, ptr %logs.at)
  switch i32 %more, label %one [ i32 0, label %done ]
one:
  %timeline = load ptr, ptr %timeline.at
  %is.asker = icmp eq ptr %timeline, %asker
  br i1 %is.asker, label %next, label %writes
writes:
  %found = call ptr @PyDict_GetItem(ptr %needs, ptr %timeline)
  %is.new = icmp eq ptr %found, null
  %known = select i1 %is.new, ptr inttoptr (i64 $zero to ptr), ptr %found
  %logs = load ptr, ptr %logs.at
  %written = call ptr @item(ptr %logs, i64 1)
  %after.writes = call ptr @latest(ptr %written, ptr %span, ptr %known)
  %long.writes = call i64 @count_long(ptr %written, i64 %long)
  br i1 %is.write, label %reads, label %judge
reads:
  %read = call ptr @item(ptr %logs, i64 0)
  %after.reads = call ptr @latest(ptr %read, ptr %span, ptr %after.writes)
  %long.reads = call i64 @count_long(ptr %read, i64 %long.writes)
  br label %judge
judge:
  %need = phi ptr [ %after.writes, %writes ], [ %after.reads, %reads ]
  %long.next = phi i64 [ %long.writes, %writes ], [ %long.reads, %reads ]
  %is.same = icmp eq ptr %need, %known
  br i1 %is.same, label %next, label %store
store:
  %error = call i32 @PyDict_SetItem(ptr %needs, ptr %timeline, ptr %need)
  switch i32 %error, label %failed [ i32 0, label %next ]
done:
  %result = call ptr @PyLong_FromLongLong(i64 %long)
  ret ptr %result
failed:
  ret ptr null
}
