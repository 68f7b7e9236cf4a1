// PASSES: add-checks,add-checks

// A second run adds nothing.
// CHECK: stridewise.checks = [{kind = "index", message = "an index is out of range in aten.index_select: axis 0 has size 4"}]
// CHECK: -> (!torch.vtensor<[3,6],f32>, !torch.vtensor<[1],si32>)
// CHECK: "stridewise.fold"(%arg1) {label = "check"
// CHECK-NOT: stridewise.fold
func.func @main(%x: !torch.vtensor<[4,6],f32>, %rows: !torch.vtensor<[3],si64>) -> !torch.vtensor<[3,6],f32> {
  %0 = torch.constant.int 0
  %y = torch.aten.index_select %x, %0, %rows : !torch.vtensor<[4,6],f32>, !torch.int, !torch.vtensor<[3],si64> -> !torch.vtensor<[3,6],f32>
  return %y : !torch.vtensor<[3,6],f32>
}
