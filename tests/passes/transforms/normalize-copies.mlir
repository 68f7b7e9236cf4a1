// PASSES: normalize-copies

// CHECK-LABEL: func.func @main
// CHECK: torch.operator "stridewise.transpose"(%arg0)
// CHECK: torch.aten.permute %arg0
func.func @main(%x: !torch.vtensor<[4,64,128],f32>) -> (!torch.vtensor<[4,128,64],f32>, !torch.vtensor<[64,4,128],f32>) {
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %2 = torch.constant.int 2
  %inner = torch.prim.ListConstruct %0, %2, %1 : (!torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %outer = torch.prim.ListConstruct %1, %0, %2 : (!torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %a = torch.aten.permute %x, %inner : !torch.vtensor<[4,64,128],f32>, !torch.list<int> -> !torch.vtensor<[4,128,64],f32>
  %b = torch.aten.permute %x, %outer : !torch.vtensor<[4,64,128],f32>, !torch.list<int> -> !torch.vtensor<[64,4,128],f32>
  return %a, %b : !torch.vtensor<[4,128,64],f32>, !torch.vtensor<[64,4,128],f32>
}
