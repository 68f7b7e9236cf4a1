// PASSES: fold-batch-norm

// Only a multiply and an add touch the large tensor.
// CHECK-LABEL: @inference
// CHECK: torch.aten.rsqrt {{.*}} -> !torch.vtensor<[6],f32>
// CHECK: %[[SCALED:.*]] = torch.aten.mul.Tensor %arg0
// CHECK: torch.aten.add.Tensor %[[SCALED]]
// CHECK-NOT: aten.batch_norm
func.func @inference(%x: !torch.vtensor<[1,6,7],f32>, %mean: !torch.vtensor<[6],f32>, %var: !torch.vtensor<[6],f32>) -> !torch.vtensor<[1,6,7],f32> {
  %none = torch.constant.none
  %training = torch.constant.bool false
  %eps = torch.constant.float 1.0e-05
  %y = torch.aten.batch_norm %x, %none, %none, %mean, %var, %training, %eps, %eps, %training : !torch.vtensor<[1,6,7],f32>, !torch.none, !torch.none, !torch.vtensor<[6],f32>, !torch.vtensor<[6],f32>, !torch.bool, !torch.float, !torch.float, !torch.bool -> !torch.vtensor<[1,6,7],f32>
  return %y : !torch.vtensor<[1,6,7],f32>
}

// CHECK-LABEL: @training
// CHECK: aten.batch_norm
func.func @training(%x: !torch.vtensor<[1,6,7],f32>, %mean: !torch.vtensor<[6],f32>, %var: !torch.vtensor<[6],f32>) -> !torch.vtensor<[1,6,7],f32> {
  %none = torch.constant.none
  %training = torch.constant.bool true
  %eps = torch.constant.float 1.0e-05
  %y = torch.aten.batch_norm %x, %none, %none, %mean, %var, %training, %eps, %eps, %training : !torch.vtensor<[1,6,7],f32>, !torch.none, !torch.none, !torch.vtensor<[6],f32>, !torch.vtensor<[6],f32>, !torch.bool, !torch.float, !torch.float, !torch.bool -> !torch.vtensor<[1,6,7],f32>
  return %y : !torch.vtensor<[1,6,7],f32>
}
