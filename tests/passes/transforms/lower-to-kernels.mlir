// PASSES: lower-to-kernels --target cpu:x86-64-v3

// Equal problems share one vectorized kernel.
// CHECK: stream.executable private @[[KERNEL:conv_[a-z0-9_]+]]
// CHECK: vector.fma {{.*}} : vector<8xf32>
// CHECK-NOT: stream.executable private
// CHECK-LABEL: @twice
// CHECK: flow.dispatch @[[KERNEL]]
// CHECK: flow.dispatch @[[KERNEL]]
func.func @twice(%x: !torch.vtensor<[1,8,16],f32>, %w: !torch.vtensor<[8,8,1],f32>) -> !torch.vtensor<[1,8,16],f32> {
  %y = torch.operator "stridewise.conv"(%x, %w) {computes = "features", dilation = array<i64: 1>, epilogue = [], groups = 1 : i64, layouts = [array<i64: 0, 1, 2>, array<i64: 0, 1, 2>, array<i64: 0, 1, 2>], padding = array<i64: 0>, stride = array<i64: 1>} : (!torch.vtensor<[1,8,16],f32>, !torch.vtensor<[8,8,1],f32>) -> !torch.vtensor<[1,8,16],f32>
  %z = torch.operator "stridewise.conv"(%y, %w) {computes = "features", dilation = array<i64: 1>, epilogue = [], groups = 1 : i64, layouts = [array<i64: 0, 1, 2>, array<i64: 0, 1, 2>, array<i64: 0, 1, 2>], padding = array<i64: 0>, stride = array<i64: 1>} : (!torch.vtensor<[1,8,16],f32>, !torch.vtensor<[8,8,1],f32>) -> !torch.vtensor<[1,8,16],f32>
  return %z : !torch.vtensor<[1,8,16],f32>
}
