// PASSES: normalize-matmuls

// A linear layer's bias starts the epilogue.
// CHECK: %[[BIAS:.*]] = torch.aten.view %arg2, {{.*}} -> !torch.vtensor<[1,5],f32>
// CHECK: "stridewise.matmul"(%arg0, %arg1, %[[BIAS]]) {epilogue = ["add"]
// CHECK-NOT: aten.addmm
func.func @linear(%x: !torch.vtensor<[3,4],f32>, %w: !torch.vtensor<[4,5],f32>, %b: !torch.vtensor<[5],f32>) -> !torch.vtensor<[3,5],f32> {
  %1 = torch.constant.int 1
  %y = torch.aten.addmm %b, %x, %w, %1, %1 : !torch.vtensor<[5],f32>, !torch.vtensor<[3,4],f32>, !torch.vtensor<[4,5],f32>, !torch.int, !torch.int -> !torch.vtensor<[3,5],f32>
  return %y : !torch.vtensor<[3,5],f32>
}
