; read(tensor) -> (its device and dtype as one number, its address, *shape, *strides in bytes).
; The state is the address of PyTorch's `dltensor_from_py_object_no_sync`.

; data; device type and id; ndim; dtype's code, bits and lanes; shape; strides; byte offset
%Tensor = type { i64, i32, i32, i32, i32, ptr, ptr, i64 }

declare ptr @PyBytes_AsString(ptr)
declare ptr @PyTuple_New(i64)
declare i32 @PyTuple_SetItem(ptr, i64, ptr)
declare ptr @PyLong_FromLongLong(i64)
declare ptr @PyErr_Occurred()
declare void @Py_DecRef(ptr)

define internal void @put(ptr %tuple, i64 %index, i64 %value) {
  %number = call ptr @PyLong_FromLongLong(i64 %value)
  call i32 @PyTuple_SetItem(ptr %tuple, i64 %index, ptr %number)
  ret void
}

define ptr @nk_read_tensor(ptr %self, ptr %object) {
  %tensor.at = alloca %Tensor
  %state = call ptr @PyBytes_AsString(ptr %self)
  %describe = load ptr, ptr %state, align 8
  %status = call i32 %describe(ptr %object, ptr %tensor.at)
  %described = icmp eq i32 %status, 0
  br i1 %described, label %allocate, label %failed
allocate:
  %tensor = load %Tensor, ptr %tensor.at
  %ndim.32 = extractvalue %Tensor %tensor, 3
  %ndim = zext i32 %ndim.32 to i64
  %strides.from = add i64 %ndim, 2
  %length = add i64 %strides.from, %ndim
  %tuple = call ptr @PyTuple_New(i64 %length)
  %made = icmp ne ptr %tuple, null
  br i1 %made, label %head, label %failed
head:
  %device.type = extractvalue %Tensor %tensor, 1
  %device.id = extractvalue %Tensor %tensor, 2
  %device.high = shl i32 %device.type, 16
  %device.32 = xor i32 %device.high, %device.id
  %device = zext i32 %device.32 to i64
  %dtype.32 = extractvalue %Tensor %tensor, 4
  %dtype = zext i32 %dtype.32 to i64
  %kind.high = shl i64 %device, 32
  %kind = or i64 %kind.high, %dtype
  call void @put(ptr %tuple, i64 0, i64 %kind)
  %data = extractvalue %Tensor %tensor, 0
  %offset = extractvalue %Tensor %tensor, 7
  %address = add i64 %data, %offset
  call void @put(ptr %tuple, i64 1, i64 %address)
  %bytes.high = lshr i64 %dtype, 11
  %itemsize = and i64 %bytes.high, 31
  %shape = extractvalue %Tensor %tensor, 5
  %strides = extractvalue %Tensor %tensor, 6
  br label %next
next:
  %axis = phi i64 [0, %head], [%following, %fill]
  %is.left = icmp ult i64 %axis, %ndim
  br i1 %is.left, label %fill, label %check
fill:
  %extent.at = getelementptr i64, ptr %shape, i64 %axis
  %extent = load i64, ptr %extent.at
  %extent.index = add i64 %axis, 2
  call void @put(ptr %tuple, i64 %extent.index, i64 %extent)
  %step.at = getelementptr i64, ptr %strides, i64 %axis
  %step = load i64, ptr %step.at
  %stride = mul i64 %step, %itemsize
  %stride.index = add i64 %axis, %strides.from
  call void @put(ptr %tuple, i64 %stride.index, i64 %stride)
  %following = add i64 %axis, 1
  br label %next
check:
  %error = call ptr @PyErr_Occurred()
  %is.whole = icmp eq ptr %error, null
  br i1 %is.whole, label %done, label %discard
done:
  ret ptr %tuple
discard:
  call void @Py_DecRef(ptr %tuple)
  br label %failed
failed:  ; The exception is set.
  ret ptr null
}
