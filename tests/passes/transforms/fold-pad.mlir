// PASSES: fold-pad

// A zero pad joins the convolution, on the first layer too.
// CHECK-LABEL: @zeros
// CHECK-NOT: constant_pad_nd
// CHECK: "stridewise.conv"(%arg0, %arg1) {{.*}}padding = array<i64: 1>
func.func @zeros(%x: !torch.vtensor<[1,4,5],f32>, %w: !torch.vtensor<[6,4,2],f32>) -> !torch.vtensor<[1,6,7],f32> {
  %1 = torch.constant.int 1
  %2 = torch.constant.int 2
  %value = torch.constant.float 0.0
  %sides = torch.prim.ListConstruct %1, %2 : (!torch.int, !torch.int) -> !torch.list<int>
  %padded = torch.aten.constant_pad_nd %x, %sides, %value : !torch.vtensor<[1,4,5],f32>, !torch.list<int>, !torch.float -> !torch.vtensor<[1,4,8],f32>
  %y = torch.operator "stridewise.conv"(%padded, %w) {computes = "features", dilation = array<i64: 1>, epilogue = [], groups = 1 : i64, layouts = [array<i64: 0, 1, 2>, array<i64: 0, 1, 2>, array<i64: 0, 1, 2>], padding = array<i64: 0>, stride = array<i64: 1>} : (!torch.vtensor<[1,4,8],f32>, !torch.vtensor<[6,4,2],f32>) -> !torch.vtensor<[1,6,7],f32>
  return %y : !torch.vtensor<[1,6,7],f32>
}

// Any other value stays a pad.
// CHECK-LABEL: @ones
// CHECK: constant_pad_nd
// CHECK: padding = array<i64: 0>
func.func @ones(%x: !torch.vtensor<[1,4,5],f32>, %w: !torch.vtensor<[6,4,2],f32>) -> !torch.vtensor<[1,6,7],f32> {
  %1 = torch.constant.int 1
  %2 = torch.constant.int 2
  %value = torch.constant.float 1.0
  %sides = torch.prim.ListConstruct %1, %2 : (!torch.int, !torch.int) -> !torch.list<int>
  %padded = torch.aten.constant_pad_nd %x, %sides, %value : !torch.vtensor<[1,4,5],f32>, !torch.list<int>, !torch.float -> !torch.vtensor<[1,4,8],f32>
  %y = torch.operator "stridewise.conv"(%padded, %w) {computes = "features", dilation = array<i64: 1>, epilogue = [], groups = 1 : i64, layouts = [array<i64: 0, 1, 2>, array<i64: 0, 1, 2>, array<i64: 0, 1, 2>], padding = array<i64: 0>, stride = array<i64: 1>} : (!torch.vtensor<[1,4,8],f32>, !torch.vtensor<[6,4,2],f32>) -> !torch.vtensor<[1,6,7],f32>
  return %y : !torch.vtensor<[1,6,7],f32>
}
