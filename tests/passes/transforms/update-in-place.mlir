// PASSES: lower-elementwise,lower-moves,update-in-place

// IR alone does not say what is state, so it stays functional. end_to_end/test_state.py has the rest.
// CHECK-LABEL: @main
// CHECK: "stridewise.map"(%arg0)
// CHECK-NOT: in_place
// CHECK: return
func.func @main(%state: !torch.vtensor<[4],f32>) -> !torch.vtensor<[4],f32> {
  %two = torch.constant.int 2
  %new = torch.aten.mul.Scalar %state, %two : !torch.vtensor<[4],f32>, !torch.int -> !torch.vtensor<[4],f32>
  return %new : !torch.vtensor<[4],f32>
}
