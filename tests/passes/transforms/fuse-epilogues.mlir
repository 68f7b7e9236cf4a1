// PASSES: fuse-epilogues

// A residual and an activation fuse, although a view stands between.
// CHECK-LABEL: @residual
// CHECK: "stridewise.conv"(%arg0, %arg1, %{{.*}}) {{.*}}epilogue = ["add", "relu"]
// CHECK-NOT: aten.relu
func.func @residual(%x: !torch.vtensor<[1,4,8],f32>, %w: !torch.vtensor<[6,4,2],f32>, %skip: !torch.vtensor<[42],f32>) -> !torch.vtensor<[42],f32> {
  %1 = torch.constant.int 1
  %42 = torch.constant.int 42
  %shape = torch.prim.ListConstruct %42 : (!torch.int) -> !torch.list<int>
  %y = torch.operator "stridewise.conv"(%x, %w) {computes = "features", dilation = array<i64: 1>, epilogue = [], groups = 1 : i64, layouts = [array<i64: 0, 1, 2>, array<i64: 0, 1, 2>, array<i64: 0, 1, 2>], padding = array<i64: 0>, stride = array<i64: 1>} : (!torch.vtensor<[1,4,8],f32>, !torch.vtensor<[6,4,2],f32>) -> !torch.vtensor<[1,6,7],f32>
  %flat = torch.aten.view %y, %shape : !torch.vtensor<[1,6,7],f32>, !torch.list<int> -> !torch.vtensor<[42],f32>
  %sum = torch.aten.add.Tensor %skip, %flat, %1 : !torch.vtensor<[42],f32>, !torch.vtensor<[42],f32>, !torch.int -> !torch.vtensor<[42],f32>
  %r = torch.aten.relu %sum : !torch.vtensor<[42],f32> -> !torch.vtensor<[42],f32>
  return %r : !torch.vtensor<[42],f32>
}

// A result that is needed as it is cannot be changed on its way out.
// CHECK-LABEL: @shared
// CHECK: epilogue = []
// CHECK: aten.relu
func.func @shared(%x: !torch.vtensor<[1,4,8],f32>, %w: !torch.vtensor<[6,4,2],f32>) -> (!torch.vtensor<[1,6,7],f32>, !torch.vtensor<[1,6,7],f32>) {
  %y = torch.operator "stridewise.conv"(%x, %w) {computes = "features", dilation = array<i64: 1>, epilogue = [], groups = 1 : i64, layouts = [array<i64: 0, 1, 2>, array<i64: 0, 1, 2>, array<i64: 0, 1, 2>], padding = array<i64: 0>, stride = array<i64: 1>} : (!torch.vtensor<[1,4,8],f32>, !torch.vtensor<[6,4,2],f32>) -> !torch.vtensor<[1,6,7],f32>
  %r = torch.aten.relu %y : !torch.vtensor<[1,6,7],f32> -> !torch.vtensor<[1,6,7],f32>
  return %y, %r : !torch.vtensor<[1,6,7],f32>, !torch.vtensor<[1,6,7],f32>
}
