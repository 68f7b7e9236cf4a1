// PASSES: normalize-convs

// A transposed convolution is a plain one read backwards: it computes the image.
// CHECK-LABEL: @transposed
// CHECK-NOT: aten.convolution
// CHECK: "stridewise.conv"(%arg1, %arg0, %{{.*}}) {computes = "image", {{.*}}epilogue = ["add"], {{.*}}stride = array<i64: 2>}
func.func @transposed(%x: !torch.vtensor<[1,4,5],f32>, %w: !torch.vtensor<[4,6,2],f32>, %b: !torch.vtensor<[6],f32>) -> !torch.vtensor<[1,6,10],f32> {
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %2 = torch.constant.int 2
  %true = torch.constant.bool true
  %zeros = torch.prim.ListConstruct %0 : (!torch.int) -> !torch.list<int>
  %ones = torch.prim.ListConstruct %1 : (!torch.int) -> !torch.list<int>
  %twos = torch.prim.ListConstruct %2 : (!torch.int) -> !torch.list<int>
  %y = torch.aten.convolution %x, %w, %b, %twos, %zeros, %ones, %true, %zeros, %1 : !torch.vtensor<[1,4,5],f32>, !torch.vtensor<[4,6,2],f32>, !torch.vtensor<[6],f32>, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool, !torch.list<int>, !torch.int -> !torch.vtensor<[1,6,10],f32>
  return %y : !torch.vtensor<[1,6,10],f32>
}

// -----

// Each gradient becomes an op of its own, and that of the bias a sum.
// CHECK-LABEL: @backward
// CHECK: "stridewise.conv"(%arg2, %arg0) {computes = "image"
// CHECK: "stridewise.conv"(%arg1, %arg0) {computes = "filter"
// CHECK: "stridewise.fold"(%arg0) {label = "sum"
// CHECK-NOT: convolution_backward
func.func @backward(%dy: !torch.vtensor<[1,6,4],f32>, %x: !torch.vtensor<[1,4,5],f32>, %w: !torch.vtensor<[6,4,2],f32>) -> (!torch.vtensor<[1,4,5],f32>, !torch.vtensor<[6,4,2],f32>, !torch.vtensor<[6],f32>) {
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %true = torch.constant.bool true
  %false = torch.constant.bool false
  %none = torch.constant.none
  %zeros = torch.prim.ListConstruct %0 : (!torch.int) -> !torch.list<int>
  %ones = torch.prim.ListConstruct %1 : (!torch.int) -> !torch.list<int>
  %mask = torch.prim.ListConstruct %true, %true, %true : (!torch.bool, !torch.bool, !torch.bool) -> !torch.list<bool>
  %g:3 = torch.aten.convolution_backward %dy, %x, %w, %none, %ones, %zeros, %ones, %false, %zeros, %1, %mask : !torch.vtensor<[1,6,4],f32>, !torch.vtensor<[1,4,5],f32>, !torch.vtensor<[6,4,2],f32>, !torch.none, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool, !torch.list<int>, !torch.int, !torch.list<bool> -> !torch.vtensor<[1,4,5],f32>, !torch.vtensor<[6,4,2],f32>, !torch.vtensor<[6],f32>
  return %g#0, %g#1, %g#2 : !torch.vtensor<[1,4,5],f32>, !torch.vtensor<[6,4,2],f32>, !torch.vtensor<[6],f32>
}
