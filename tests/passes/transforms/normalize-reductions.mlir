// PASSES: normalize-reductions

// CHECK: torch.operator "stridewise.fold"(%arg0) {label = "softmax", shape = array<i64: 4, 6>, spans = array<i64: 1, 6>
// CHECK-NOT: aten._softmax
func.func @main(%x: !torch.vtensor<[4,6],f32>) -> !torch.vtensor<[4,6],f32> {
  %last = torch.constant.int -1
  %false = torch.constant.bool false
  %y = torch.aten._softmax %x, %last, %false : !torch.vtensor<[4,6],f32>, !torch.int, !torch.bool -> !torch.vtensor<[4,6],f32>
  return %y : !torch.vtensor<[4,6],f32>
}
