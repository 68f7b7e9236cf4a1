// PASSES: lower-indexing

// The row is clamped before it is read.
// CHECK: "stridewise.map"{{.*}}fetch int64{{.*}}constant int64 3;{{.*}}select int64{{.*}}fetch float32
// CHECK-NOT: aten.index_select
func.func @main(%x: !torch.vtensor<[4,6],f32>, %rows: !torch.vtensor<[3],si64>) -> !torch.vtensor<[3,6],f32> {
  %0 = torch.constant.int 0
  %y = torch.aten.index_select %x, %0, %rows : !torch.vtensor<[4,6],f32>, !torch.int, !torch.vtensor<[3],si64> -> !torch.vtensor<[3,6],f32>
  return %y : !torch.vtensor<[3,6],f32>
}
