// PASSES: externalize-buffers

// The caller passes the input, the result's storage and the arena.
// CHECK: func.func private @graph
// CHECK: util.func public @main(%arg0: !hal.buffer, %arg1: !hal.buffer, %arg2: !hal.buffer)
// CHECK: hal.tensor.import %arg0
// CHECK: hal.tensor.alias {{.*}} to %arg1
// CHECK: hal.tensor.transients {{.*}} from %arg2
func.func @main(%x: !torch.vtensor<[4],f32>) -> !torch.vtensor<[4],f32> {
  %y = torch.aten.relu %x : !torch.vtensor<[4],f32> -> !torch.vtensor<[4],f32>
  return %y : !torch.vtensor<[4],f32>
}
