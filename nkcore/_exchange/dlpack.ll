; DLPack deleters. They run on any thread, with or without the GIL, and after Python has shut down,
; so all they do is push the tensor's manager_ctx, a one-pointer node, onto a list for Python.

@released = internal global ptr null
@legacy.name = private constant [9 x i8] c"dltensor\00"
@versioned.name = private constant [19 x i8] c"dltensor_versioned\00"

declare i32 @PyCapsule_IsValid(ptr, ptr)
declare ptr @PyCapsule_GetPointer(ptr, ptr)

define internal void @release(ptr %tensor, i64 %context.offset) {
entry:
  %context.at = getelementptr i8, ptr %tensor, i64 %context.offset
  %node = load ptr, ptr %context.at
  br label %push
push:
  %head = load atomic ptr, ptr @released monotonic, align 8
  store ptr %head, ptr %node
  %swap = cmpxchg ptr @released, ptr %head, ptr %node release monotonic
  %pushed = extractvalue { ptr, i1 } %swap, 1
  br i1 %pushed, label %done, label %push
done:
  ret void
}

define void @nk_delete_legacy(ptr %tensor) {
  call void @release(ptr %tensor, i64 $LEGACY_CONTEXT)
  ret void
}

define void @nk_delete_versioned(ptr %tensor) {
  call void @release(ptr %tensor, i64 $VERSIONED_CONTEXT)
  ret void
}

define ptr @nk_take_released() {
  %head = atomicrmw xchg ptr @released, ptr null acquire
  ret ptr %head
}

; A consumer renames the capsule, and then calls the deleter itself.
define internal void @release_unused(ptr %capsule, ptr %name, i64 %context.offset) {
  %valid = call i32 @PyCapsule_IsValid(ptr %capsule, ptr %name)
  %unused = icmp ne i32 %valid, 0
  br i1 %unused, label %release, label %done
release:
  %tensor = call ptr @PyCapsule_GetPointer(ptr %capsule, ptr %name)
  call void @release(ptr %tensor, i64 %context.offset)
  br label %done
done:
  ret void
}

define void @nk_destroy_capsule(ptr %capsule) {
  call void @release_unused(ptr %capsule, ptr @legacy.name, i64 $LEGACY_CONTEXT)
  call void @release_unused(ptr %capsule, ptr @versioned.name, i64 $VERSIONED_CONTEXT)
  ret void
}
