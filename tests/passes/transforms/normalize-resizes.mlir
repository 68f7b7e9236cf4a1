// PASSES: normalize-resizes

// Rows are doubled, so they start a quarter of an element before the image. Columns are kept.
// CHECK: "stridewise.resize"(%arg0) {{.*}}linear = 1{{.*}}samplings = [array<i64: -1, 2, 4>, array<i64: 0, 2, 2>]
func.func @resize(%x: !torch.vtensor<[1,3,4,4],f32>) -> !torch.vtensor<[1,3,8,4],f32> {
  %4 = torch.constant.int 4
  %8 = torch.constant.int 8
  %false = torch.constant.bool false
  %none = torch.constant.none
  %size = torch.prim.ListConstruct %8, %4 : (!torch.int, !torch.int) -> !torch.list<int>
  %y = torch.aten.upsample_bilinear2d.vec %x, %size, %false, %none : !torch.vtensor<[1,3,4,4],f32>, !torch.list<int>, !torch.bool, !torch.none -> !torch.vtensor<[1,3,8,4],f32>
  return %y : !torch.vtensor<[1,3,8,4],f32>
}
