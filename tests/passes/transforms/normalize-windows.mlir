// PASSES: normalize-windows

// Windows that divide the image are one fold.
// CHECK: "stridewise.fold"(%arg0) {label = "mean_pool", shape = array<i64: 1, 3, 8, 6>, spans = array<i64: 1, 1, 4, 3>
func.func @main(%x: !torch.vtensor<[1,3,8,6],f32>) -> !torch.vtensor<[1,3,2,2],f32> {
  %2 = torch.constant.int 2
  %size = torch.prim.ListConstruct %2, %2 : (!torch.int, !torch.int) -> !torch.list<int>
  %y = torch.aten._adaptive_avg_pool2d %x, %size : !torch.vtensor<[1,3,8,6],f32>, !torch.list<int> -> !torch.vtensor<[1,3,2,2],f32>
  return %y : !torch.vtensor<[1,3,2,2],f32>
}
