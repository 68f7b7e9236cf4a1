// PASSES: normalize-norms

// A group spans three of the six channels, and the statistics that nobody reads are left out.
// CHECK: "stridewise.fold"(%arg0) {label = "group_norm", shape = array<i64: 2, 6, 5>, spans = array<i64: 1, 3, 5>
// CHECK-SAME: -> !torch.vtensor<[2,6,5],f32>
func.func @main(%x: !torch.vtensor<[2,6,5],f32>) -> !torch.vtensor<[2,6,5],f32> {
  %none = torch.constant.none
  %2 = torch.constant.int 2
  %5 = torch.constant.int 5
  %6 = torch.constant.int 6
  %eps = torch.constant.float 1.0e-5
  %y:3 = torch.aten.native_group_norm %x, %none, %none, %2, %6, %5, %2, %eps : !torch.vtensor<[2,6,5],f32>, !torch.none, !torch.none, !torch.int, !torch.int, !torch.int, !torch.int, !torch.float -> !torch.vtensor<[2,6,5],f32>, !torch.vtensor<[2,2],f32>, !torch.vtensor<[2,2],f32>
  return %y#0 : !torch.vtensor<[2,6,5],f32>
}
