// PASSES: lower-elementwise,lower-moves

// One map, which starts at element 1 and steps 2 and 6 along the result's axes.
// CHECK: "stridewise.map"(%arg0) {shape = array<i64: 3, 4>{{.*}}neg{{.*}}abs{{.*}}array<i64: 1, 2, 6>
// CHECK-NEXT: return
func.func @main(%x: !torch.vtensor<[4,6],f32>) -> !torch.vtensor<[3,4],f32> {
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %2 = torch.constant.int 2
  %6 = torch.constant.int 6
  %odd = torch.aten.slice.Tensor %x, %1, %1, %6, %2 : !torch.vtensor<[4,6],f32>, !torch.int, !torch.int, !torch.int, !torch.int -> !torch.vtensor<[4,3],f32>
  %negated = torch.aten.neg %odd : !torch.vtensor<[4,3],f32> -> !torch.vtensor<[4,3],f32>
  %order = torch.prim.ListConstruct %1, %0 : (!torch.int, !torch.int) -> !torch.list<int>
  %turned = torch.aten.permute %negated, %order : !torch.vtensor<[4,3],f32>, !torch.list<int> -> !torch.vtensor<[3,4],f32>
  %y = torch.aten.abs %turned : !torch.vtensor<[3,4],f32> -> !torch.vtensor<[3,4],f32>
  return %y : !torch.vtensor<[3,4],f32>
}
