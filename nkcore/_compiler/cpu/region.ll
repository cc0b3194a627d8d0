; Takes threads `first` to `last` of one block, all in one state, to their next stops.
; Returns the state that they are all in then, or -1 if they differ.
define internal i32 @region.$STATE(
    ptr noalias readonly nofree align 8 dereferenceable($COMMAND_BYTES) %command,
    i32 %bx, i32 %by, i32 %bz, ptr $SHARED %shared, ptr noalias %frames, ptr %locals,
    i32 %first, i32 %last, i64 %iteration.raw) {
entry:
  %head = load { ptr, ptr, [7 x i32] }, ptr %command, align 8
  %parameters = getelementptr i8, ptr %command, i64 $PARAMETERS_AT
  %report.at = getelementptr i8, ptr %command, i64 $REPORT_AT
  %report = load i64, ptr %report.at
  %gx = extractvalue { ptr, ptr, [7 x i32] } %head, 2, 0
  %gy = extractvalue { ptr, ptr, [7 x i32] } %head, 2, 1
  %gz = extractvalue { ptr, ptr, [7 x i32] } %head, 2, 2
  %dx = extractvalue { ptr, ptr, [7 x i32] } %head, 2, 3
  %dy = extractvalue { ptr, ptr, [7 x i32] } %head, 2, 4
  %dz = extractvalue { ptr, ptr, [7 x i32] } %head, 2, 5
  %dynamic = extractvalue { ptr, ptr, [7 x i32] } %head, 2, 6
  %iteration = and i64 %iteration.raw, 4611686018427387903  ; Shows that it is not negative.
  %row.first = udiv i32 %first, %dx
  %x.first = urem i32 %first, %dx
  br label %line
line:
  %row = phi i32 [ %row.first, %entry ], [ %row.next, %line.end ]
  %x.from = phi i32 [ %x.first, %entry ], [ 0, %line.end ]
  %all.before = phi i32 [ -1, %entry ], [ %all.next, %line.end ]
  %any.before = phi i32 [ 0, %entry ], [ %any.next, %line.end ]
  %y = urem i32 %row, %dy
  %z = udiv i32 %row, %dy
  %start = mul i32 %row, %dx
  %start.wide = zext i32 %start to i64
  %left = sub i32 %last, %start
  %width = call i32 @llvm.umin.i32(i32 %left, i32 %dx)
  %x.end = call i32 @llvm.umin.i32(i32 %width, i32 1024)  ; These bounds show that x needs no mask.
  %x.begin = and i32 %x.from, 1023
  br label %thread
thread:
  %x = phi i32 [ %x.begin, %line ], [ %x.next, %thread ]
  %all = phi i32 [ %all.before, %line ], [ %all.next, %thread ]
  %any = phi i32 [ %any.before, %line ], [ %any.next, %thread ]
  %x.wide = zext i32 %x to i64
  %number = add nuw nsw i64 %start.wide, %x.wide
  %state = call i32 @thread.$STATE(
      ptr %parameters, i32 %x, i32 %y, i32 %z, i32 %dx, i32 %dy, i32 %dz,
      i32 %bx, i32 %by, i32 %bz, i32 %gx, i32 %gy, i32 %gz, i64 %report, i32 %dynamic,
      ptr %shared, ptr %frames, ptr %locals, i64 %number, i64 %iteration)
  %state.at = getelementptr inbounds i32, ptr %frames, i64 %number  ; the first column
  store i32 %state, ptr %state.at
  %all.next = and i32 %all, %state
  %any.next = or i32 %any, %state
  %x.next = add nuw nsw i32 %x, 1
  %x.more = icmp ult i32 %x.next, %x.end
  br i1 %x.more, label %thread, label %line.end
line.end:
  %row.next = add i32 %row, 1
  %more = icmp ugt i32 %left, %dx
  br i1 %more, label %line, label %done
done:
  %same = icmp eq i32 %all.next, %any.next
  %result = select i1 %same, i32 %any.next, i32 -1
  ret i32 %result
}
