; Runs blocks `begin` to `end` of a launch, and in each block every thread in turn, x fastest.

%Command = type { ptr, ptr, [6 x i32], i32, i32, [0 x i8] }

; parameters, threadIdx, blockDim, blockIdx, gridDim, report, dynamic shared bytes, shared memory
declare void @nk_thread(ptr, i32, i32, i32, i32, i32, i32, i32, i32, i32, i32, i32, i32,
                        i64, i32, ptr)
; These two come from guards.py.
declare i1 @nk_passes(ptr, i32, i32, i32, i32, i32, i32, i32, i32, i32, i32, i32, i32,
                      i64, i32, ptr)
declare void @nk_unguarded(ptr, i32, i32, i32, i32, i32, i32, i32, i32, i32, i32, i32, i32,
                           i64, i32, ptr)

; These attributes let LLVM hoist the parameters out of the loops, which vectorising needs.
define void @nk_kernel(ptr noalias readonly nofree align 8 dereferenceable($COMMAND_BYTES) %command,
                       i64 %begin, i64 %end) {
entry:
  %head = load %Command, ptr %command, align 8
  %parameters = getelementptr %Command, ptr %command, i32 0, i32 5
  %report.at = getelementptr i8, ptr %command, i64 $REPORT_AT
  %report = load i64, ptr %report.at
  %gx = extractvalue %Command %head, 2, 0
  %gy = extractvalue %Command %head, 2, 1
  %gz = extractvalue %Command %head, 2, 2
  %dx.raw = extractvalue %Command %head, 2, 3
  %dy = extractvalue %Command %head, 2, 4
  %dz = extractvalue %Command %head, 2, 5
  %dx = call i32 @llvm.umin.i32(i32 %dx.raw, i32 1024)  ; The bound shows that x needs no mask.
  %gx.wide = zext i32 %gx to i64
  %gy.wide = zext i32 %gy to i64
  br label %block
block:
  %number = phi i64 [ %begin, %entry ], [ %number.next, %block.end ]
  %bx.wide = urem i64 %number, %gx.wide
  %row = udiv i64 %number, %gx.wide
  %by.wide = urem i64 %row, %gy.wide
  %bz.wide = udiv i64 %row, %gy.wide
  %bx = trunc i64 %bx.wide to i32
  %by = trunc i64 %by.wide to i32
  %bz = trunc i64 %bz.wide to i32
  br label %plane
plane:
  %z = phi i32 [ 0, %block ], [ %z.next, %plane.end ]
  br label %line
line:
  %y = phi i32 [ 0, %plane ], [ %y.next, %line.end ]
  br label %test
test:
  %t = phi i32 [ 0, %line ], [ %t.next, %test ]
  %all = phi i1 [ true, %line ], [ %all.next, %test ]
  %passes = call i1 @nk_passes(ptr %parameters, i32 %t, i32 %y, i32 %z, i32 %dx, i32 %dy, i32 %dz,
                               i32 %bx, i32 %by, i32 %bz, i32 %gx, i32 %gy, i32 %gz,
                               i64 %report, i32 0, ptr null)
  %all.next = and i1 %all, %passes
  %t.next = add nuw nsw i32 %t, 1
  %t.more = icmp ult i32 %t.next, %dx
  br i1 %t.more, label %test, label %tested
tested:
  br i1 %all.next, label %unguarded, label %thread
unguarded:
  %u = phi i32 [ 0, %tested ], [ %u.next, %unguarded ]
  call void @nk_unguarded(ptr %parameters, i32 %u, i32 %y, i32 %z, i32 %dx, i32 %dy, i32 %dz,
                          i32 %bx, i32 %by, i32 %bz, i32 %gx, i32 %gy, i32 %gz,
                          i64 %report, i32 0, ptr null)
  %u.next = add nuw nsw i32 %u, 1
  %u.more = icmp ult i32 %u.next, %dx
  br i1 %u.more, label %unguarded, label %line.end
thread:
  %x = phi i32 [ 0, %tested ], [ %x.next, %thread ]
  call void @nk_thread(ptr %parameters, i32 %x, i32 %y, i32 %z, i32 %dx, i32 %dy, i32 %dz,
                       i32 %bx, i32 %by, i32 %bz, i32 %gx, i32 %gy, i32 %gz,
                       i64 %report, i32 0, ptr null)
  %x.next = add nuw nsw i32 %x, 1
  %x.more = icmp ult i32 %x.next, %dx
  br i1 %x.more, label %thread, label %line.end
line.end:
  %y.next = add nuw nsw i32 %y, 1
  %y.more = icmp ult i32 %y.next, %dy
  br i1 %y.more, label %line, label %plane.end
plane.end:
  %z.next = add nuw nsw i32 %z, 1
  %z.more = icmp ult i32 %z.next, %dz
  br i1 %z.more, label %plane, label %block.end
block.end:
  %number.next = add nuw i64 %number, 1
  %more = icmp ult i64 %number.next, %end
  br i1 %more, label %block, label %done
done:
  ret void
}

declare i32 @llvm.umin.i32(i32, i32)
