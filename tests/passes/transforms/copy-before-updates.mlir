// PASSES: copy-before-updates

// The second update has the first one's result to itself, so it needs no copy.
// CHECK: util.optimization_barrier
// CHECK: %[[COPY:.+]] = torch_c.from_builtin_tensor
// CHECK-NEXT: %[[FIRST:.+]] = torch.aten.slice_scatter %[[COPY]], %arg1
// CHECK-NEXT: torch.aten.slice_scatter %[[FIRST]], %arg1
func.func @fill(%x: !torch.vtensor<[2],f32>, %y: !torch.vtensor<[1],f32>) -> !torch.vtensor<[2],f32> {
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %2 = torch.constant.int 2
  %a = torch.aten.slice_scatter %x, %y, %0, %0, %1, %1 : !torch.vtensor<[2],f32>, !torch.vtensor<[1],f32>, !torch.int, !torch.int, !torch.int, !torch.int -> !torch.vtensor<[2],f32>
  %b = torch.aten.slice_scatter %a, %y, %0, %1, %2, %1 : !torch.vtensor<[2],f32>, !torch.vtensor<[1],f32>, !torch.int, !torch.int, !torch.int, !torch.int -> !torch.vtensor<[2],f32>
  return %b : !torch.vtensor<[2],f32>
}
