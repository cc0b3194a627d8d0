; The entry point of a kernel that was cut into regions. groups.py does the rest.

@states = internal constant [$ROWS x {ptr, i64, i64}] [$TABLE]

declare void @$SCHEDULER(ptr, i64, i64, ptr, i64, i64, i64, i64, ptr, i64, i64)

define void @nk_kernel(ptr %command, i64 %begin, i64 %end) {
  %stack = alloca [$STACK_BYTES x i8]
  %report.at = getelementptr i8, ptr %command, i64 $REPORT_AT
  %report = load i64, ptr %report.at
  call void @$SCHEDULER(ptr %command, i64 %begin, i64 %end, ptr @states, i64 $FRAME_BYTES,
                        i64 $LOCAL_BYTES, i64 $SHARED_BYTES, i64 %report, ptr $STACK, i64 $HAS_LOOP,
                        i64 $IS_COOPERATIVE)
  ret void
}
