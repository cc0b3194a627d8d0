; A read calls the inspector unless it cannot matter: nothing writes that argument, or enough
; threads have read these shared bytes on this line since the last barrier.

define internal i64 @nkcore.state(i64 %report, i64 %offset) alwaysinline {
  %address = add i64 %report, %offset
  %at = inttoptr i64 %address to ptr
  %word = load i64, ptr %at
  ret i64 %word
}

define internal i64 @nkcore.setting(i64 %report, i64 %offset) alwaysinline {
  %address = add i64 %report, %offset
  %at = inttoptr i64 %address to ptr
  %word = load i64, ptr %at, !invariant.load !{}
  ret i64 %word
}

define internal void @nkcore.read(i64 %report, i64 %address, i64 %access) alwaysinline {
  %shared = call i64 @nkcore.state(i64 %report, i64 $shared)
  %shared.bytes = call i64 @nkcore.setting(i64 %report, i64 $shared_bytes)
  %offset = sub i64 %address, %shared
  %is.shared = icmp ult i64 %offset, %shared.bytes
  br i1 %is.shared, label %in.block, label %elsewhere
in.block:
  %table = call i64 @nkcore.setting(i64 %report, i64 $settled)
  %row = shl i64 %offset, 3
  %settled = call i64 @nkcore.state(i64 %table, i64 %row)
  %stamp = call i64 @nkcore.state(i64 %report, i64 $stamp)
  %wanted = add i64 %stamp, %access
  %is.settled = icmp eq i64 %settled, %wanted
  br i1 %is.settled, label %done, label %tell
elsewhere:
  %constant = call i64 @nkcore.setting(i64 %report, i64 $constant)
  %constant.bytes = call i64 @nkcore.setting(i64 %report, i64 $constant_bytes)
  %inside = sub i64 %address, %constant
  %is.constant = icmp ult i64 %inside, %constant.bytes
  br i1 %is.constant, label %done, label %tell
tell:
  call void @$INSPECTOR(i64 %report, i64 $ACCESS, i64 %address, i64 %access, i64 undef, i64 undef)
  br label %done
done:
  ret void
}
