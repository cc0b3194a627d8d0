; An array as a kernel takes it: (parameters, (low, high), size). See packing.py.

; ndim, item size, alignment less one, order; for tensors, the `TensorFields`
%Kind = type { i64, i64, i64, i64, i64, ptr, i64, i64, i64, i64, i64, i64 }
; Numba's ABI: two null pointers, size, item size, address; the shape, then the strides
%Parameters = type { i64, i64, i64, i64, i64, [0 x i64] }
; data; device type and id; ndim; dtype's code, bits and lanes; shape; strides; byte offset
%Tensor = type { i64, i32, i32, i32, i32, ptr, ptr, i64 }

@PyExc_ValueError = external global ptr

declare ptr @PyBytes_FromStringAndSize(ptr, i64)
declare ptr @PyTuple_New(i64)
declare i64 @PyLong_AsLongLong(ptr)
declare ptr @PyLong_FromLongLong(i64)
declare i32 @PyType_IsSubtype(ptr, ptr)
declare ptr @PyErr_Occurred()
declare void @PyErr_SetNone(ptr)
declare void @Py_DecRef(ptr)

define internal ptr @refuse() {
  %error = load ptr, ptr @PyExc_ValueError
  call void @PyErr_SetNone(ptr %error)
  ret ptr null
}

; A tuple of `count` items, the first three filled, if the array fits and lies below `limit`.
define internal ptr @pack(
  ptr %kind.at, i64 %address, ptr %shape, ptr %strides, i64 %unit, i64 %limit, i64 %count
) {
entry:
  %kind = load %Kind, ptr %kind.at, align 8
  %ndim = extractvalue %Kind %kind, 0
  %itemsize = extractvalue %Kind %kind, 1
  %end = add i64 %address, %itemsize
  br label %next
next:
  %axis = phi i64 [ 0, %entry ], [ %axis.next, %step ]
  %size = phi i64 [ 1, %entry ], [ %size.next, %step ]
  %inner = phi i64 [ %itemsize, %entry ], [ %inner.next, %step ]
  %low = phi i64 [ %address, %entry ], [ %low.next, %step ]
  %high = phi i64 [ %end, %entry ], [ %high.next, %step ]
  %bits = phi i64 [ %address, %entry ], [ %bits.next, %step ]
  %is.c = phi i1 [ true, %entry ], [ %is.c.next, %step ]
  %is.f = phi i1 [ true, %entry ], [ %is.f.next, %step ]
  %is.left = icmp ult i64 %axis, %ndim
  br i1 %is.left, label %step, label %judge
step:
  %axis.next = add i64 %axis, 1
  %extent = call i64 @scaled(ptr %shape, i64 %axis, i64 1)
  %stride = call i64 @scaled(ptr %strides, i64 %axis, i64 %unit)
  %outer = mul i64 %size, %itemsize
  %is.f.next = call i1 @stays_dense(i1 %is.f, i64 %extent, i64 %stride, i64 %outer)
  %size.next = mul i64 %size, %extent
  %last = sub i64 %ndim, %axis.next
  %last.extent = call i64 @scaled(ptr %shape, i64 %last, i64 1)
  %last.stride = call i64 @scaled(ptr %strides, i64 %last, i64 %unit)
  %is.c.next = call i1 @stays_dense(i1 %is.c, i64 %last.extent, i64 %last.stride, i64 %inner)
  %inner.next = mul i64 %inner, %last.extent
  %steps = sub i64 %extent, 1
  %reach = mul i64 %steps, %stride
  %falls = icmp slt i64 %reach, 0
  %down = select i1 %falls, i64 %reach, i64 0
  %up = sub i64 %reach, %down
  %low.next = add i64 %low, %down
  %high.next = add i64 %high, %up
  %is.stepped = icmp ne i64 %steps, 0
  %stepped = select i1 %is.stepped, i64 %stride, i64 0
  %bits.next = or i64 %bits, %stepped
  br label %next
judge:
  %unless.c = select i1 %is.f, i64 70, i64 65  ; "F", "A"
  %order = select i1 %is.c, i64 67, i64 %unless.c  ; "C"
  %mask = extractvalue %Kind %kind, 2
  %wanted = extractvalue %Kind %kind, 3
  %misalignment = and i64 %bits, %mask
  %other.order = xor i64 %order, %wanted
  %faults = or i64 %misalignment, %other.order
  %is.sound = icmp eq i64 %faults, 0
  %has.elements = icmp ne i64 %size, 0
  %is.inside = icmp ule i64 %high, %limit
  %has.memory = and i1 %has.elements, %is.inside
  %fits = and i1 %is.sound, %has.memory
  br i1 %fits, label %allocate, label %refused
allocate:
  %axes.bytes = mul i64 %ndim, 16
  %length = add i64 %axes.bytes, 40
  %bytes = call ptr @PyBytes_FromStringAndSize(ptr null, i64 %length)
  %span = call ptr @PyTuple_New(i64 2)
  %whole = call ptr @PyTuple_New(i64 %count)
  %low.object = call ptr @PyLong_FromLongLong(i64 %low)
  %high.object = call ptr @PyLong_FromLongLong(i64 %high)
  %size.object = call ptr @PyLong_FromLongLong(i64 %size)
  %error = call ptr @PyErr_Occurred()
  %are.made = icmp eq ptr %error, null
  br i1 %are.made, label %head, label %failed
head:
  %parameters = call ptr @contents(ptr %bytes)
  %head.2 = insertvalue %Parameters zeroinitializer, i64 %size, 2
  %head.3 = insertvalue %Parameters %head.2, i64 %itemsize, 3
  %head.4 = insertvalue %Parameters %head.3, i64 %address, 4
  store %Parameters %head.4, ptr %parameters, align 8
  br label %axes
axes:
  %i = phi i64 [ 0, %head ], [ %i.next, %copy ]
  %is.copied = icmp eq i64 %i, %ndim
  br i1 %is.copied, label %pair, label %copy
copy:
  %i.next = add i64 %i, 1
  %n = call i64 @scaled(ptr %shape, i64 %i, i64 1)
  %s = call i64 @scaled(ptr %strides, i64 %i, i64 %unit)
  %n.at = getelementptr %Parameters, ptr %parameters, i32 0, i32 5, i64 %i
  %s.at = getelementptr i64, ptr %n.at, i64 %ndim
  store i64 %n, ptr %n.at
  store i64 %s, ptr %s.at
  br label %axes
pair:
  call void @set_item(ptr %span, i64 0, ptr %low.object)
  call void @set_item(ptr %span, i64 1, ptr %high.object)
  call void @set_item(ptr %whole, i64 0, ptr %bytes)
  call void @set_item(ptr %whole, i64 1, ptr %span)
  call void @set_item(ptr %whole, i64 2, ptr %size.object)
  ret ptr %whole
failed:
  call void @Py_DecRef(ptr %bytes)
  call void @Py_DecRef(ptr %span)
  call void @Py_DecRef(ptr %whole)
  call void @Py_DecRef(ptr %low.object)
  call void @Py_DecRef(ptr %high.object)
  call void @Py_DecRef(ptr %size.object)
  br label %refused
refused:
  %none = call ptr @refuse()
  ret ptr %none
}

define internal i64 @scaled(ptr %numbers, i64 %index, i64 %unit) {
  %at = getelementptr i64, ptr %numbers, i64 %index
  %number = load i64, ptr %at
  %scaled = mul i64 %number, %unit
  ret i64 %scaled
}

define internal i1 @stays_dense(i1 %was, i64 %extent, i64 %stride, i64 %expected) {
  %is.single = icmp eq i64 %extent, 1
  %is.next = icmp eq i64 %stride, %expected
  %has.no.gap = or i1 %is.single, %is.next
  %is = and i1 %was, %has.no.gap
  ret i1 %is
}

; Whether it is a tuple of that length. A number that is too large leaves an exception.
define internal i1 @read(ptr %tuple, ptr %numbers, i64 %count) {
entry:
  %is.tuple = call i1 @is_a(ptr %tuple, i64 $tuple)
  br i1 %is.tuple, label %measure, label %other
other:
  ret i1 false
measure:
  %length = call i64 @length(ptr %tuple)
  %fits = icmp eq i64 %length, %count
  br i1 %fits, label %next, label %done
next:
  %i = phi i64 [ 0, %measure ], [ %i.next, %one ]
  %is.read = icmp eq i64 %i, %count
  br i1 %is.read, label %done, label %one
one:
  %object = call ptr @item(ptr %tuple, i64 %i)
  %number = call i64 @PyLong_AsLongLong(ptr %object)
  %at = getelementptr i64, ptr %numbers, i64 %i
  store i64 %number, ptr %at
  %i.next = add i64 %i, 1
  br label %next
done:
  ret i1 %fits
}

; pack(address, shape, strides)
define ptr @nk_pack_array(ptr %self, ptr %arguments, i64 %count) {
  %shape = alloca [64 x i64]
  %strides = alloca [64 x i64]
  %kind = call ptr @contents(ptr %self)
  %ndim = load i64, ptr %kind, align 8
  %given = load [3 x ptr], ptr %arguments
  %address.object = extractvalue [3 x ptr] %given, 0
  %shape.object = extractvalue [3 x ptr] %given, 1
  %strides.object = extractvalue [3 x ptr] %given, 2
  %address = call i64 @PyLong_AsLongLong(ptr %address.object)
  %has.shape = call i1 @read(ptr %shape.object, ptr %shape, i64 %ndim)
  %has.strides = call i1 @read(ptr %strides.object, ptr %strides, i64 %ndim)
  %fits = and i1 %has.shape, %has.strides
  br i1 %fits, label %pack, label %refused
pack:
  %packed = call ptr @pack(ptr %kind, i64 %address, ptr %shape, ptr %strides, i64 1, i64 -1, i64 3)
  ret ptr %packed
refused:
  %none = call ptr @refuse()
  ret ptr %none
}

; pack(tensor) gives the address of its storage too.
define ptr @nk_pack_tensor(ptr %self, ptr %object) {
  %tensor.at = alloca %Tensor
  %kind.at = call ptr @contents(ptr %self)
  %kind = load %Kind, ptr %kind.at, align 8
  %describe = extractvalue %Kind %kind, 5
  %status = call i32 %describe(ptr %object, ptr %tensor.at)
  %described = icmp eq i32 %status, 0
  br i1 %described, label %compare, label %failed
compare:
  %tensor = load %Tensor, ptr %tensor.at
  %device.type = extractvalue %Tensor %tensor, 1
  %device.id = extractvalue %Tensor %tensor, 2
  %device.high = shl i32 %device.type, 16
  %device.32 = xor i32 %device.high, %device.id
  %device = zext i32 %device.32 to i64
  %dtype.32 = extractvalue %Tensor %tensor, 4
  %dtype = zext i32 %dtype.32 to i64
  %found.high = shl i64 %device, 32
  %found = or i64 %found.high, %dtype
  %wanted = extractvalue %Kind %kind, 4
  %is.same = icmp eq i64 %found, %wanted
  %ndim.32 = extractvalue %Tensor %tensor, 3
  %ndim = zext i32 %ndim.32 to i64
  %wanted.ndim = extractvalue %Kind %kind, 0
  %has.axes = icmp eq i64 %ndim, %wanted.ndim
  %impl.at = extractvalue %Kind %kind, 6
  %keys.at = extractvalue %Kind %kind, 7
  %lazy.keys = extractvalue %Kind %kind, 11
  %impl = call ptr @slot(ptr %object, i64 %impl.at)
  %keys = call i64 @word(ptr %impl, i64 %keys.at)
  %lazy = and i64 %keys, %lazy.keys
  %is.resolved = icmp eq i64 %lazy, 0
  %storage.at = extractvalue %Kind %kind, 8
  %storage.impl = call ptr @slot(ptr %impl, i64 %storage.at)
  %has.storage = icmp ne ptr %storage.impl, null
  %has.values = and i1 %has.storage, %is.resolved
  %is.like = and i1 %is.same, %has.axes
  %fits = and i1 %is.like, %has.values
  br i1 %fits, label %storage, label %refused
storage:
  %start.at = extractvalue %Kind %kind, 9
  %nbytes.at = extractvalue %Kind %kind, 10
  %start = call i64 @word(ptr %storage.impl, i64 %start.at)
  %nbytes = call i64 @word(ptr %storage.impl, i64 %nbytes.at)
  switch i64 %start, label %pack [ i64 0, label %refused ]
pack:
  %end = add i64 %start, %nbytes
  %data = extractvalue %Tensor %tensor, 0
  %offset = extractvalue %Tensor %tensor, 7
  %address = add i64 %data, %offset
  %shape = extractvalue %Tensor %tensor, 5
  %strides = extractvalue %Tensor %tensor, 6
  %itemsize = extractvalue %Kind %kind, 1
  %packed = call ptr @pack(
    ptr %kind.at, i64 %address, ptr %shape, ptr %strides, i64 %itemsize, i64 %end, i64 4
  )
  %is.packed = icmp ne ptr %packed, null
  br i1 %is.packed, label %finish, label %failed
finish:
  %start.object = call ptr @PyLong_FromLongLong(i64 %start)
  call void @set_item(ptr %packed, i64 3, ptr %start.object)
  %is.made = icmp ne ptr %start.object, null
  br i1 %is.made, label %done, label %discard
done:
  ret ptr %packed
discard:
  call void @Py_DecRef(ptr %packed)
  ret ptr null
refused:
  %none = call ptr @refuse()
  ret ptr %none
failed:  ; The exception is set.
  ret ptr null
}

; shape(tensor) gives its extents as bytes. The state is `describe`, and the class of tensors.
define ptr @nk_tensor_shape(ptr %self, ptr %object) {
  %tensor.at = alloca %Tensor
  %state = call ptr @contents(ptr %self)
  %describe = call ptr @slot(ptr %state, i64 0)
  %class = call ptr @slot(ptr %state, i64 8)
  %type = call ptr @slot(ptr %object, i64 $ob_type)
  %is.tensor = call i32 @PyType_IsSubtype(ptr %type, ptr %class)
  switch i32 %is.tensor, label %ask [ i32 0, label %refused ]
ask:
  %status = call i32 %describe(ptr %object, ptr %tensor.at)
  switch i32 %status, label %failed [ i32 0, label %copy ]
copy:
  %tensor = load %Tensor, ptr %tensor.at
  %ndim.32 = extractvalue %Tensor %tensor, 3
  %ndim = zext i32 %ndim.32 to i64
  %length = mul i64 %ndim, 8
  %shape = extractvalue %Tensor %tensor, 5
  %bytes = call ptr @PyBytes_FromStringAndSize(ptr %shape, i64 %length)
  ret ptr %bytes
refused:
  %none = call ptr @refuse()
  ret ptr %none
failed:
  ret ptr null
}
