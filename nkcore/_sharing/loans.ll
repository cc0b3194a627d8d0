; exchange(address, expected, replacement): compare-and-swap, for memory that other processes write
; too. It is on the way of every hand-off, where a call through ctypes would show.

declare i64 @PyLong_AsUnsignedLongLongMask(ptr)
declare ptr @PyBool_FromLong(i64)
declare ptr @PyErr_Occurred()

define ptr @nk_exchange(ptr %self, ptr %arguments, i64 %count) {
  %given = load [3 x ptr], ptr %arguments
  %address.object = extractvalue [3 x ptr] %given, 0
  %expected.object = extractvalue [3 x ptr] %given, 1
  %replacement.object = extractvalue [3 x ptr] %given, 2
  %address = call i64 @PyLong_AsUnsignedLongLongMask(ptr %address.object)
  %expected = call i64 @PyLong_AsUnsignedLongLongMask(ptr %expected.object)
  %replacement = call i64 @PyLong_AsUnsignedLongLongMask(ptr %replacement.object)
  %error = call ptr @PyErr_Occurred()
  %are.words = icmp eq ptr %error, null
  br i1 %are.words, label %swap, label %failed
swap:
  %word = inttoptr i64 %address to ptr
  %outcome = cmpxchg ptr %word, i64 %expected, i64 %replacement seq_cst seq_cst
  %swapped = extractvalue { i64, i1 } %outcome, 1
  %wide = zext i1 %swapped to i64
  %result = call ptr @PyBool_FromLong(i64 %wide)
  ret ptr %result
failed:
  ret ptr null
}
