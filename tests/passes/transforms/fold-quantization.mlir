// PASSES: fold-quantization

// The GEMM multiplies the bytes, and the scale follows it.
// CHECK-LABEL: @scaled
// CHECK: "stridewise.matmul"(%arg0, %arg1) {{.*}}-> !torch.vtensor<[2,3],si32>
// CHECK: torch.aten.mul.Scalar
func.func @scaled(%x: !torch.vtensor<[2,4],ui8>, %w: !torch.vtensor<[4,3],si8>) -> !torch.vtensor<[2,3],f32> {
  %f32 = torch.constant.int 6
  %no = torch.constant.bool false
  %none = torch.constant.none
  %scale = torch.constant.float 0.5
  %a = torch.aten.to.dtype %x, %f32, %no, %no, %none : !torch.vtensor<[2,4],ui8>, !torch.int, !torch.bool, !torch.bool, !torch.none -> !torch.vtensor<[2,4],f32>
  %b = torch.aten.to.dtype %w, %f32, %no, %no, %none : !torch.vtensor<[4,3],si8>, !torch.int, !torch.bool, !torch.bool, !torch.none -> !torch.vtensor<[4,3],f32>
  %c = torch.aten.mul.Scalar %b, %scale : !torch.vtensor<[4,3],f32>, !torch.float -> !torch.vtensor<[4,3],f32>
  %y = torch.aten.mm %a, %c : !torch.vtensor<[2,4],f32>, !torch.vtensor<[4,3],f32> -> !torch.vtensor<[2,3],f32>
  return %y : !torch.vtensor<[2,3],f32>
}

// A difference that may wrap is no zero point.
// CHECK-LABEL: @wrapping
// CHECK: %[[WRAPPED:.*]] = torch.aten.sub.Scalar %arg0
// CHECK: "stridewise.matmul"(%[[WRAPPED]], %arg1)
func.func @wrapping(%x: !torch.vtensor<[2,4],ui8>, %w: !torch.vtensor<[4,3],si8>) -> !torch.vtensor<[2,3],f32> {
  %f32 = torch.constant.int 6
  %one = torch.constant.int 1
  %no = torch.constant.bool false
  %none = torch.constant.none
  %less = torch.aten.sub.Scalar %x, %one, %one : !torch.vtensor<[2,4],ui8>, !torch.int, !torch.int -> !torch.vtensor<[2,4],ui8>
  %a = torch.aten.to.dtype %less, %f32, %no, %no, %none : !torch.vtensor<[2,4],ui8>, !torch.int, !torch.bool, !torch.bool, !torch.none -> !torch.vtensor<[2,4],f32>
  %b = torch.aten.to.dtype %w, %f32, %no, %no, %none : !torch.vtensor<[4,3],si8>, !torch.int, !torch.bool, !torch.bool, !torch.none -> !torch.vtensor<[4,3],f32>
  %y = torch.aten.mm %a, %b : !torch.vtensor<[2,4],f32>, !torch.vtensor<[4,3],f32> -> !torch.vtensor<[2,3],f32>
  return %y : !torch.vtensor<[2,3],f32>
}
