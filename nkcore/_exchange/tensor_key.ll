; key(tensor) -> bytes that are equal for tensors of equal device, dtype, shape and strides.
; The state is the address of PyTorch's `dltensor_from_py_object_no_sync`.

; data; device type and id, ndim and dtype; shape; strides; byte offset
%Tensor = type { ptr, [4 x i32], ptr, ptr, i64 }

declare ptr @PyBytes_AsString(ptr)
declare ptr @PyBytes_FromStringAndSize(ptr, i64)
declare ptr @memcpy(ptr, ptr, i64)

define ptr @nk_tensor_key(ptr %self, ptr %object) {
  %tensor = alloca %Tensor
  %state = call ptr @PyBytes_AsString(ptr %self)
  %describe = load ptr, ptr %state, align 8
  %status = call i32 %describe(ptr %object, ptr %tensor)
  %described = icmp eq i32 %status, 0
  br i1 %described, label %allocate, label %failed
allocate:
  %head = getelementptr %Tensor, ptr %tensor, i32 0, i32 1
  %ndim.at = getelementptr %Tensor, ptr %tensor, i32 0, i32 1, i32 2
  %ndim = load i32, ptr %ndim.at
  %axes = zext i32 %ndim to i64
  %each = mul i64 %axes, 8
  %both = mul i64 %axes, 16
  %length = add i64 %both, 16
  %key = call ptr @PyBytes_FromStringAndSize(ptr null, i64 %length)
  %made = icmp ne ptr %key, null
  br i1 %made, label %fill, label %failed
fill:
  %shape.at = getelementptr %Tensor, ptr %tensor, i32 0, i32 2
  %strides.at = getelementptr %Tensor, ptr %tensor, i32 0, i32 3
  %shape = load ptr, ptr %shape.at
  %strides = load ptr, ptr %strides.at
  %bytes = call ptr @PyBytes_AsString(ptr %key)
  %shape.to = getelementptr i8, ptr %bytes, i64 16
  %strides.to = getelementptr i8, ptr %shape.to, i64 %each
  call ptr @memcpy(ptr %bytes, ptr %head, i64 16)
  call ptr @memcpy(ptr %shape.to, ptr %shape, i64 %each)
  call ptr @memcpy(ptr %strides.to, ptr %strides, i64 %each)
  ret ptr %key
failed:  ; The exception is set.
  ret ptr null
}
