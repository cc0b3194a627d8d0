; What CPython's headers have as macros. A call into Python for each would be a tenth of a launch.

define internal ptr @slot(ptr %object, i64 %offset) alwaysinline {
  %at = getelementptr i8, ptr %object, i64 %offset
  %value = load ptr, ptr %at
  ret ptr %value
}

define internal i64 @word(ptr %object, i64 %offset) alwaysinline {
  %value = call ptr @slot(ptr %object, i64 %offset)
  %word = ptrtoint ptr %value to i64
  ret i64 %word
}

; It takes over the reference, and does not drop the one that was there.
define internal void @set(ptr %object, i64 %offset, ptr %value) alwaysinline {
  %at = getelementptr i8, ptr %object, i64 %offset
  store ptr %value, ptr %at
  ret void
}

define internal i1 @is(ptr %object, i64 %id) alwaysinline {
  %address = ptrtoint ptr %object to i64
  %is = icmp eq i64 %address, %id
  ret i1 %is
}

define internal i1 @is_a(ptr %object, i64 %id) alwaysinline {
  %type = call ptr @slot(ptr %object, i64 $ob_type)
  %is = call i1 @is(ptr %type, i64 %id)
  ret i1 %is
}

; Of a tuple, a list, a dict or bytes.
define internal i64 @length(ptr %object) alwaysinline {
  %length = call i64 @word(ptr %object, i64 $ob_size)
  ret i64 %length
}

define internal ptr @items(ptr %tuple) alwaysinline {
  %at = getelementptr i8, ptr %tuple, i64 $ob_item
  ret ptr %at
}

define internal ptr @item(ptr %tuple, i64 %index) alwaysinline {
  %items = call ptr @items(ptr %tuple)
  %at = getelementptr ptr, ptr %items, i64 %index
  %item = load ptr, ptr %at
  ret ptr %item
}

define internal void @set_item(ptr %tuple, i64 %index, ptr %value) alwaysinline {
  %items = call ptr @items(ptr %tuple)
  %at = getelementptr ptr, ptr %items, i64 %index
  store ptr %value, ptr %at
  ret void
}

define internal ptr @contents(ptr %bytes) alwaysinline {
  %at = getelementptr i8, ptr %bytes, i64 $ob_sval
  ret ptr %at
}
