// Runs a dispatch's workgroups on the caller's OpenMP thread pool ("team" in OpenMP's terms).
// thread_pool.py says why, and adds this to every CPU executable. The structs mirror
// devices/cpu/thread_pool.py and IREE's executable_library.h, and their comments number the fields.

// 0 GOMP_parallel, 1 omp_get_thread_num, 2 fegetenv, 3 fesetenv, 4 clock_gettime, 5 clock id,
// 6 default fenv, 7 threads, 8 scratch, 9 scratch stride, 10 slots, 11 slot locks,
// 12 trace, 13 trace capacity, 14 trace length, 15 where to note the next entry point
!pool = !llvm.struct<(ptr, ptr, ptr, ptr, ptr, i64, ptr, i64, ptr, i64, i64, ptr, ptr, i64, i64, ptr)>
// 0 environment, 1 dispatch, 2 kernel, 3 total workgroups, 4 batch, 5 threads, 6 status,
// 7 for each thread's share, the workgroups that are taken
!job = !llvm.struct<(ptr, ptr, ptr, i32, i32, i32, i32, ptr)>
// A counter fills a cache line, so that no two share one.
!counter = !llvm.array<16 x i32>
// 0 kernel number, 1 workgroups done, 2 workgroups in all, 3 start, 4 end
!event = !llvm.struct<(i64, i64, i64, array<2 x i64>, array<2 x i64>)>
// 4 to 6 are the workgroup counts.
!dispatch = !llvm.struct<(i32, i32, i16, i16, i32, i32, i16)>
// 0 to 2 are the workgroup's ids, 4 the processor, 5 local memory.
!workgroup = !llvm.struct<(i32, i32, i16, i16, i32, ptr, i32)>

// Defines @stridewise_pool, which gives the address of a !pool.
$POOL

// Runs workgroup %index with the scratch memory of %slot.
llvm.func internal @stridewise_run(%job: !llvm.ptr, %index: i32, %slot: i32) {
  %zero = llvm.mlir.constant(0 : i32) : i32
  %one = llvm.mlir.constant(1 : i32) : i32
  %state = llvm.alloca %one x !workgroup {alignment = 64 : i64} : (i32) -> !llvm.ptr
  %pool = llvm.call @stridewise_pool() : () -> !llvm.ptr
  %scratch_at = llvm.getelementptr %pool[0, 8] : (!llvm.ptr) -> !llvm.ptr, !pool
  %scratch = llvm.load %scratch_at : !llvm.ptr -> !llvm.ptr
  %stride_at = llvm.getelementptr %pool[0, 9] : (!llvm.ptr) -> !llvm.ptr, !pool
  %stride = llvm.load %stride_at : !llvm.ptr -> i64
  %wide_slot = llvm.zext %slot : i32 to i64
  %offset = llvm.mul %wide_slot, %stride : i64
  %memory = llvm.getelementptr %scratch[%offset] : (!llvm.ptr, i64) -> !llvm.ptr, i8
  %fixed = llvm.load %job : !llvm.ptr -> !llvm.struct<(ptr, ptr, ptr)>
  %environment = llvm.extractvalue %fixed[0] : !llvm.struct<(ptr, ptr, ptr)>
  %dispatch = llvm.extractvalue %fixed[1] : !llvm.struct<(ptr, ptr, ptr)>
  %kernel = llvm.extractvalue %fixed[2] : !llvm.struct<(ptr, ptr, ptr)>
  %counts = llvm.load %dispatch : !llvm.ptr -> !dispatch
  %count_x = llvm.extractvalue %counts[4] : !dispatch
  %count_y = llvm.extractvalue %counts[5] : !dispatch
  %x = llvm.urem %index, %count_x : i32
  %row = llvm.udiv %index, %count_x : i32
  %y = llvm.urem %row, %count_y : i32
  %wide_z = llvm.udiv %row, %count_y : i32
  %z = llvm.trunc %wide_z : i32 to i16
  %0 = llvm.mlir.zero : !workgroup
  %1 = llvm.insertvalue %x, %0[0] : !workgroup
  %2 = llvm.insertvalue %y, %1[1] : !workgroup
  %3 = llvm.insertvalue %z, %2[2] : !workgroup
  %4 = llvm.insertvalue %memory, %3[5] : !workgroup
  llvm.store %4, %state : !workgroup, !llvm.ptr
  %status = llvm.call %kernel(%environment, %dispatch, %state) : !llvm.ptr, (!llvm.ptr, !llvm.ptr, !llvm.ptr) -> i32
  %failed = llvm.icmp "ne" %status, %zero : i32
  llvm.cond_br %failed, ^report, ^done
^report:
  %status_at = llvm.getelementptr %job[0, 6] : (!llvm.ptr) -> !llvm.ptr, !job
  %5 = llvm.atomicrmw xchg %status_at, %status monotonic : !llvm.ptr, i32
  llvm.br ^done
^done:
  llvm.return
}

// Returns the first workgroup in the share of %thread.
llvm.func internal @stridewise_share(%thread: i32, %threads: i32, %total: i32) -> i32 {
  %0 = llvm.zext %thread : i32 to i64
  %1 = llvm.zext %threads : i32 to i64
  %2 = llvm.zext %total : i32 to i64
  %3 = llvm.mul %0, %2 : i64
  %4 = llvm.udiv %3, %1 : i64
  %first = llvm.trunc %4 : i64 to i32
  llvm.return %first : i32
}

// Takes batches of workgroups until none are left: from its own share first, since the launch
// before has left that part of the tensors in this core's cache, and then from the others'.
llvm.func internal @stridewise_drain(%job: !llvm.ptr, %slot: i32) {
  %one = llvm.mlir.constant(1 : i32) : i32
  %total_at = llvm.getelementptr %job[0, 3] : (!llvm.ptr) -> !llvm.ptr, !job
  %total = llvm.load %total_at : !llvm.ptr -> i32
  %batch_at = llvm.getelementptr %job[0, 4] : (!llvm.ptr) -> !llvm.ptr, !job
  %batch = llvm.load %batch_at : !llvm.ptr -> i32
  %threads_at = llvm.getelementptr %job[0, 5] : (!llvm.ptr) -> !llvm.ptr, !job
  %threads = llvm.load %threads_at : !llvm.ptr -> i32
  %counters_at = llvm.getelementptr %job[0, 7] : (!llvm.ptr) -> !llvm.ptr, !job
  %counters = llvm.load %counters_at : !llvm.ptr -> !llvm.ptr
  llvm.br ^visit(%slot : i32)
^visit(%owner: i32):
  %neighbour = llvm.add %owner, %one : i32
  %start = llvm.call @stridewise_share(%owner, %threads, %total) : (i32, i32, i32) -> i32
  %stop = llvm.call @stridewise_share(%neighbour, %threads, %total) : (i32, i32, i32) -> i32
  %count = llvm.sub %stop, %start : i32
  %counter = llvm.getelementptr %counters[%owner] : (!llvm.ptr, i32) -> !llvm.ptr, !counter
  llvm.br ^look
^look:
  %seen = llvm.load volatile %counter : !llvm.ptr -> i32
  %some = llvm.icmp "ult" %seen, %count : i32
  llvm.cond_br %some, ^claim, ^onward
^claim:
  %taken = llvm.atomicrmw add %counter, %batch monotonic : !llvm.ptr, i32
  %first = llvm.add %start, %taken : i32
  %beyond = llvm.add %first, %batch : i32
  %end = llvm.intr.umin(%beyond, %stop) : (i32, i32) -> i32
  %any = llvm.icmp "ult" %taken, %count : i32
  llvm.cond_br %any, ^run(%first : i32), ^onward
^run(%index: i32):
  llvm.call @stridewise_run(%job, %index, %slot) : (!llvm.ptr, i32, i32) -> ()
  %next = llvm.add %index, %one : i32
  %more = llvm.icmp "ult" %next, %end : i32
  llvm.cond_br %more, ^run(%next : i32), ^look
^onward:
  %following = llvm.urem %neighbour, %threads : i32
  %round = llvm.icmp "eq" %following, %slot : i32
  llvm.cond_br %round, ^done, ^visit(%following : i32)
^done:
  llvm.return
}

// Runs on each OpenMP thread, whose number is its scratch slot.
llvm.func internal @stridewise_member(%job: !llvm.ptr) {
  %pool = llvm.call @stridewise_pool() : () -> !llvm.ptr
  %number_at = llvm.getelementptr %pool[0, 1] : (!llvm.ptr) -> !llvm.ptr, !pool
  %number = llvm.load %number_at : !llvm.ptr -> !llvm.ptr
  %slot = llvm.call %number() : !llvm.ptr, () -> i32
  llvm.call @stridewise_drain(%job, %slot) : (!llvm.ptr, i32) -> ()
  llvm.return
}

// Runs the whole job. IREE flushes denormals on this thread alone, and new OpenMP threads would
// inherit that and keep it for torch, so the default floating-point environment is put back.
llvm.func internal @stridewise_fork(%job: !llvm.ptr, %total: i32, %threads: i32) {
  %zero = llvm.mlir.constant(0 : i32) : i32
  %one = llvm.mlir.constant(1 : i32) : i32
  %saved = llvm.alloca %one x !llvm.array<16 x i64> : (i32) -> !llvm.ptr
  %pool = llvm.call @stridewise_pool() : () -> !llvm.ptr
  %fields = llvm.load %pool : !llvm.ptr -> !pool
  %parallel = llvm.extractvalue %fields[0] : !pool
  %get = llvm.extractvalue %fields[2] : !pool
  %set = llvm.extractvalue %fields[3] : !pool
  %default = llvm.extractvalue %fields[6] : !pool
  %0 = llvm.call %get(%saved) : !llvm.ptr, (!llvm.ptr) -> i32
  %1 = llvm.call %set(%default) : !llvm.ptr, (!llvm.ptr) -> i32
  %counters = llvm.alloca %threads x !counter {alignment = 64 : i64} : (i32) -> !llvm.ptr
  %counters_at = llvm.getelementptr %job[0, 7] : (!llvm.ptr) -> !llvm.ptr, !job
  llvm.store %counters, %counters_at : !llvm.ptr, !llvm.ptr
  %threads_at = llvm.getelementptr %job[0, 5] : (!llvm.ptr) -> !llvm.ptr, !job
  llvm.store %threads, %threads_at : i32, !llvm.ptr
  llvm.br ^clear(%zero : i32)
^clear(%thread: i32):
  %counter = llvm.getelementptr %counters[%thread] : (!llvm.ptr, i32) -> !llvm.ptr, !counter
  llvm.store %zero, %counter : i32, !llvm.ptr
  %next = llvm.add %thread, %one : i32
  %more = llvm.icmp "ult" %next, %threads : i32
  llvm.cond_br %more, ^clear(%next : i32), ^start
^start:
  %useful = llvm.intr.umin(%total, %threads) : (i32, i32) -> i32
  %alone = llvm.icmp "eq" %useful, %one : i32
  llvm.cond_br %alone, ^alone, ^together
^alone:
  llvm.store %one, %threads_at : i32, !llvm.ptr
  llvm.call @stridewise_drain(%job, %zero) : (!llvm.ptr, i32) -> ()
  llvm.br ^done
^together:
  // Always use the whole pool: libgomp ends the threads that a smaller region leaves out.
  %member = llvm.mlir.addressof @stridewise_member : !llvm.ptr
  llvm.call %parallel(%member, %job, %threads, %zero) : !llvm.ptr, (!llvm.ptr, !llvm.ptr, i32, i32) -> ()
  llvm.br ^done
^done:
  %2 = llvm.call %set(%saved) : !llvm.ptr, (!llvm.ptr) -> i32
  llvm.return
}

// Runs one workgroup for a worker of IREE's own, in whichever scratch slot is free.
llvm.func internal @stridewise_visit(%job: !llvm.ptr, %index: i32, %processor: i32) {
  %zero = llvm.mlir.constant(0 : i32) : i32
  %one = llvm.mlir.constant(1 : i32) : i32
  %pool = llvm.call @stridewise_pool() : () -> !llvm.ptr
  %slots_at = llvm.getelementptr %pool[0, 10] : (!llvm.ptr) -> !llvm.ptr, !pool
  %wide_slots = llvm.load %slots_at : !llvm.ptr -> i64
  %slots = llvm.trunc %wide_slots : i64 to i32
  %locks_at = llvm.getelementptr %pool[0, 11] : (!llvm.ptr) -> !llvm.ptr, !pool
  %locks = llvm.load %locks_at : !llvm.ptr -> !llvm.ptr
  llvm.br ^try(%processor : i32)
^try(%guess: i32):
  %slot = llvm.urem %guess, %slots : i32
  %lock = llvm.getelementptr %locks[%slot] : (!llvm.ptr, i32) -> !llvm.ptr, i32
  %held = llvm.atomicrmw xchg %lock, %one acquire : !llvm.ptr, i32
  %free = llvm.icmp "eq" %held, %zero : i32
  %next = llvm.add %slot, %one : i32
  llvm.cond_br %free, ^run, ^try(%next : i32)
^run:
  llvm.call @stridewise_run(%job, %index, %slot) : (!llvm.ptr, i32, i32) -> ()
  %0 = llvm.atomicrmw xchg %lock, %zero release : !llvm.ptr, i32
  llvm.return
}

// Writes the time to %to, unless %event is null.
llvm.func internal @stridewise_stamp(%event: !llvm.ptr, %to: !llvm.ptr) {
  %null = llvm.mlir.zero : !llvm.ptr
  %off = llvm.icmp "eq" %event, %null : !llvm.ptr
  llvm.cond_br %off, ^done, ^stamp
^stamp:
  %pool = llvm.call @stridewise_pool() : () -> !llvm.ptr
  %fields = llvm.load %pool : !llvm.ptr -> !pool
  %clock = llvm.extractvalue %fields[4] : !pool
  %wide_id = llvm.extractvalue %fields[5] : !pool
  %id = llvm.trunc %wide_id : i64 to i32
  %0 = llvm.call %clock(%id, %to) : !llvm.ptr, (i32, !llvm.ptr) -> i32
  llvm.br ^done
^done:
  llvm.return
}

// Returns the trace's next event, or null when nobody is profiling or the trace is full.
llvm.func internal @stridewise_event(%number: i64, %done: i32, %total: i32) -> !llvm.ptr {
  %null = llvm.mlir.zero : !llvm.ptr
  %one = llvm.mlir.constant(1 : i64) : i64
  %pool = llvm.call @stridewise_pool() : () -> !llvm.ptr
  %trace_at = llvm.getelementptr %pool[0, 12] : (!llvm.ptr) -> !llvm.ptr, !pool
  %trace = llvm.load %trace_at : !llvm.ptr -> !llvm.ptr
  %off = llvm.icmp "eq" %trace, %null : !llvm.ptr
  llvm.cond_br %off, ^none, ^claim
^claim:
  %capacity_at = llvm.getelementptr %pool[0, 13] : (!llvm.ptr) -> !llvm.ptr, !pool
  %capacity = llvm.load %capacity_at : !llvm.ptr -> i64
  %length_at = llvm.getelementptr %pool[0, 14] : (!llvm.ptr) -> !llvm.ptr, !pool
  %position = llvm.atomicrmw add %length_at, %one monotonic : !llvm.ptr, i64
  %fits = llvm.icmp "ult" %position, %capacity : i64
  llvm.cond_br %fits, ^fill, ^none
^fill:
  %event = llvm.getelementptr %trace[%position] : (!llvm.ptr, i64) -> !llvm.ptr, !event
  %wide_done = llvm.zext %done : i32 to i64
  %wide_total = llvm.zext %total : i32 to i64
  %0 = llvm.mlir.zero : !event
  %1 = llvm.insertvalue %number, %0[0] : !event
  %2 = llvm.insertvalue %wide_done, %1[1] : !event
  %3 = llvm.insertvalue %wide_total, %2[2] : !event
  llvm.store %3, %event : !event, !llvm.ptr
  llvm.return %event : !llvm.ptr
^none:
  llvm.return %null : !llvm.ptr
}

// Tells the runtime where a kernel was loaded, if it is asking.
llvm.func internal @stridewise_note(%entry: !llvm.ptr) {
  %null = llvm.mlir.zero : !llvm.ptr
  %pool = llvm.call @stridewise_pool() : () -> !llvm.ptr
  %next_at = llvm.getelementptr %pool[0, 15] : (!llvm.ptr) -> !llvm.ptr, !pool
  %next = llvm.load %next_at : !llvm.ptr -> !llvm.ptr
  %off = llvm.icmp "eq" %next, %null : !llvm.ptr
  llvm.cond_br %off, ^done, ^note
^note:
  llvm.store %entry, %next : !llvm.ptr, !llvm.ptr
  %after = llvm.getelementptr %next[1] : (!llvm.ptr) -> !llvm.ptr, !llvm.ptr
  llvm.store %after, %next_at : !llvm.ptr, !llvm.ptr
  llvm.br ^done
^done:
  llvm.return
}

// IREE calls this for each workgroup. With threads = 0 its own workers share the dispatch.
// Otherwise it calls from one thread, and the first workgroup runs them all.
llvm.func internal @stridewise_launch(%environment: !llvm.ptr, %dispatch: !llvm.ptr, %workgroup: !llvm.ptr, %kernel: !llvm.ptr, %number: i64) -> i32 attributes {no_inline} {
  %zero = llvm.mlir.constant(0 : i32) : i32
  %one = llvm.mlir.constant(1 : i32) : i32
  %batches_each = llvm.mlir.constant(16 : i32) : i32
  %job = llvm.alloca %one x !job {alignment = 64 : i64} : (i32) -> !llvm.ptr
  %counts = llvm.load %dispatch : !llvm.ptr -> !dispatch
  %count_x = llvm.extractvalue %counts[4] : !dispatch
  %count_y = llvm.extractvalue %counts[5] : !dispatch
  %short_count_z = llvm.extractvalue %counts[6] : !dispatch
  %count_z = llvm.zext %short_count_z : i16 to i32
  %plane = llvm.mul %count_x, %count_y : i32
  %total = llvm.mul %plane, %count_z : i32
  %ids = llvm.load %workgroup : !llvm.ptr -> !workgroup
  %x = llvm.extractvalue %ids[0] : !workgroup
  %y = llvm.extractvalue %ids[1] : !workgroup
  %short_z = llvm.extractvalue %ids[2] : !workgroup
  %processor = llvm.extractvalue %ids[4] : !workgroup
  %z = llvm.zext %short_z : i16 to i32
  %planes = llvm.mul %z, %plane : i32
  %rows = llvm.mul %y, %count_x : i32
  %row = llvm.add %planes, %rows : i32
  %index = llvm.add %row, %x : i32
  %pool = llvm.call @stridewise_pool() : () -> !llvm.ptr
  %threads_at = llvm.getelementptr %pool[0, 7] : (!llvm.ptr) -> !llvm.ptr, !pool
  %wide_threads = llvm.load %threads_at : !llvm.ptr -> i64
  %threads = llvm.trunc %wide_threads : i64 to i32
  %visiting = llvm.icmp "eq" %threads, %zero : i32
  %first = llvm.icmp "eq" %index, %zero : i32
  %active = llvm.or %visiting, %first : i1
  llvm.cond_br %active, ^start, ^skip
^start:
  %members = llvm.intr.umax(%threads, %one) : (i32, i32) -> i32
  %batches = llvm.mul %members, %batches_each : i32
  %share = llvm.udiv %total, %batches : i32
  %batch = llvm.intr.umax(%share, %one) : (i32, i32) -> i32
  %0 = llvm.mlir.zero : !job
  %1 = llvm.insertvalue %environment, %0[0] : !job
  %2 = llvm.insertvalue %dispatch, %1[1] : !job
  %3 = llvm.insertvalue %kernel, %2[2] : !job
  %4 = llvm.insertvalue %total, %3[3] : !job
  %5 = llvm.insertvalue %batch, %4[4] : !job
  llvm.store %5, %job : !job, !llvm.ptr
  %done = llvm.select %visiting, %one, %total : i1, i32
  %event = llvm.call @stridewise_event(%number, %done, %total) : (i64, i32, i32) -> !llvm.ptr
  %start_at = llvm.getelementptr %event[0, 3] : (!llvm.ptr) -> !llvm.ptr, !event
  llvm.call @stridewise_stamp(%event, %start_at) : (!llvm.ptr, !llvm.ptr) -> ()
  llvm.cond_br %visiting, ^visit, ^fork
^visit:
  llvm.call @stridewise_visit(%job, %index, %processor) : (!llvm.ptr, i32, i32) -> ()
  llvm.br ^finish
^fork:
  llvm.call @stridewise_fork(%job, %total, %threads) : (!llvm.ptr, i32, i32) -> ()
  llvm.br ^finish
^finish:
  %end_at = llvm.getelementptr %event[0, 4] : (!llvm.ptr) -> !llvm.ptr, !event
  llvm.call @stridewise_stamp(%event, %end_at) : (!llvm.ptr, !llvm.ptr) -> ()
  %status_at = llvm.getelementptr %job[0, 6] : (!llvm.ptr) -> !llvm.ptr, !job
  %status = llvm.load %status_at : !llvm.ptr -> i32
  llvm.return %status : i32
^skip:
  llvm.return %zero : i32
}
