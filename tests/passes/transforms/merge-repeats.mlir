// PASSES: merge-repeats

// The same op on the same operands is computed once. Other constants make another op.
// CHECK-LABEL: @repeated
// CHECK: %[[TWICE:.*]] = torch.aten.mul.Scalar
// CHECK: %[[THRICE:.*]] = torch.aten.mul.Scalar
// CHECK-NOT: torch.aten.mul.Scalar
// CHECK: return %[[TWICE]], %[[TWICE]], %[[THRICE]]
func.func @repeated(%x: !torch.vtensor<[4],f32>) -> (!torch.vtensor<[4],f32>, !torch.vtensor<[4],f32>, !torch.vtensor<[4],f32>) {
  %two = torch.constant.int 2
  %again = torch.constant.int 2
  %three = torch.constant.int 3
  %a = torch.aten.mul.Scalar %x, %two : !torch.vtensor<[4],f32>, !torch.int -> !torch.vtensor<[4],f32>
  %b = torch.aten.mul.Scalar %x, %again : !torch.vtensor<[4],f32>, !torch.int -> !torch.vtensor<[4],f32>
  %c = torch.aten.mul.Scalar %x, %three : !torch.vtensor<[4],f32>, !torch.int -> !torch.vtensor<[4],f32>
  return %a, %b, %c : !torch.vtensor<[4],f32>, !torch.vtensor<[4],f32>, !torch.vtensor<[4],f32>
}

// Each draw is its own.
// CHECK-LABEL: @random
// CHECK: torch.aten.bernoulli
// CHECK: torch.aten.bernoulli
func.func @random(%x: !torch.vtensor<[4],f32>) -> (!torch.vtensor<[4],f32>, !torch.vtensor<[4],f32>) {
  %none = torch.constant.none
  %a = torch.aten.bernoulli %x, %none : !torch.vtensor<[4],f32>, !torch.none -> !torch.vtensor<[4],f32>
  %b = torch.aten.bernoulli %x, %none : !torch.vtensor<[4],f32>, !torch.none -> !torch.vtensor<[4],f32>
  return %a, %b : !torch.vtensor<[4],f32>, !torch.vtensor<[4],f32>
}
