// PASSES: normalize-pools

// With no stride given, it is the window's size.
// CHECK: "stridewise.pool"(%arg0) {{.*}}kind = "max"{{.*}}size = array<i64: 2, 2>, stride = array<i64: 2, 2>
// CHECK-NOT: aten.max_pool2d
func.func @pool(%x: !torch.vtensor<[1,3,4,4],f32>) -> !torch.vtensor<[1,3,2,2],f32> {
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %2 = torch.constant.int 2
  %false = torch.constant.bool false
  %size = torch.prim.ListConstruct %2 : (!torch.int) -> !torch.list<int>
  %stride = torch.prim.ListConstruct : () -> !torch.list<int>
  %padding = torch.prim.ListConstruct %0 : (!torch.int) -> !torch.list<int>
  %dilation = torch.prim.ListConstruct %1 : (!torch.int) -> !torch.list<int>
  %y = torch.aten.max_pool2d %x, %size, %stride, %padding, %dilation, %false : !torch.vtensor<[1,3,4,4],f32>, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool -> !torch.vtensor<[1,3,2,2],f32>
  return %y : !torch.vtensor<[1,3,2,2],f32>
}
