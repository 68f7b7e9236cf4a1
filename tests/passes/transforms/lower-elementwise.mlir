// PASSES: lower-elementwise

// CHECK: linalg.generic
// CHECK: arith.cmpi ult
// CHECK-NOT: aten.maximum
func.func @main(%a: !torch.vtensor<[4],ui8>, %b: !torch.vtensor<[4],ui8>) -> !torch.vtensor<[4],ui8> {
  %y = torch.aten.maximum %a, %b : !torch.vtensor<[4],ui8>, !torch.vtensor<[4],ui8> -> !torch.vtensor<[4],ui8>
  return %y : !torch.vtensor<[4],ui8>
}
