; Python has no atomic operations on shared memory.

define i32 @nk_exchange(ptr %word, i64 %expected, i64 %replacement) {
  %outcome = cmpxchg ptr %word, i64 %expected, i64 %replacement seq_cst seq_cst
  %swapped = extractvalue { i64, i1 } %outcome, 1
  %result = zext i1 %swapped to i32
  ret i32 %result
}
