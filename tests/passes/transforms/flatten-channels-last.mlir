// PASSES: flatten-channels-last,propagate-permutations

// A channels-last image is its tokens already.
// CHECK-LABEL: func.func @main
// CHECK-NOT: torch.aten.permute
// CHECK: torch.aten.view %arg0, {{.*}} -> !torch.vtensor<[2,20,3],f32>
// CHECK-NOT: torch.aten.permute
func.func @main(%x: !torch.vtensor<[2,4,5,3],f32>) -> !torch.vtensor<[2,20,3],f32> {
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %2 = torch.constant.int 2
  %3 = torch.constant.int 3
  %20 = torch.constant.int 20
  %first = torch.prim.ListConstruct %0, %3, %1, %2 : (!torch.int, !torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %flat = torch.prim.ListConstruct %2, %3, %20 : (!torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %last = torch.prim.ListConstruct %0, %2, %1 : (!torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %image = torch.aten.permute %x, %first : !torch.vtensor<[2,4,5,3],f32>, !torch.list<int> -> !torch.vtensor<[2,3,4,5],f32>
  %rows = torch.aten.view %image, %flat : !torch.vtensor<[2,3,4,5],f32>, !torch.list<int> -> !torch.vtensor<[2,3,20],f32>
  %tokens = torch.aten.permute %rows, %last : !torch.vtensor<[2,3,20],f32>, !torch.list<int> -> !torch.vtensor<[2,20,3],f32>
  return %tokens : !torch.vtensor<[2,20,3],f32>
}
