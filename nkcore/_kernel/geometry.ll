; configure(kernel, (grid, block, stream, sharedmem)) gives a `Launch`, or None unless the sizes are
; plain ints in range and the stream is None or ours. geometry.py then decides. In Python, sizes
; that change or have several axes would cost as much as the rest of a launch.
;
; A name after a dollar sign is an object's address, or where an object keeps that slot.

@grid.limits = internal constant [3 x i64] [i64 2147483647, i64 65535, i64 65535]
@block.limits = internal constant [3 x i64] [i64 1024, i64 1024, i64 64]

declare i64 @PyLong_AsLongLongAndOverflow(ptr, ptr)
declare ptr @PyLong_FromLongLong(i64)
declare ptr @PyBool_FromLong(i64)
declare ptr @PyBytes_FromStringAndSize(ptr, i64)
declare ptr @PyType_GenericAlloc(ptr, i64)
declare ptr @PyErr_Occurred()
declare ptr @Py_NewRef(ptr)
declare void @Py_DecRef(ptr)

; The int's value, or -1 for anything else.
define internal i64 @number(ptr %object) {
  %overflow = alloca i32
  %is.int = call i1 @is_a(ptr %object, i64 $int)
  br i1 %is.int, label %read, label %other
read:
  %number = call i64 @PyLong_AsLongLongAndOverflow(ptr %object, ptr %overflow)
  ret i64 %number
other:
  ret i64 -1
}

; Stores the sizes that are given. Their product, or 0 if they will not do.
define internal i64 @read_sizes(ptr %given, ptr %limits, ptr %sizes) {
entry:
  %is.tuple = call i1 @is_a(ptr %given, i64 $tuple)
  br i1 %is.tuple, label %count, label %axis
count:
  %length = call i64 @length(ptr %given)
  %last = sub i64 %length, 1
  %fits = icmp ult i64 %last, 3
  br i1 %fits, label %item, label %refused
item:
  %j = phi i64 [ %last, %count ], [ %i.next, %store ]
  %before = phi i64 [ 1, %count ], [ %product, %store ]
  %part = call ptr @item(ptr %given, i64 %j)
  br label %axis
axis:
  %i = phi i64 [ 0, %entry ], [ %j, %item ]
  %so.far = phi i64 [ 1, %entry ], [ %before, %item ]
  %object = phi ptr [ %given, %entry ], [ %part, %item ]
  %size = call i64 @number(ptr %object)
  %limit.at = getelementptr i64, ptr %limits, i64 %i
  %limit = load i64, ptr %limit.at
  %highest.index = sub i64 %size, 1
  %is.allowed = icmp ult i64 %highest.index, %limit
  br i1 %is.allowed, label %store, label %refused
store:
  %size.at = getelementptr i32, ptr %sizes, i64 %i
  %size.32 = trunc i64 %size to i32
  store i32 %size.32, ptr %size.at
  %product = mul i64 %so.far, %size
  %i.next = sub i64 %i, 1
  switch i64 %i, label %item [ i64 0, label %done ]
done:
  ret i64 %product
refused:
  ret i64 0
}

define internal ptr @item_or(ptr %tuple, i64 %length, i64 %index, i64 %default) {
  %is.given = icmp ult i64 %index, %length
  br i1 %is.given, label %given, label %absent
given:
  %item = call ptr @item(ptr %tuple, i64 %index)
  ret ptr %item
absent:
  %object = inttoptr i64 %default to ptr
  ret ptr %object
}

define internal void @share(ptr %object, i64 %slot, ptr %value) {
  %another = call ptr @Py_NewRef(ptr %value)
  call void @set(ptr %object, i64 %slot, ptr %another)
  ret void
}

define ptr @nk_configure(ptr %self, ptr %arguments, i64 %count) {
  %geometry = alloca [8 x i32]  ; as GEOMETRY in _backends/__init__.py
  store [8 x i32] [i32 1, i32 1, i32 1, i32 1, i32 1, i32 1, i32 0, i32 0], ptr %geometry
  %given = load [2 x ptr], ptr %arguments
  %kernel = extractvalue [2 x ptr] %given, 0
  %config = extractvalue [2 x ptr] %given, 1
  %is.tuple = call i1 @is_a(ptr %config, i64 $tuple)
  br i1 %is.tuple, label %measure, label %refused
measure:
  %length = call i64 @length(ptr %config)
  %optional = sub i64 %length, 2
  %fits = icmp ule i64 %optional, 2
  br i1 %fits, label %read, label %refused
read:
  %grid = call ptr @item(ptr %config, i64 0)
  %block = call ptr @item(ptr %config, i64 1)
  %stream = call ptr @item_or(ptr %config, i64 %length, i64 2, i64 $None)
  %sharedmem = call ptr @item_or(ptr %config, i64 %length, i64 3, i64 $zero)
  %block.at = getelementptr i32, ptr %geometry, i64 3
  %blocks = call i64 @read_sizes(ptr %grid, ptr @grid.limits, ptr %geometry)
  %threads = call i64 @read_sizes(ptr %block, ptr @block.limits, ptr %block.at)
  %shared = call i64 @number(ptr %sharedmem)
  %last.thread = sub i64 %threads, 1
  %grid.fits = icmp ne i64 %blocks, 0
  %block.fits = icmp ult i64 %last.thread, 1024
  %shared.fits = icmp ule i64 %shared, 2147483647
  %has.no.stream = call i1 @is(ptr %stream, i64 $None)
  %has.ours = call i1 @is_a(ptr %stream, i64 $Stream)
  %stream.fits = or i1 %has.no.stream, %has.ours
  %sizes.fit = and i1 %grid.fits, %block.fits
  %others.fit = and i1 %shared.fits, %stream.fits
  %all.fit = and i1 %sizes.fit, %others.fit
  br i1 %all.fit, label %allocate, label %refused
allocate:
  %launch = call ptr @PyType_GenericAlloc(ptr inttoptr (i64 $Launch to ptr), i64 0)
  %is.made = icmp ne ptr %launch, null
  br i1 %is.made, label %fill, label %failed
fill:
  %shared.at = getelementptr i32, ptr %geometry, i64 6
  %shared.32 = trunc i64 %shared to i32
  store i32 %shared.32, ptr %shared.at
  %bytes = call ptr @PyBytes_FromStringAndSize(ptr %geometry, i64 32)
  %threads.object = call ptr @PyLong_FromLongLong(i64 %threads)
  %follows = zext i1 %has.no.stream to i64
  %follows.object = call ptr @PyBool_FromLong(i64 %follows)
  call void @set(ptr %launch, i64 $Launch._geometry, ptr %bytes)
  call void @set(ptr %launch, i64 $Launch._threads, ptr %threads.object)
  call void @set(ptr %launch, i64 $Launch._follows_library, ptr %follows.object)
  call void @share(ptr %launch, i64 $Launch._kernel, ptr %kernel)
  call void @share(ptr %launch, i64 $Launch._stream, ptr %stream)
  call void @share(ptr %launch, i64 $Launch._shared, ptr %sharedmem)
  %error = call ptr @PyErr_Occurred()
  %is.whole = icmp eq ptr %error, null
  br i1 %is.whole, label %done, label %failed
done:
  ret ptr %launch
failed:
  call void @Py_DecRef(ptr %launch)
  ret ptr null
refused:
  %none = call ptr @Py_NewRef(ptr inttoptr (i64 $None to ptr))
  ret ptr %none
}
