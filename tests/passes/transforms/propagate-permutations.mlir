// PASSES: propagate-permutations

// The permutes at the boundary become layouts of the convolution.
// CHECK-LABEL: @boundary
// CHECK-NOT: aten.permute
// CHECK: layouts = [array<i64: 0, 2, 1>, array<i64: 0, 1, 2>, array<i64: 0, 2, 1>]
// CHECK-NOT: aten.permute
func.func @boundary(%x: !torch.vtensor<[1,8,4],f32>, %w: !torch.vtensor<[6,4,2],f32>) -> !torch.vtensor<[1,7,6],f32> {
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %2 = torch.constant.int 2
  %order = torch.prim.ListConstruct %0, %2, %1 : (!torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %logical = torch.aten.permute %x, %order : !torch.vtensor<[1,8,4],f32>, !torch.list<int> -> !torch.vtensor<[1,4,8],f32>
  %y = torch.operator "stridewise.conv"(%logical, %w) {computes = "features", dilation = array<i64: 1>, epilogue = [], groups = 1 : i64, layouts = [array<i64: 0, 1, 2>, array<i64: 0, 1, 2>, array<i64: 0, 1, 2>], padding = array<i64: 0>, stride = array<i64: 1>} : (!torch.vtensor<[1,4,8],f32>, !torch.vtensor<[6,4,2],f32>) -> !torch.vtensor<[1,6,7],f32>
  %stored = torch.aten.permute %y, %order : !torch.vtensor<[1,6,7],f32>, !torch.list<int> -> !torch.vtensor<[1,7,6],f32>
  return %stored : !torch.vtensor<[1,7,6],f32>
}

// Between two convolutions the tensors go channels-last, through a relu and a concatenation.
// CHECK-LABEL: @between
// CHECK-NOT: aten.permute
// CHECK: torch.aten.relu {{.*}} -> !torch.vtensor<[1,7,6],f32>
// CHECK: torch.aten.cat {{.*}} -> !torch.vtensor<[1,7,12],f32>
// CHECK-NOT: aten.permute
// CHECK: return
func.func @between(%x: !torch.vtensor<[1,4,8],f32>, %w: !torch.vtensor<[6,4,2],f32>, %v: !torch.vtensor<[3,12,2],f32>) -> !torch.vtensor<[1,3,6],f32> {
  %1 = torch.constant.int 1
  %y = torch.operator "stridewise.conv"(%x, %w) {computes = "features", dilation = array<i64: 1>, epilogue = [], groups = 1 : i64, layouts = [array<i64: 0, 1, 2>, array<i64: 0, 1, 2>, array<i64: 0, 1, 2>], padding = array<i64: 0>, stride = array<i64: 1>} : (!torch.vtensor<[1,4,8],f32>, !torch.vtensor<[6,4,2],f32>) -> !torch.vtensor<[1,6,7],f32>
  %r = torch.aten.relu %y : !torch.vtensor<[1,6,7],f32> -> !torch.vtensor<[1,6,7],f32>
  %parts = torch.prim.ListConstruct %y, %r : (!torch.vtensor<[1,6,7],f32>, !torch.vtensor<[1,6,7],f32>) -> !torch.list<vtensor>
  %both = torch.aten.cat %parts, %1 : !torch.list<vtensor>, !torch.int -> !torch.vtensor<[1,12,7],f32>
  %z = torch.operator "stridewise.conv"(%both, %v) {computes = "features", dilation = array<i64: 1>, epilogue = [], groups = 1 : i64, layouts = [array<i64: 0, 1, 2>, array<i64: 0, 1, 2>, array<i64: 0, 1, 2>], padding = array<i64: 0>, stride = array<i64: 1>} : (!torch.vtensor<[1,12,7],f32>, !torch.vtensor<[3,12,2],f32>) -> !torch.vtensor<[1,3,6],f32>
  return %z : !torch.vtensor<[1,3,6],f32>
}

// No one order suits both uses of a tensor, so one permute survives.
// CHECK-LABEL: @conflict
// CHECK: aten.permute
// CHECK-NOT: aten.permute
func.func @conflict(%x: !torch.vtensor<[4,4],f32>) -> !torch.vtensor<[4,4],f32> {
  %t = torch.aten.t %x : !torch.vtensor<[4,4],f32> -> !torch.vtensor<[4,4],f32>
  %y = torch.aten.mul.Tensor %x, %t : !torch.vtensor<[4,4],f32>, !torch.vtensor<[4,4],f32> -> !torch.vtensor<[4,4],f32>
  return %y : !torch.vtensor<[4,4],f32>
}
