// PASSES: normalize-reductions,fuse-folds,merge-folds

// CHECK: %[[Y:.*]] = torch.operator "stridewise.fold"(%arg0)
// CHECK-NEXT: return %[[Y]]
func.func @main(%x: !torch.vtensor<[4,6],f32>) -> !torch.vtensor<[4,1],f32> {
  %one = torch.constant.int 1
  %true = torch.constant.bool true
  %none = torch.constant.none
  %axes = torch.prim.ListConstruct %one : (!torch.int) -> !torch.list<int>
  %top = torch.aten.amax %x, %axes, %true : !torch.vtensor<[4,6],f32>, !torch.list<int>, !torch.bool -> !torch.vtensor<[4,1],f32>
  %shifted = torch.aten.sub.Tensor %x, %top, %one : !torch.vtensor<[4,6],f32>, !torch.vtensor<[4,1],f32>, !torch.int -> !torch.vtensor<[4,6],f32>
  %y = torch.aten.sum.dim_IntList %shifted, %axes, %true, %none : !torch.vtensor<[4,6],f32>, !torch.list<int>, !torch.bool, !torch.none -> !torch.vtensor<[4,1],f32>
  return %y : !torch.vtensor<[4,1],f32>
}
