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
