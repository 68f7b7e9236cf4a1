// PASSES: lower-elementwise

// CHECK: "stridewise.map"{{.*}}operand uint8 0; operand uint8 1; lt bool{{.*}}select uint8
// CHECK-NOT: aten.maximum
func.func @main(%a: !torch.vtensor<[4],ui8>, %b: !torch.vtensor<[4],ui8>) -> !torch.vtensor<[4],ui8> {
  %y = torch.aten.maximum %a, %b : !torch.vtensor<[4],ui8>, !torch.vtensor<[4],ui8> -> !torch.vtensor<[4],ui8>
  return %y : !torch.vtensor<[4],ui8>
}
