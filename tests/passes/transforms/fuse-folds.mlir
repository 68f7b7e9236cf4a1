// PASSES: normalize-reductions,fuse-folds

// CHECK: %[[Y:.*]] = torch.operator "stridewise.fold"(%arg0)
// CHECK-NEXT: return %[[Y]]
func.func @main(%x: !torch.vtensor<[4,6],f32>) -> !torch.vtensor<[4,6],f32> {
  %last = torch.constant.int -1
  %false = torch.constant.bool false
  %negated = torch.aten.neg %x : !torch.vtensor<[4,6],f32> -> !torch.vtensor<[4,6],f32>
  %y = torch.aten._softmax %negated, %last, %false : !torch.vtensor<[4,6],f32>, !torch.int, !torch.bool -> !torch.vtensor<[4,6],f32>
  %z = torch.aten.relu %y : !torch.vtensor<[4,6],f32> -> !torch.vtensor<[4,6],f32>
  return %z : !torch.vtensor<[4,6],f32>
}
