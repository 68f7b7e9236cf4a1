// PASSES: normalize-matmuls,merge-products

// Two layers on one input become one, and each reader takes its columns.
// CHECK-LABEL: @gated
// CHECK: aten.cat
// CHECK: "stridewise.matmul"{{.*}}-> !torch.vtensor<[4,12],f32>
// CHECK-NOT: stridewise.matmul
// CHECK: aten.mul
func.func @gated(%x: !torch.vtensor<[4,8],f32>) -> !torch.vtensor<[4,6],f32> {
  %u = torch.vtensor.literal(dense<1.0> : tensor<8x6xf32>) : !torch.vtensor<[8,6],f32>
  %a = torch.aten.mm %x, %u : !torch.vtensor<[4,8],f32>, !torch.vtensor<[8,6],f32> -> !torch.vtensor<[4,6],f32>
  %v = torch.vtensor.literal(dense<2.0> : tensor<8x6xf32>) : !torch.vtensor<[8,6],f32>
  %b = torch.aten.mm %x, %v : !torch.vtensor<[4,8],f32>, !torch.vtensor<[8,6],f32> -> !torch.vtensor<[4,6],f32>
  %y = torch.aten.mul.Tensor %a, %b : !torch.vtensor<[4,6],f32>, !torch.vtensor<[4,6],f32> -> !torch.vtensor<[4,6],f32>
  return %y : !torch.vtensor<[4,6],f32>
}

// Results that are wanted whole would have to be copied out again.
// CHECK-LABEL: @returned
// CHECK-NOT: aten.cat
func.func @returned(%x: !torch.vtensor<[4,8],f32>) -> (!torch.vtensor<[4,6],f32>, !torch.vtensor<[4,6],f32>) {
  %u = torch.vtensor.literal(dense<1.0> : tensor<8x6xf32>) : !torch.vtensor<[8,6],f32>
  %a = torch.aten.mm %x, %u : !torch.vtensor<[4,8],f32>, !torch.vtensor<[8,6],f32> -> !torch.vtensor<[4,6],f32>
  %b = torch.aten.mm %x, %u : !torch.vtensor<[4,8],f32>, !torch.vtensor<[8,6],f32> -> !torch.vtensor<[4,6],f32>
  return %a, %b : !torch.vtensor<[4,6],f32>, !torch.vtensor<[4,6],f32>
}
