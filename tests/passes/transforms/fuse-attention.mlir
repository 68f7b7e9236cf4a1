// PASSES: fuse-attention

// CHECK-LABEL: @fused
// CHECK: "stridewise.attention"(%arg0, %arg1, %arg2) {{.*}}safe = 0{{.*}}scale = 5.000000e-01
// CHECK-NOT: aten.bmm
func.func @fused(%q: !torch.vtensor<[2,9,4],f32>, %k: !torch.vtensor<[2,4,5],f32>, %v: !torch.vtensor<[2,5,3],f32>) -> !torch.vtensor<[2,9,3],f32> {
  %last = torch.constant.int -1
  %two = torch.constant.float 2.0
  %false = torch.constant.bool false
  %0 = torch.aten.bmm %q, %k : !torch.vtensor<[2,9,4],f32>, !torch.vtensor<[2,4,5],f32> -> !torch.vtensor<[2,9,5],f32>
  %1 = torch.aten.div.Scalar %0, %two : !torch.vtensor<[2,9,5],f32>, !torch.float -> !torch.vtensor<[2,9,5],f32>
  %2 = torch.aten._softmax %1, %last, %false : !torch.vtensor<[2,9,5],f32>, !torch.int, !torch.bool -> !torch.vtensor<[2,9,5],f32>
  %3 = torch.aten.bmm %2, %v : !torch.vtensor<[2,9,5],f32>, !torch.vtensor<[2,5,3],f32> -> !torch.vtensor<[2,9,3],f32>
  return %3 : !torch.vtensor<[2,9,3],f32>
}

// CHECK-LABEL: @weights_are_returned
// CHECK-NOT: stridewise.attention
func.func @weights_are_returned(%q: !torch.vtensor<[2,9,4],f32>, %k: !torch.vtensor<[2,4,5],f32>, %v: !torch.vtensor<[2,5,3],f32>) -> (!torch.vtensor<[2,9,5],f32>, !torch.vtensor<[2,9,3],f32>) {
  %last = torch.constant.int -1
  %false = torch.constant.bool false
  %0 = torch.aten.bmm %q, %k : !torch.vtensor<[2,9,4],f32>, !torch.vtensor<[2,4,5],f32> -> !torch.vtensor<[2,9,5],f32>
  %1 = torch.aten._softmax %0, %last, %false : !torch.vtensor<[2,9,5],f32>, !torch.int, !torch.bool -> !torch.vtensor<[2,9,5],f32>
  %2 = torch.aten.bmm %1, %v : !torch.vtensor<[2,9,5],f32>, !torch.vtensor<[2,5,3],f32> -> !torch.vtensor<[2,9,3],f32>
  return %1, %2 : !torch.vtensor<[2,9,5],f32>, !torch.vtensor<[2,9,3],f32>
}
